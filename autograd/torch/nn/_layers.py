"""The modules without state. Each calls the function of the same name."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from tricaffe.ops import checks
from tricaffe.ops.margin import spec as margin_spec
from tricaffe.ops.one_hot import spec as one_hot_spec
from tricaffe.ops.power import spec as power_spec
from tricaffe.ops.roi_align import spec as roi_spec
from tricaffe.ops.tile import spec as tile_spec

from .. import _functions as functions
from .._functions import Size, checked_memory_format
from ._base import Layer, MarginLayer
from ._script import Boxes, Pooler, as_list


class Power(Layer):
    """(shift + scale·x)^power, elementwise."""

    power: float
    scale: float
    shift: float

    def __init__(self, power: float = 1.0, scale: float = 1.0, shift: float = 0.0) -> None:
        super().__init__(**power_spec.options(power, scale, shift)._asdict())

    def forward(self, x: Tensor) -> Tensor:
        return functions.power(x, **self._keywords())


class Tile(Layer):
    """`tiles` copies of the input, joined along `axis`."""

    tiles: int
    axis: int

    def __init__(self, tiles: int, axis: int = 1) -> None:
        super().__init__(**tile_spec.options(tiles, axis)._asdict())

    def forward(self, x: Tensor) -> Tensor:
        return functions.tile(x, **self._keywords())


class BucketOneHot(Layer):
    """The one-hot code of each value's bucket, with MyCaffe's surrogate gradient."""

    bins: int | Sequence[float]
    min: float
    max: float
    axis: int | None
    min_axes: int

    def __init__(
        self,
        bins: int | Sequence[float] = 16,
        min: float = -1.0,
        max: float = 1.0,
        *,
        axis: int | None = None,
        min_axes: int = 0,
    ) -> None:
        options = one_hot_spec.options(bins, min, max)
        axis, min_axes = one_hot_spec.placement(axis, min_axes)
        super().__init__(bins=options.edges or options.bins, min=min, max=max, axis=axis, min_axes=min_axes)

    def forward(self, x: Tensor) -> Tensor:
        return functions.bucket_one_hot(x, **self._keywords())


class CosinAddm(MarginLayer):
    """Caffe's CosinAddm. In eval mode it is the identity, and needs no labels, unless `transform_test` is set."""

    _scheduled: ClassVar[dict[str, Callable[[str, float], float]]] = {"m": margin_spec.angle}
    m: float | Tensor
    transform_test: bool

    def __init__(self, m: float | Tensor = 0.5, transform_test: bool = False) -> None:
        super().__init__(m=m, transform_test=checks.flag("transform_test", transform_test))

    def forward(self, cosine: Tensor, labels: Tensor | None = None) -> Tensor:
        if not (self.training or self.transform_test):
            return cosine
        if labels is None:
            raise TypeError("labels must be a torch.Tensor in training mode or with transform_test, got None")
        return functions.cosin_add_m(cosine, labels, self._value("m", cosine))


class AngularMargin(MarginLayer):
    """scale · cosine, with cos(θ + margin) − cos_margin at each row's label, in training and eval mode alike."""

    margin: float | Tensor
    cos_margin: float | Tensor
    scale: float | Tensor
    fallback: str
    straight_through: bool

    def __init__(
        self,
        margin: float | Tensor = 0.5,
        *,
        cos_margin: float | Tensor = 0.0,
        scale: float | Tensor = 1.0,
        fallback: str = "linear",
        straight_through: bool = False,
    ) -> None:
        options = margin_spec.options(fallback, straight_through)
        super().__init__(margin=margin, cos_margin=cos_margin, scale=scale, **options._asdict())

    def forward(
        self,
        cosine: Tensor,
        labels: Tensor,
        *,
        margin: float | Tensor | None = None,
        cos_margin: float | Tensor | None = None,
    ) -> Tensor:
        """A margin given here, one value or one per row, stands in for the module's during this call."""
        return functions.angular_margin(
            cosine,
            labels,
            self._value("margin", cosine, margin),
            cos_margin=self._value("cos_margin", cosine, cos_margin),
            scale=self._value("scale", cosine),
            fallback=self.fallback,
            straight_through=self.straight_through,
        )


