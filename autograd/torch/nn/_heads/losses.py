"""The loss modules for one device."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from tricaffe.ops import checks
from tricaffe.ops.margin.spec import Fallback
from tricaffe.ops.margin_loss.spec import LossReduction

from .base import Head


class ArcFaceLoss(Head):
    """The ArcFace loss, with class centres of its own.

    It replaces a normalised linear layer, the margin and the cross-entropy. Give its parameters to the optimiser.
    `margin`, `cos_margin`, `scale`, `inter_margin` and `curriculum` may be assigned during training, and nothing
    recompiles. At most one of `inter_top_k`, `inter_filter` and `curriculum` may be on.

    The function [`margin_cross_entropy`][tricaffe.torch.margin_cross_entropy] describes the options in full.

    Args:
        num_classes: The number of classes.
        embedding_size: The length D of an embedding.
        margin: The angle added at the label, in radians.
        cos_margin: What is then subtracted from the label's cosine, as in CosFace.
        scale: The factor that turns cosines into logits.
        fallback: What replaces `cos(θ + margin)` at large angles.
        straight_through: Whether backward treats the margin as a constant offset, as insightface does.
        sub_centers: The number of centres per class, from 1 to 64.
        label_smoothing: The share of the target, from 0 to 1, that is spread evenly over the classes.
        reduction: `"mean"` over the rows that are not ignored, `"sum"`, or `"none"` for a loss per row.
        inter_top_k: How many of each row's nearest other classes get `inter_margin`, from 0 to 32.
        inter_margin: The angle, in radians, by which those classes are moved nearer.
        inter_filter: Another class's cosine counts as 0 if it is above this.
        curriculum: CurricularFace's `t`, or `None` to turn that rule off.
        sample_rate: The share of the classes that a training step uses, above 0 and at most 1 (Partial FC). The sample
            holds the batch's classes and random others, and the rest get a zero gradient.
        sparse_grad: Whether a sampled step gives `weight` a sparse gradient, which `tc.optim`'s optimisers take.
        device: The device of `weight`.
        dtype: The float type of `weight`.

    Attributes:
        weight: The class centres, a parameter of shape `[num_classes * sub_centers, embedding_size]`.

    Examples:
        >>> head = tc.nn.ArcFaceLoss(num_classes=10, embedding_size=4)
        >>> head(torch.randn(2, 4), torch.tensor([3, 7])).backward()
        >>> head.weight.grad.shape
        torch.Size([10, 4])
        >>> head.predict(head.weight[[3, 7]])
        tensor([3, 7])
    """

    if TYPE_CHECKING:  # hidden from TorchScript
        cos_margin: float | Tensor
        fallback: str
        straight_through: bool

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        margin: float | Tensor = 0.5,
        *,
        cos_margin: float | Tensor = 0.0,
        scale: float | Tensor = 64.0,
        fallback: Fallback = "linear",
        straight_through: bool = False,
        sub_centers: int = 1,
        label_smoothing: float = 0.0,
        reduction: LossReduction = "mean",
        inter_top_k: int = 0,
        inter_margin: float | Tensor = 0.06,
        inter_filter: float = 0.0,
        curriculum: float | Tensor | None = None,
        sample_rate: float = 1.0,
        sparse_grad: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        Head.__init__(
            self,
            num_classes=num_classes,
            embedding_size=embedding_size,
            margin=margin,
            cos_margin=cos_margin,
            scale=scale,
            fallback=fallback,
            straight_through=straight_through,
            sub_centers=sub_centers,
            label_smoothing=label_smoothing,
            reduction=reduction,
            inter_top_k=inter_top_k,
            inter_margin=inter_margin,
            inter_filter=inter_filter,
            curriculum=curriculum,
            sample_rate=sample_rate,
            sparse_grad=sparse_grad,
            device=device,
            dtype=dtype,
        )

    @torch.jit.unused
    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor,
        *,
        margin: float | Tensor | None = None,
        cos_margin: float | Tensor | None = None,
        return_stats: bool = False,
    ) -> Any:
        """Compute the loss of a batch.

        Args:
            embeddings: Floats of shape `[B, embedding_size]`. They need not be normalised.
            labels: Each row's class, as integers of shape `[B]` or `[B, 1]`. A row with a negative label is ignored.
            margin: An angle in radians, or one per row, that replaces the module's `margin` in this call.
            cos_margin: A value, or one per row, that replaces the module's `cos_margin` in this call.
            return_stats: Whether to return each row's statistics too.

        Returns:
            The loss, in float32, or in float64 if `embeddings` or `weight` is. It is 0-d, or `[B]` with
            `reduction="none"`. With `return_stats=True`, the result is `(loss, stats)`, where `stats` has each row's
            `label_cosine`, `rival_cosine` and `rival`.

        Raises:
            TypeError: If an argument has the wrong type.
            ValueError: If a shape, device or option is wrong. On a CPU, also if a label is not below the number of
                classes; on a GPU that row gives NaN.
        """
        margins = self._value("margin", embeddings, margin), self._value("cos_margin", embeddings, cos_margin)
        return self._loss(embeddings, labels, margins, return_stats)


class CurricularFaceLoss(ArcFaceLoss):
    """The CurricularFace loss, which gives hard classes more weight as training goes on.

    It is [`ArcFaceLoss`][tricaffe.torch.nn.ArcFaceLoss] with the buffer `t` as its `curriculum`. In training mode, each
    call first moves `t` 1% of the way to the mean cosine between the batch's embeddings and their own classes.

    It takes the options of `ArcFaceLoss`, apart from the rules for the other classes.

    Attributes:
        t: A 0-d buffer that starts at 0. It stays float32 when the module is cast to 16 bits.

    Examples:
        >>> head = tc.nn.CurricularFaceLoss(num_classes=10, embedding_size=4)
        >>> loss = head(head.weight[:2].detach(), torch.tensor([0, 1]))  # both cosines are 1
        >>> head.t
        tensor(0.0100)
    """

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        margin: float | Tensor = 0.5,
        *,
        cos_margin: float | Tensor = 0.0,
        scale: float | Tensor = 64.0,
        fallback: Fallback = "linear",
        straight_through: bool = False,
        sub_centers: int = 1,
        label_smoothing: float = 0.0,
        reduction: LossReduction = "mean",
        sample_rate: float = 1.0,
        sparse_grad: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        Head.__init__(
            self,
            num_classes=num_classes,
            embedding_size=embedding_size,
            margin=margin,
            cos_margin=cos_margin,
            scale=scale,
            fallback=fallback,
            straight_through=straight_through,
            sub_centers=sub_centers,
            label_smoothing=label_smoothing,
            reduction=reduction,
            sample_rate=sample_rate,
            sparse_grad=sparse_grad,
            device=device,
            dtype=dtype,
            curricular=True,
        )


class CosFaceLoss(Head):
    """The CosFace loss, with class centres of its own.

    It is like [`ArcFaceLoss`][tricaffe.torch.nn.ArcFaceLoss], but `margin` is subtracted from the label's cosine, and
    no angle is added.

    The function [`margin_cross_entropy`][tricaffe.torch.margin_cross_entropy] describes the options in full. There,
    this margin is called `cos_margin`.

    Args:
        num_classes: The number of classes.
        embedding_size: The length D of an embedding.
        margin: What is subtracted from the label's cosine.
        scale: The factor that turns cosines into logits.
        sub_centers: The number of centres per class, from 1 to 64.
        label_smoothing: The share of the target, from 0 to 1, that is spread evenly over the classes.
        reduction: `"mean"` over the rows that are not ignored, `"sum"`, or `"none"` for a loss per row.
        inter_top_k: How many of each row's nearest other classes get `inter_margin`, from 0 to 32.
        inter_margin: The angle, in radians, by which those classes are moved nearer.
        inter_filter: Another class's cosine counts as 0 if it is above this.
        curriculum: CurricularFace's `t`, or `None` to turn that rule off.
        sample_rate: The share of the classes that a training step uses, above 0 and at most 1 (Partial FC). The sample
            holds the batch's classes and random others, and the rest get a zero gradient.
        sparse_grad: Whether a sampled step gives `weight` a sparse gradient, which `tc.optim`'s optimisers take.
        device: The device of `weight`.
        dtype: The float type of `weight`.

    Attributes:
        weight: The class centres, a parameter of shape `[num_classes * sub_centers, embedding_size]`.

    Examples:
        >>> head = tc.nn.CosFaceLoss(num_classes=10, embedding_size=4, reduction="none")
        >>> head(torch.randn(2, 4), torch.tensor([3, 7])).shape
        torch.Size([2])
    """

    _scheduled: ClassVar[dict[str, Callable[[str, float], float]]] = Head._scheduled | {"margin": checks.real}

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        margin: float | Tensor = 0.35,
        *,
        scale: float | Tensor = 64.0,
        sub_centers: int = 1,
        label_smoothing: float = 0.0,
        reduction: LossReduction = "mean",
        inter_top_k: int = 0,
        inter_margin: float | Tensor = 0.06,
        inter_filter: float = 0.0,
        curriculum: float | Tensor | None = None,
        sample_rate: float = 1.0,
        sparse_grad: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        Head.__init__(
            self,
            num_classes=num_classes,
            embedding_size=embedding_size,
            margin=margin,
            scale=scale,
            sub_centers=sub_centers,
            label_smoothing=label_smoothing,
            reduction=reduction,
            inter_top_k=inter_top_k,
            inter_margin=inter_margin,
            inter_filter=inter_filter,
            curriculum=curriculum,
            sample_rate=sample_rate,
            sparse_grad=sparse_grad,
            device=device,
            dtype=dtype,
        )

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__("margin" if name == "cos_margin" else name, value)

    @property
    def cos_margin(self) -> float | Tensor:
        """`margin`, under the name that `ArcFaceLoss` gives it."""
        return self.margin

    @torch.jit.unused
    def forward(
        self, embeddings: Tensor, labels: Tensor, *, margin: float | Tensor | None = None, return_stats: bool = False
    ) -> Any:
        """Compute the loss of a batch.

        Args:
            embeddings: Floats of shape `[B, embedding_size]`. They need not be normalised.
            labels: Each row's class, as integers of shape `[B]` or `[B, 1]`. A row with a negative label is ignored.
            margin: A value, or one per row, that replaces the module's `margin` in this call.
            return_stats: Whether to return each row's statistics too.

        Returns:
            The loss, in float32, or in float64 if `embeddings` or `weight` is. It is 0-d, or `[B]` with
            `reduction="none"`. With `return_stats=True`, the result is `(loss, stats)`, where `stats` has each row's
            `label_cosine`, `rival_cosine` and `rival`.

        Raises:
            TypeError: If an argument has the wrong type.
            ValueError: If a shape, device or option is wrong. On a CPU, also if a label is not below the number of
                classes; on a GPU that row gives NaN.
        """
        return self._loss(embeddings, labels, (0.0, self._value("margin", embeddings, margin)), return_stats)
