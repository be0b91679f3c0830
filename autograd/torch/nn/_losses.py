"""The margin losses, which own their class centres."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import normalize

from tricaffe.ops import checks
from tricaffe.ops.margin_loss import spec as loss_spec

from .. import _dtensor
from .._framework import XP, describe
from .._functions import margin_cross_entropy
from ._base import MarginLayer

CHUNK_ELEMENTS = 2**22  # the most cosines, and the most normalised weights, that `predict` holds at once


class _MarginLoss(MarginLayer):
    if TYPE_CHECKING:  # hidden from TorchScript
        num_classes: int
        embedding_size: int
        margin: float | Tensor
        scale: float | Tensor
        sub_centers: int
        label_smoothing: float
        reduction: str

    def __init__(self, device: torch.device | str | None, dtype: torch.dtype | None, **options: Any) -> None:
        super().__init__(**options)
        most_classes = loss_spec.MOST_CENTRES // self.sub_centers
        for name, most in (("num_classes", most_classes), ("embedding_size", loss_spec.MOST_DEPTH)):
            checks.within(name, checks.integer(name, options[name]), 1, most)
        weight = torch.empty(self.num_classes * self.sub_centers, self.embedding_size, device=device, dtype=dtype)
        checks.dtype("weight", describe(weight))
        self.weight = torch.nn.Parameter(weight)
        self._move_twins(weight.device)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the centres from N(0, 0.01²), as insightface does."""
        torch.nn.init.normal_(self.weight, std=0.01)

    def logits(self, embeddings: Tensor) -> Tensor:
        """scale · cosine for every class, with no margin: [B, num_classes], in float32 or float64."""
        self._check(embeddings)
        return self._locally(self._logits, embeddings, self._value("scale", embeddings))

    @torch.no_grad()
    def predict(self, embeddings: Tensor) -> Tensor:
        """Each row's nearest class, found chunk by chunk. The first wins a tie."""
        self._check(embeddings)
        return self._locally(self._nearest, embeddings)

    def _locally(self, method: Callable[..., Tensor], embeddings: Tensor, *scale: float | Tensor) -> Tensor:
        """Outside `forward`, FSDP leaves the weight a DTensor."""
        inputs, names = (embeddings, self.weight, *scale), ("embeddings", "weight", "scale")
        return _dtensor.locally(lambda *parts: [method(*parts)], names[: len(inputs)], inputs)[0]

    def _logits(self, embeddings: Tensor, weight: Tensor, scale: float | Tensor) -> Tensor:
        return self._cosines(self._directions(embeddings), weight) * scale

    def _nearest(self, embeddings: Tensor, weight: Tensor) -> Tensor:
        directions = self._directions(embeddings)
        step = max(CHUNK_ELEMENTS // (max(directions.shape) * self.sub_centers), 1)
        best = directions.new_full(directions.shape[:1], -torch.inf)
        top = torch.zeros_like(best, dtype=torch.int64)
        for chunk, centres in enumerate(weight.split(step * self.sub_centers)):
            cosine, index = self._cosines(directions, centres).max(1)
            top = torch.where(cosine > best, index + chunk * step, top)
            best = torch.fmax(cosine, best)
        return top

    def _check(self, embeddings: Tensor) -> None:
        described = describe(checks.array(XP, "embeddings", embeddings))
        checks.dtype("embeddings", described)
        checks.shape("embeddings", described, "B", self.embedding_size)
        if embeddings.device != self.weight.device:
            raise ValueError(f"embeddings must be on weight's device, {self.weight.device}, got {embeddings.device}")

    def _directions(self, embeddings: Tensor) -> Tensor:
        real = torch.float64 if torch.float64 in (embeddings.dtype, self.weight.dtype) else torch.float32
        return normalize(embeddings.to(real))

    def _cosines(self, directions: Tensor, centres: Tensor) -> Tensor:
        # Cosines rounded to 16 bits tie far too often to rank many classes.
        with torch.autocast(directions.device.type, enabled=False):
            cosines = directions @ normalize(centres.to(directions.dtype)).T
        sizes = centres.shape[0] // self.sub_centers, self.sub_centers  # ONNX cannot infer a size in an empty batch
        return cosines if self.sub_centers == 1 else cosines.unflatten(1, sizes).max(2).values


class ArcFaceLoss(_MarginLoss):
    """`margin_cross_entropy` with its own `weight`, of shape [num_classes · sub_centers, embedding_size].

    `margin` is in radians. It, `cos_margin` and `scale` may be assigned during training, and nothing recompiles.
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
        fallback: str = "linear",
        straight_through: bool = False,
        sub_centers: int = 1,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        loss_spec.options(fallback, straight_through, sub_centers, label_smoothing, reduction)
        super().__init__(
            device,
            dtype,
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
        )

    @torch.jit.unused
    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor,
        *,
        margin: float | Tensor | None = None,
        cos_margin: float | Tensor | None = None,
    ) -> Tensor:
        """A margin given here, one value or one per row, stands in for the module's during this call."""
        return margin_cross_entropy(
            embeddings,
            self.weight,
            labels,
            self._value("margin", embeddings, margin),
            cos_margin=self._value("cos_margin", embeddings, cos_margin),
            scale=self._value("scale", embeddings),
            fallback=self.fallback,
            straight_through=self.straight_through,
            sub_centers=self.sub_centers,
            label_smoothing=self.label_smoothing,
            reduction=self.reduction,
        )


class CosFaceLoss(_MarginLoss):
    """As `ArcFaceLoss`, but `margin` is taken off the label's cosine, and no angle is added."""

    _scheduled: ClassVar[dict[str, Callable[[str, float], float]]] = {"margin": checks.real, "scale": checks.real}

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        margin: float | Tensor = 0.35,
        *,
        scale: float | Tensor = 64.0,
        sub_centers: int = 1,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        loss_spec.options("none", False, sub_centers, label_smoothing, reduction)
        super().__init__(
            device,
            dtype,
            num_classes=num_classes,
            embedding_size=embedding_size,
            margin=margin,
            scale=scale,
            sub_centers=sub_centers,
            label_smoothing=label_smoothing,
            reduction=reduction,
        )

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__("margin" if name == "cos_margin" else name, value)

    @property
    def cos_margin(self) -> float | Tensor:
        """`margin`, under the name that `ArcFaceLoss` gives it."""
        return self.margin

    @torch.jit.unused
    def forward(self, embeddings: Tensor, labels: Tensor, *, margin: float | Tensor | None = None) -> Tensor:
        """A margin given here, one value or one per row, stands in for the module's during this call."""
        return margin_cross_entropy(
            embeddings,
            self.weight,
            labels,
            0.0,
            cos_margin=self._value("margin", embeddings, margin),
            scale=self._value("scale", embeddings),
            fallback="none",
            sub_centers=self.sub_centers,
            label_smoothing=self.label_smoothing,
            reduction=self.reduction,
        )