class CaffeRoIAlign(Layer):
    """Caffe's ROIAlign, quirks included: a bilinear sample on the map's last row or column gives 0."""

    output_size: Size
    spatial_scale: float
    pad_ratio: float
    interpolation: str
    multi_interpolate: bool
    memory_format: torch.memory_format

    def __init__(
        self,
        output_size: Size,
        spatial_scale: float = 1.0,
        pad_ratio: float = 0.0,
        interpolation: str = "bilinear",
        multi_interpolate: bool = False,
        *,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        roi_spec.caffe_options(output_size, spatial_scale, pad_ratio, interpolation, multi_interpolate)
        super().__init__(
            output_size=output_size,
            spatial_scale=spatial_scale,
            pad_ratio=pad_ratio,
            interpolation=interpolation,
            multi_interpolate=multi_interpolate,
            memory_format=checked_memory_format(memory_format),
        )

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return functions.caffe_roi_align(input, rois, **self._keywords())


class RoIAlign(Pooler):
    """A drop-in for `torchvision.ops.RoIAlign`, with the keyword options of `roi_align`."""

    if TYPE_CHECKING:  # hidden from TorchScript
        output_size: Size
        spatial_scale: float
        sampling_ratio: int
        aligned: bool
        interpolation: str
        pad_ratio: float
        reduction: str
        box_grad: bool

    def __init__(
        self,
        output_size: Size,
        spatial_scale: float = 1.0,
        sampling_ratio: int = -1,
        aligned: bool = False,
        *,
        interpolation: str = "bilinear",
        pad_ratio: float = 0.0,
        reduction: str = "mean",
        box_grad: bool = False,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        roi_spec.box_options(
            output_size, spatial_scale, sampling_ratio, aligned, interpolation, pad_ratio, reduction, box_grad
        )
        super().__init__(
            output_size=output_size,
            spatial_scale=spatial_scale,
            sampling_ratio=sampling_ratio,
            aligned=aligned,
            interpolation=interpolation,
            pad_ratio=pad_ratio,
            reduction=reduction,
            box_grad=box_grad,
            memory_format=checked_memory_format(memory_format),
        )

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        if not torch.jit.is_scripting():
            return self._eager(input, rois)
        parts, listed = as_list(rois)
        return torch.ops.tricaffe.scripted_roi_align(
            input,
            parts,
            listed,
            spatial_scale=float(self.spatial_scale),
            output_size=self.output_size,
            sampling_ratio=self.sampling_ratio,
            aligned=self.aligned,
            interpolation=self.interpolation,
            pad_ratio=float(self.pad_ratio),
            reduction=self.reduction,
            box_grad=self.box_grad,
            channels_last=self._channels_last,
        )

    def _eager(self, input: Tensor, rois: Boxes) -> Tensor:
        return functions.roi_align(input, rois, **self._keywords())


class RoIAlignRotated(Layer):
    """A drop-in for `mmcv.ops.RoIAlignRotated`."""

    output_size: Size
    spatial_scale: float
    sampling_ratio: int
    aligned: bool
    clockwise: bool
    memory_format: torch.memory_format

    def __init__(
        self,
        output_size: Size,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        aligned: bool = True,
        clockwise: bool = False,
        *,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        options = roi_spec.rotated_options(output_size, spatial_scale, sampling_ratio, aligned, clockwise)
        super().__init__(
            output_size=(options.height, options.width),  # a pair, as in mmcv: RoI extractors unpack it
            spatial_scale=spatial_scale,
            sampling_ratio=sampling_ratio,
            aligned=aligned,
            clockwise=clockwise,
            memory_format=checked_memory_format(memory_format),
        )

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return functions.roi_align_rotated(input, rois, **self._keywords())
