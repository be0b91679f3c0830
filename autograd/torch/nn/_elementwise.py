"""The modules that work entry by entry. Each calls the function of the same name."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from torch import Tensor

from tricaffe.ops import checks
from tricaffe.ops.margin import spec as margin_spec
from tricaffe.ops.margin.spec import Fallback
from tricaffe.ops.one_hot import spec as one_hot_spec
from tricaffe.ops.power import spec as power_spec
from tricaffe.ops.tile import spec as tile_spec

from .. import _functions as functions
from .._framework import XP
from ._base import Layer, MarginLayer


class Power(Layer):
    """Computes `(shift + scale * x) ** power` for each element, as Caffe's Power layer does.

    The function [`power`][tricaffe.torch.power] describes the options in full.

    Args:
        power: The exponent.
        scale: The factor on `x`.
        shift: What is added after scaling.

    Examples:
        >>> tc.nn.Power(2.0, shift=1.0)(torch.tensor([1.0, 2.0]))
        tensor([4., 9.])
    """

    power: float
    scale: float
    shift: float

    def __init__(self, power: float = 1.0, scale: float = 1.0, shift: float = 0.0) -> None:
        super().__init__(power=power, scale=scale, shift=shift)

    def _checked(self, **options: Any) -> dict[str, Any] | None:
        return power_spec.options(**options)._asdict()

    def forward(self, x: Tensor) -> Tensor:
        """Scale, shift and raise `x`.

        Args:
            x: Floats of any shape.

        Returns:
            A tensor with the shape and type of `x`.
        """
        return functions.power(x, **self._keywords())


class Tile(Layer):
    """Joins copies of its input along one axis, as Caffe's Tile layer does.

    The function [`tile`][tricaffe.torch.tile] describes the options in full.

    Args:
        tiles: The number of copies, at least 1.
        axis: The axis that grows.

    Examples:
        >>> tc.nn.Tile(2)(torch.tensor([[1, 2]]))
        tensor([[1, 2, 1, 2]])
    """

    tiles: int
    axis: int

    def __init__(self, tiles: int, axis: int = 1) -> None:
        super().__init__(tiles=tiles, axis=axis)

    def _checked(self, **options: Any) -> dict[str, Any] | None:
        return tile_spec.options(XP, **options)._asdict()

    def forward(self, x: Tensor) -> Tensor:
        """Repeat `x`.

        Args:
            x: Floats, integers or bools, with at least one axis.

        Returns:
            A tensor of `x`'s type that is `tiles` times as long along `axis`.
        """
        return functions.tile(x, **self._keywords())


class BucketOneHot(Layer):
    """Gives the one-hot code of the bucket that each value falls in, as MyCaffe's OneHot layer does.

    The function [`bucket_one_hot`][tricaffe.torch.bucket_one_hot] describes the options in full.

    Args:
        bins: The number of equal buckets between `min` and `max`, or a list of n + 1 rising edges for n buckets.
        min: The lower edge of the first bucket.
        max: The upper edge of the last bucket.
        axis: The axis that the buckets replace, or `None` for a new last axis.
        min_axes: Axes of size 1 are appended until the result has this many.

    Examples:
        >>> tc.nn.BucketOneHot([0.0, 0.1, 1.0])(torch.tensor([0.05, 0.5]))
        tensor([[1., 0.],
                [0., 1.]])
    """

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
        super().__init__(bins=bins, min=min, max=max, axis=axis, min_axes=min_axes)

    def _checked(self, **options: Any) -> dict[str, Any] | None:
        one_hot_spec.placement(options["axis"], options["min_axes"])
        buckets = one_hot_spec.options(XP, options["bins"], options["min"], options["max"])
        return {"bins": buckets.edges or buckets.bins}

    def forward(self, x: Tensor) -> Tensor:
        """Encode `x`.

        Args:
            x: Floats of any shape.

        Returns:
            Zeros and ones of `x`'s type. By default the shape is `[*x.shape, buckets]`.
        """
        return functions.bucket_one_hot(x, **self._keywords())


class CosinAddm(MarginLayer):
    """Adds an angle to each row's cosine at its label, as Caffe's CosinAddm layer does.

    In eval mode it returns its input and needs no labels, unless `transform_test` is set.

    The function [`cosin_add_m`][tricaffe.torch.cosin_add_m] describes the options in full.

    Args:
        m: The angle added at the label, in radians.
        transform_test: Whether to add the margin in eval mode too.

    Examples:
        >>> layer, cosine = tc.nn.CosinAddm(m=0.5), torch.tensor([[0.5, 0.25]])
        >>> layer(cosine, torch.tensor([0]))
        tensor([[0.0236, 0.2500]])
        >>> layer.eval()(cosine)
        tensor([[0.5000, 0.2500]])
    """

    _scheduled: ClassVar[dict[str, Callable[[str, float], float]]] = {"m": margin_spec.angle}
    m: float | Tensor
    transform_test: bool

    def __init__(self, m: float | Tensor = 0.5, transform_test: bool = False) -> None:
        super().__init__(m=m, transform_test=transform_test)

    def _checked(self, **options: Any) -> dict[str, Any] | None:
        return {"transform_test": checks.flag("transform_test", options["transform_test"])}

    def forward(self, cosine: Tensor, labels: Tensor | None = None) -> Tensor:
        """Add the margin, in training mode or with `transform_test`.

        Args:
            cosine: Cosines of shape `[N, classes]`. Further axes of size 1 are allowed.
            labels: Each row's class, as integers or whole floats of shape `[N]`. Further axes of size 1 are allowed. A
                negative label leaves its row unchanged. They may be `None` when no margin is added.

        Returns:
            A tensor with the shape and type of `cosine`.
        """
        if not (self.training or self.transform_test):
            return cosine
        if labels is None:
            raise TypeError("labels must be a torch.Tensor in training mode or with transform_test, got None")
        return functions.cosin_add_m(cosine, labels, self._value("m", cosine))


class AngularMargin(MarginLayer):
    """Turns cosines into logits, with an ArcFace or CosFace margin at each row's label.

    It does the same in training and eval mode. `margin`, `cos_margin` and `scale` may be assigned at any time, and
    nothing recompiles.

    The function [`angular_margin`][tricaffe.torch.angular_margin] describes the options in full.

    Args:
        margin: The angle added at the label, in radians.
        cos_margin: What is then subtracted from the label's cosine, as in CosFace.
        scale: The factor that turns cosines into logits.
        fallback: What replaces `cos(θ + margin)` at large angles.
        straight_through: Whether backward treats the margin as a constant offset, as insightface does.

    Examples:
        >>> layer = tc.nn.AngularMargin(margin=0.5, scale=4.0)
        >>> layer(torch.tensor([[0.5, 0.25]]), torch.tensor([0]))
        tensor([[0.0944, 1.0000]])
    """

    margin: float | Tensor
    cos_margin: float | Tensor
    scale: float | Tensor
    fallback: Fallback
    straight_through: bool

    def __init__(
        self,
        margin: float | Tensor = 0.5,
        *,
        cos_margin: float | Tensor = 0.0,
        scale: float | Tensor = 1.0,
        fallback: Fallback = "linear",
        straight_through: bool = False,
    ) -> None:
        super().__init__(
            margin=margin, cos_margin=cos_margin, scale=scale, fallback=fallback, straight_through=straight_through
        )

    def _checked(self, **options: Any) -> dict[str, Any] | None:
        return margin_spec.options(options["fallback"], options["straight_through"])._asdict()

    def forward(
        self,
        cosine: Tensor,
        labels: Tensor,
        *,
        margin: float | Tensor | None = None,
        cos_margin: float | Tensor | None = None,
    ) -> Tensor:
        """Apply the margins and the scale.

        Args:
            cosine: Cosines of shape `[N, classes]`.
            labels: Each row's class, as integers of shape `[N]` or `[N, 1]`. A row with a negative label gets no
                margin.
            margin: An angle in radians, or one per row, that replaces the module's `margin` in this call.
            cos_margin: A value, or one per row, that replaces the module's `cos_margin` in this call.

        Returns:
            The logits, with the shape and type of `cosine`.
        """
        return functions.angular_margin(
            cosine,
            labels,
            self._value("margin", cosine, margin),
            cos_margin=self._value("cos_margin", cosine, cos_margin),
            scale=self._value("scale", cosine),
            fallback=self.fallback,
            straight_through=self.straight_through,
        )
