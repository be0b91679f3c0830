"""The poolers of one map. Each calls the function of the same name."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tricaffe.ops.boxes.options import Interpolation, Reduction
from tricaffe.ops.roi_align import spec as roi_spec

from ... import _functions as functions
from ..._framework import XP
from ..._functions import Size, checked_memory_format
from .._base import Layer
from .configs import needs_aligned_in_a_config
from .script import Boxes, Pooler, scriptable_roi_align


class CaffeRoIAlign(Layer):
    """Pools boxes of a feature map into a grid of bins, as Caffe's ROIAlign layer does, quirks included.

    **A bilinear sample on or past the map's last row or column gives 0.**

    The function [`caffe_roi_align`][tricaffe.torch.caffe_roi_align] describes the options in full.

    Args:
        output_size: The number of bins, as one integer or `(height, width)`.
        spatial_scale: Map pixels per image pixel, such as 1/16 for a map of stride 16.
        pad_ratio: The share of the box's width or height that is first added on each side.
        interpolation: `"bilinear"` or `"bicubic"`.
        multi_interpolate: Whether a bin is the largest of four samples.
        memory_format: The result's order in memory: `torch.contiguous_format` or `torch.channels_last`.

    Examples:
        >>> tc.nn.CaffeRoIAlign(2)(torch.ones(1, 1, 4, 4), torch.tensor([[0.0, 0, 0, 3, 3]]))
        tensor([[[[1., 0.],
                  [0., 0.]]]])
    """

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
        interpolation: Interpolation = "bilinear",
        multi_interpolate: bool = False,
        *,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        super().__init__(
            output_size=output_size,
            spatial_scale=spatial_scale,
            pad_ratio=pad_ratio,
            interpolation=interpolation,
            multi_interpolate=multi_interpolate,
            memory_format=memory_format,
        )

    def _checked(self, **options: Any) -> dict[str, Any] | None:
        checked_memory_format(options.pop("memory_format"))
        roi_spec.caffe_options(XP, *options.values())
        return None

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        """Pool each box.

        Args:
            input: The feature map, of shape `[N, C, H, W]`.
            rois: A tensor of shape `[K, 5]` whose columns are the image's index, x1, y1, x2 and y2, in image pixels. A
                list with one `[L, 4]` tensor per image, without the index, also works.

        Returns:
            The pooled boxes, of shape `[K, C, height, width]` and of the features' type.
        """
        return functions.caffe_roi_align(input, rois, **self._keywords())


class RoIAlign(Pooler):
    """Pools boxes of a feature map into a grid of bins. It is a drop-in for `torchvision.ops.RoIAlign`.

    The function [`roi_align`][tricaffe.torch.roi_align] describes the options in full.

    Args:
        output_size: The number of bins, as one integer or `(height, width)`.
        spatial_scale: Map pixels per image pixel, such as 1/16 for a map of stride 16.
        sampling_ratio: Samples per bin along each axis, or 0 or less for adaptive sampling.
        aligned: Whether to move the scaled box back by half a pixel.
        interpolation: `"bilinear"` or `"bicubic"`.
        pad_ratio: The share of the box's width or height that is first added on each side.
        reduction: Whether a bin is the `"mean"` or the `"max"` of its samples.
        box_grad: Whether the boxes' coordinates get a gradient.
        memory_format: The result's order in memory: `torch.contiguous_format` or `torch.channels_last`.

    Examples:
        >>> pooler = tc.nn.RoIAlign(7, spatial_scale=1 / 16, sampling_ratio=2)
        >>> pooler(torch.randn(1, 3, 8, 8), torch.tensor([[0.0, 16, 16, 80, 96]])).shape
        torch.Size([1, 3, 7, 7])
    """

    if TYPE_CHECKING:  # hidden from TorchScript
        output_size: Size
        spatial_scale: float
        sampling_ratio: int
        aligned: bool
        interpolation: str
        pad_ratio: float
        reduction: str
        box_grad: bool

    @needs_aligned_in_a_config
    def __init__(
        self,
        output_size: Size,
        spatial_scale: float = 1.0,
        sampling_ratio: int = -1,
        aligned: bool = False,
        *,
        interpolation: Interpolation = "bilinear",
        pad_ratio: float = 0.0,
        reduction: Reduction = "mean",
        box_grad: bool = False,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        super().__init__(
            output_size=output_size,
            spatial_scale=spatial_scale,
            sampling_ratio=sampling_ratio,
            aligned=aligned,
            interpolation=interpolation,
            pad_ratio=pad_ratio,
            reduction=reduction,
            box_grad=box_grad,
            memory_format=memory_format,
        )

    def _checked(self, **options: Any) -> dict[str, Any] | None:
        checked_memory_format(options.pop("memory_format"))
        roi_spec.box_options(XP, *options.values())
        return None

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        """Pool each box.

        Args:
            input: The feature map, of shape `[N, C, H, W]`. It may be uint8, bool, int16 or uint16, which gives
                float32.
            rois: A tensor of shape `[K, 5]` whose columns are the image's index, x1, y1, x2 and y2, in image pixels.
                Without the index, they may be a list with one `[L, 4]` tensor per image, or a batch of shape
                `[N, L, 4]`.

        Returns:
            The pooled boxes, of shape `[K, C, height, width]` and of the features' type. A batch gives `N, L` in place
            of `K`.
        """
        if not torch.jit.is_scripting():
            return self._eager(input, rois)
        return scriptable_roi_align(
            input,
            rois,
            self.output_size,
            float(self.spatial_scale),
            self.sampling_ratio,
            self.aligned,
            self.interpolation,
            float(self.pad_ratio),
            self.reduction,
            self.box_grad,
            self._channels_last,
        )

    def _eager(self, input: Tensor, rois: Boxes) -> Tensor:
        return functions.roi_align(input, rois, **self._keywords())


class RoIAlignRotated(Layer):
    """Pools rotated boxes of a feature map into a grid of bins. It is a drop-in for `mmcv.ops.RoIAlignRotated`.

    The function [`roi_align_rotated`][tricaffe.torch.roi_align_rotated] describes the options in full.

    Args:
        output_size: The number of bins, as one integer or `(height, width)`.
        spatial_scale: Map pixels per image pixel, such as 1/16 for a map of stride 16.
        sampling_ratio: Samples per bin along each axis, or 0 or less for adaptive sampling.
        aligned: Whether to move the scaled box back by half a pixel.
        clockwise: Whether a positive angle turns the box clockwise, in an image whose y axis points down.
        memory_format: The result's order in memory: `torch.contiguous_format` or `torch.channels_last`.

    Examples:
        >>> pooler = tc.nn.RoIAlignRotated(7, spatial_scale=1 / 16, sampling_ratio=2)
        >>> pooler(torch.randn(1, 3, 8, 8), torch.tensor([[0, 64, 64, 48, 32, 0.5]])).shape
        torch.Size([1, 3, 7, 7])
    """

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
        super().__init__(
            output_size=output_size,
            spatial_scale=spatial_scale,
            sampling_ratio=sampling_ratio,
            aligned=aligned,
            clockwise=clockwise,
            memory_format=memory_format,
        )

    def _checked(self, **options: Any) -> dict[str, Any] | None:
        checked_memory_format(options.pop("memory_format"))
        pooling = roi_spec.rotated_options(XP, *options.values())
        return {"output_size": (pooling.height, pooling.width)}  # a pair, as in mmcv: RoI extractors unpack it

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        """Pool each box.

        Args:
            input: The feature map, of shape `[N, C, H, W]`. It may be uint8, bool, int16 or uint16, which gives
                float32.
            rois: A tensor of shape `[K, 6]` whose columns are the image's index, the centre's x and y, the width and
                the height in image pixels, and the angle in radians. Without the index, they may be a list with one
                `[L, 5]` tensor per image, or a batch of shape `[N, L, 5]`.

        Returns:
            The pooled boxes, of shape `[K, C, height, width]` and of the features' type. A batch gives `N, L` in place
            of `K`.
        """
        return functions.roi_align_rotated(input, rois, **self._keywords())
