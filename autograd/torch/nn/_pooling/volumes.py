"""The pooler for volumes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tricaffe.ops.roi_align_3d.spec import Options, checked_options

from ... import _functions as functions
from ..._framework import XP
from ..._functions import Size, is_channels_last_3d
from .._base import Layer
from .script import Boxes, as_list


class RoIAlign3d(Layer):
    """Pools boxes of a volume into a three-dimensional grid of bins.

    The function [`roi_align_3d`][tricaffe.torch.roi_align_3d] describes the options in full.

    Args:
        output_size: The number of bins, as one integer or `(depth, height, width)`.
        spatial_scale: Voxels of the volume per image voxel, as one number or `(depth, height, width)`.
        sampling_ratio: Samples per bin along each axis, or 0 or less for adaptive sampling.
        aligned: Whether to move the scaled box back by half a pixel.
        memory_format: The result's order in memory: `torch.contiguous_format` or `torch.channels_last_3d`.

    Examples:
        >>> pooler = tc.nn.RoIAlign3d((3, 7, 7), spatial_scale=(1 / 2, 1 / 4, 1 / 4))
        >>> pooler(torch.randn(1, 2, 8, 16, 16), torch.tensor([[0.0, 8, 8, 2, 40, 48, 12]])).shape
        torch.Size([1, 2, 3, 7, 7])
    """

    # TorchScript reads these once, as constants.
    __constants__ = __jit_unused_properties__ = ["_bins", "_scales", "_channels_last"]  # noqa: RUF012

    if TYPE_CHECKING:  # hidden from TorchScript
        output_size: Size
        spatial_scale: float | Sequence[float]
        sampling_ratio: int
        aligned: bool
        memory_format: torch.memory_format

    def __init__(
        self,
        output_size: Size,
        spatial_scale: float | Sequence[float] = 1.0,
        sampling_ratio: int = -1,
        aligned: bool = False,
        *,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        super().__init__(
            output_size=output_size,
            spatial_scale=spatial_scale,
            sampling_ratio=sampling_ratio,
            aligned=aligned,
            memory_format=memory_format,
        )

    def _checked(self, **options: Any) -> dict[str, Any] | None:
        is_channels_last_3d(options.pop("memory_format"))
        checked_options(XP, *options.values())
        return None

    def _pooling(self) -> Options:
        return checked_options(XP, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)

    @property
    def _bins(self) -> tuple[int, ...]:
        return self._pooling().bins

    @property
    def _scales(self) -> tuple[float, ...]:
        return self._pooling().scales

    @property
    def _channels_last(self) -> bool:
        return is_channels_last_3d(self.memory_format)

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        """Pool each box.

        Args:
            input: The volume, of shape `[N, C, D, H, W]`. It may be uint8, bool, int16 or uint16, which gives float32.
            rois: A tensor of shape `[K, 7]` whose columns are the image's index, x1, y1, z1, x2, y2 and z2, in image
                voxels. Without the index, they may be a list with one `[L, 6]` tensor per image, or a batch of shape
                `[N, L, 6]`.

        Returns:
            The pooled boxes, of shape `[K, C, depth, height, width]` and of the volume's type. A batch gives `N, L` in
            place of `K`.
        """
        if not torch.jit.is_scripting():
            return self._eager(input, rois)
        parts, listed = as_list(rois)
        return torch.ops.tricaffe.scripted_roi_align_3d(
            input, parts, listed, self._bins, self._scales, self.sampling_ratio, self.aligned, self._channels_last
        )

    def _eager(self, input: Tensor, rois: Boxes) -> Tensor:
        return functions.roi_align_3d(input, rois, **self._keywords())
