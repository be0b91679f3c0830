"""What every loss module is: its options and centres, and the steps of a call."""

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from tricaffe.ops import checks
from tricaffe.ops.cosines.products import normalised
from tricaffe.ops.cosines.spec import MOST_CENTRES, MOST_DEPTH
from tricaffe.ops.margin import spec as margin_spec
from tricaffe.ops.margin_loss import spec as loss_spec
from tricaffe.ops.margin_loss import whole

from ... import _dtensor
from ..._arrays import Traced
from ..._framework import XP, describe, is_portable, untraced
from ..._functions import autocast_type, cosine_top_k, loss_options
from ..._private import hooks_of_calls
from ..._rounding import first_row, mark_as_centres, own_rows
from .._base import MarginLayer
from .classes import FRESH, as_classes, checked_classes, checked_fresh, looked_up, move_centres
from .curriculum import advance, no_calls
from .gradient import sparse_rows
from .hooks import register_hooks
from .peers import Alone, Ranks
from .sampling import Sample, checked_rate, sample_size, sampled

# What a head computes with if its class has no such option, or it was pickled before the option came.
_FORM: dict[str, Any] = {
    "fallback": "none",
    "straight_through": False,
    "sub_centers": 1,
    "label_smoothing": 0.0,
    "reduction": "mean",
}
NO_RULE: dict[str, Any] = {"inter_top_k": 0, "inter_margin": 0.06, "inter_filter": 0.0, "curriculum": None}
_DEVIATION = 0.01  # of fresh centres
_LATER = NO_RULE | {"sample_rate": 1.0, "sparse_grad": False}
_SHAPING = ("num_classes", "embedding_size", "sub_centers", "process_group")
VALUES = (*margin_spec.PARAMETERS, "inter_margin", "curriculum")  # a call's numbers or tensors


class Head(MarginLayer):
    __jit_unused_properties__ = ["curricular"]  # noqa: RUF012

    if TYPE_CHECKING:  # hidden from TorchScript
        num_classes: int
        embedding_size: int
        margin: float | Tensor
        scale: float | Tensor
        sub_centers: int
        label_smoothing: float
        reduction: str
        inter_top_k: int
        inter_margin: float | Tensor
        inter_filter: float
        curriculum: float | Tensor | None
        sample_rate: float
        sparse_grad: bool
        t: Tensor

    _scheduled: ClassVar[dict[str, Callable[[str, float], float]]] = MarginLayer._scheduled | {
        "inter_margin": margin_spec.angle,
        "curriculum": checks.real,
    }

    def __init__(
        self, device: torch.device | str | None, dtype: torch.dtype | None, curricular: bool = False, **options: Any
    ) -> None:
        super().__init__(**options)
        self._fill_in()
        checks.within("embedding_size", checks.integer("embedding_size", self.embedding_size), 1, MOST_DEPTH)
        weight = self._new_weight(checks.integer("num_classes", self.num_classes), device, dtype)
        checks.dtype("weight", describe(weight))
        self.weight = torch.nn.Parameter(weight)
        self._set_curricular(curricular)
        self.reset_parameters()

    def _set_curricular(self, curricular: bool) -> None:
        weight = self.weight
        if checks.flag("curricular", curricular):
            if self.curriculum is not None:
                raise ValueError("curriculum must be None with curricular=True, which takes it from t")
            self.register_buffer("t", weight.new_zeros((), dtype=torch.promote_types(weight.dtype, torch.float32)))
        whole.rule(self.inter_top_k, self.inter_margin, self.inter_filter, 0.0 if curricular else self.curriculum)
        self._move_twins(weight.device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SHAPING and name in self.__dict__ and value != self.__dict__[name]:
            raise AttributeError(f"{name} is read-only, since it fixes the weight's shape: build a new head")
        if name in _FORM:
            loss_spec.options(**_FORM | {name: value})
        elif name in ("inter_top_k", "inter_filter"):
            whole.rule(**NO_RULE | {name: value})
        elif name == "sample_rate":
            checked_rate(value)
        elif name == "sparse_grad" and checks.flag(name, value):
            register_hooks()
        elif name == "curriculum" and value is not None and self.curricular:
            raise AttributeError("a curricular head takes its curriculum from t: call t.fill_()")
        super().__setattr__(name, value)
        if name == "weight":
            mark_as_centres(value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_calls"}

    def _move_twins(self, device: torch.device) -> None:
        super()._move_twins(device)
        if self.curricular:
            self._calls = no_calls(self._place.device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._options += self._fill_in()
        self._loaded()

    def _loaded(self) -> None:
        """Copying, converting or loading may have put another parameter in the weight's place."""
        for name, parameter in self.named_parameters():
            mark_as_centres(parameter if "weight" in name else None)

    def _fill_in(self) -> tuple[str, ...]:
        missing = tuple(name for name in _LATER if not hasattr(self, name))
        for name in missing:
            setattr(self, name, _LATER[name])
        return missing

    def _new_weight(self, classes: int, device: torch.device | str | None, dtype: torch.dtype | None) -> Tensor:
        checks.within("num_classes", classes, 1, MOST_CENTRES // self.sub_centers)
        return torch.empty(classes * self.sub_centers, self.embedding_size, device=device, dtype=dtype)

    def _moved(self, buffers: dict[str, Tensor]) -> None:
        self._loaded()
        if self.curricular and self.t.itemsize < 4:  # 16 bits would round most updates away
            self.t = buffers["t"].to(self.t.device, torch.float32)

    @property
    def curricular(self) -> bool:
        """Whether this head trains as CurricularFace, and so has the buffer `t`."""
        return hasattr(self, "t")

    def reset_parameters(self) -> None:
        """Draw the centres from N(0, 0.01²), as insightface does, and set `t` to 0 if there is one."""
        torch.nn.init.normal_(self.weight, std=_DEVIATION)
        if self.curricular:
            torch.nn.init.zeros_(self.t)  # transformers keeps this from undoing what it has loaded

    def centres(self, classes: Sequence[int] | Tensor) -> Tensor:
        """Read some classes' centres, with a gradient. With a sharded head, every rank calls it with its own classes.

        Args:
            classes: Integers. A negative one gives zeros.

        Returns:
            A new tensor of shape `[len(classes), sub_centers, embedding_size]`.

        Raises:
            TypeError: If `classes` are not integers.
            ValueError: On a CPU, if a class is not below the number of classes; on a GPU its centres are NaN.
        """
        classes, found = (untraced(self._centres) if self._runs_eagerly() else self._centres)(classes)
        return found.masked_fill((classes >= self.num_classes)[:, None, None], torch.nan)

    def _asked_for(self, classes: Any) -> Tensor:
        classes = as_classes(classes, self.num_classes, self.weight.device)
        if not (torch.compiler.is_compiling() or is_portable()) and checks.value_checks_on(default=classes.is_cpu):
            margin_spec.verify_labels(np.from_dlpack(classes.cpu()), self.num_classes, "classes")
        return classes.clamp(FRESH, self.num_classes)

    def _centres(self, classes: Any) -> tuple[Tensor, Tensor]:
        inputs, options = (self._asked_for(classes), self.weight), (self.sub_centers, self._is_sparse())
        return inputs[0], _dtensor.locally(lambda x, y: [looked_up(y, x, *options)], ("classes", "weight"), inputs)[0]

    def with_classes(
        self, classes: Sequence[int] | Tensor, fresh: Tensor | None = None, *, sub_centers: int | None = None
    ) -> Self:
        """Make a new head with classes added, dropped or reordered. This one stays as it is.

        With a sharded head, every rank must call it, with the same arguments.

        Args:
            classes: For each new class, the old class whose centres it takes, or −1 for fresh ones.
            fresh: The fresh centres in order, as `[n, embedding_size]` or `[n, sub_centers, embedding_size]`. Without
                it they are random.
            sub_centers: Another number of centres per class. All classes must then be fresh.

        Returns:
            A head of the same kind, options and mode, with `len(classes)` classes. It needs a new optimiser.

        Raises:
            TypeError: If `classes` are not integers, the weight is a `DTensor` or parametrized, or a function has been
                assigned in place of a method.
            ValueError: If `classes` is empty or has an entry out of range, or `fresh` has the wrong shape.

        Examples:
            >>> head = tc.nn.ArcFaceLoss(3, 4)
            >>> larger = head.with_classes([2, 0, -1, -1])
            >>> larger.num_classes, torch.equal(larger.weight[0], head.weight[2])
            (4, True)
        """
        (wanted, fresh, sub_centers), weight = self._checked_change(classes, fresh, sub_centers), self.weight
        computed = [x for x in vars(self).values() if isinstance(x, Tensor) and not x.is_leaf]
        hooks = [x for x in hooks_of_calls(self) if getattr(x, "__self__", None) is not self]  # or owners are copied
        head = copy.deepcopy(self, {id(shared): shared for shared in (weight, *computed, *hooks)})
        vars(head).update(num_classes=len(wanted), sub_centers=sub_centers)
        rows = head._new_weight(len(wanted), weight.device, weight.dtype)
        head.register_parameter("weight", torch.nn.Parameter(rows, weight.requires_grad))
        head._loaded()
        if FRESH in wanted and fresh is None:
            torch.nn.init.normal_(head.weight, std=_DEVIATION)
        if fresh is not None:
            first, (places,) = first_row(head.weight) // sub_centers, (wanted == FRESH).nonzero(as_tuple=True)
            own = (places >= first) & (places < first + len(head._by_class()))
            head._by_class()[places[own] - first] = fresh[own].to(weight.device, weight.dtype)
        if (wanted != FRESH).any():
            move_centres(self._by_class(), head._by_class(), wanted, *self._movers())
        return head

    def _checked_change(self, classes: Any, fresh: Any, sub_centers: Any) -> tuple[Tensor, Tensor | None, int]:
        if _dtensor.is_dtensor(self.weight) or not isinstance(self.weight, torch.nn.Parameter):
            raise TypeError(
                "weight must be a plain parameter for with_classes, got a DTensor or a computed one: "
                "change the classes before applying FSDP or a parametrization"
            )
        for name, x in vars(self).items():
            if callable(x) and callable(getattr(type(self), name, None)) and getattr(x, "__self__", None) is not self:
                raise TypeError(
                    f"the new head's {name} would call the old head: delete head.{name}, and assign it anew"
                )
        wanted, same = checked_classes(classes, self.num_classes), self.sub_centers
        sub_centers = same if sub_centers is None else loss_options("none", False, sub_centers, 0, "sum").sub_centers
        if (count := int((wanted == FRESH).sum())) < len(wanted) and sub_centers != same:
            raise ValueError(f"sub_centers must stay {same} unless all classes are fresh, got {sub_centers}")
        fresh = None if fresh is None else checked_fresh(fresh, count, sub_centers, self.embedding_size)
        return wanted, fresh, sub_centers

    def _by_class(self) -> Tensor:
        rows = own_rows(self.weight).detach()
        return rows.unflatten(0, (len(rows) // self.sub_centers, self.sub_centers))

    def _movers(self) -> tuple[Any, ...]:
        """The last arguments of `move_centres`."""
        return (self.num_classes,)

    def logits(self, embeddings: Tensor) -> Tensor:
        """Compute `scale` times the cosine to every class, with no margin. A head that is split over ranks raises.

        Args:
            embeddings: Floats of shape `[B, embedding_size]`. They need not be normalised.

        Returns:
            The whole `[B, num_classes]` matrix, in float32, or in float64 if `embeddings` or `weight` is.
        """
        self._check(embeddings)
        inputs = embeddings, self.weight, self._value("scale", embeddings)
        # Outside `forward`, FSDP leaves the weight a DTensor.
        return _dtensor.locally(lambda *parts: [self._logits(*parts)], ("embeddings", "weight", "scale"), inputs)[0]

    def top_k(self, embeddings: Tensor, k: int = 1, exclude: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Find each embedding's `k` nearest classes, as [`cosine_top_k`][tricaffe.torch.cosine_top_k] does.

        With a sharded head, every rank must call it, with its own rows. If one gives `exclude`, all must.

        Args:
            embeddings: Floats of shape `[B, embedding_size]`. They need not be normalised.
            k: How many classes to return per row, from 1 to 2,048 and at most the number of classes.
            exclude: For each row, a class that it may not choose, or a negative number. Integers of shape `[B]`.

        Returns:
            `(cosines, classes)`, each of shape `[B, k]`, with the nearest class first.
        """
        return self._top_k(embeddings, k, exclude)

    def _top_k(self, embeddings: Tensor, k: int, exclude: Tensor | None) -> tuple[Tensor, Tensor]:
        self._check(embeddings)
        return cosine_top_k(embeddings, self.weight, k, sub_centers=self.sub_centers, exclude=exclude)

    def predict(self, embeddings: Tensor) -> Tensor:
        """Find each embedding's nearest class.

        Args:
            embeddings: Floats of shape `[B, embedding_size]`. They need not be normalised.

        Returns:
            The classes, of shape `[B]`. The lower class wins a tie, and a non-finite embedding gets −1.
        """
        return self.top_k(embeddings)[1][:, 0]

    def _check(self, embeddings: Tensor) -> None:
        described = describe(checks.array(XP, "embeddings", embeddings))
        checks.dtype("embeddings", described)
        checks.shape("embeddings", described, "B", self.embedding_size)
        if embeddings.device != self.weight.device:
            raise ValueError(f"embeddings must be on weight's device, {self.weight.device}, got {embeddings.device}")

    def _logits(self, embeddings: Tensor, weight: Tensor, scale: float | Tensor) -> Tensor:
        real = torch.float64 if torch.float64 in (embeddings.dtype, weight.dtype) else torch.float32
        # Cosines rounded to 16 bits tie far too often to rank many classes.
        with torch.autocast(embeddings.device.type, enabled=False):
            units, centres = [normalised(Traced(differentiated=True), x.to(real))[0] for x in (embeddings, weight)]
            cosines = units @ centres.T
        sizes = weight.shape[0] // self.sub_centers, self.sub_centers  # ONNX cannot infer a size in an empty batch
        return (cosines if self.sub_centers == 1 else cosines.unflatten(1, sizes).max(2).values) * scale

    def _checked_options(self, embeddings: Tensor, return_stats: bool) -> loss_spec.Options:
        form = [getattr(self, name, default) for name, default in _FORM.items()]
        return loss_options(*form, autocast_type(embeddings), return_stats)

    def _rule(self, inter_margin: float | Tensor, curriculum: float | Tensor | None) -> whole.Rule:
        # Never the buffer itself, which the next call, or DDP, may overwrite before backward.
        curriculum = self.t.clone() if self.curricular else curriculum
        return whole.rule(self.inter_top_k, inter_margin, self.inter_filter, curriculum)

    def _loss(self, embeddings: Tensor, labels: Tensor, margins: tuple[Any, Any], return_stats: bool) -> Any:
        """`margins` are those of the angle and of the cosine."""
        values = [*margins, *[self._value(name, embeddings) for name in VALUES[2:]]]
        run = untraced(self._run) if self._runs_eagerly() else self._run
        loss, *stats = run(embeddings, labels, values, return_stats)
        return (loss, whole.Stats(*stats)) if stats else loss

    def _runs_eagerly(self) -> bool:
        """torch.compile takes no sparse gradient."""
        return self._is_sparse()

    def _is_sparse(self) -> bool:
        return self.sparse_grad and self.training and self.sample_rate < 1

    def _run(self, embeddings: Tensor, labels: Tensor, values: list[Any], return_stats: bool) -> list[Tensor]:
        """`_step`, among this head's peers."""
        peers, options = (
            Alone(getattr(embeddings, "device_mesh", None)),
            self._checked_options(embeddings, return_stats),
        )
        names, inputs = ("embeddings", "weight", "labels", *VALUES), (embeddings, self.weight, labels, *values)
        if not torch.compiler.is_compiling():  # some loaders write straight into a module's table of parameters
            mark_as_centres(inputs[1])
        return list(_dtensor.locally(lambda *plain: self._step(peers, options, *plain), names, inputs))

    def _step(
        self,
        peers: Alone | Ranks,
        options: loss_spec.Options,
        embeddings: Tensor,
        weight: Tensor,
        labels: Tensor,
        *values: Any,
    ) -> list[Tensor]:
        """Check, gather the rows, sample the classes, update `t`, then score and combine."""
        inputs = loss_spec.inputs(XP, embeddings, weight, labels, margin_spec.Values(*values[:3]))
        rule = self._rule(*values[3:])
        inputs, options = peers.gathered(inputs, options)
        inputs, sample = self._sampled(peers, inputs)
        if rule.name == "curriculum" and self.curricular and self.training:
            cosines, bounds = peers.label_cosines(inputs, self.sub_centers)
            labels = margin_spec.signed_labels(XP, inputs.labels, self.num_classes)
            inputs, rule = (
                inputs._replace(bounds=bounds),
                rule._replace(value=advance(self.t, self._calls, cosines, labels)),
            )
        return peers.loss(inputs, options, rule, self.reduction, sample)

    def _sampled(self, peers: Alone | Ranks, inputs: loss_spec.Inputs) -> tuple[loss_spec.Inputs, Sample]:
        """The inputs over this step's classes."""
        if self.sample_rate == 1 or not self.training:
            return inputs, Sample(None, self.num_classes)
        labels, counts = peers.before_sampling(inputs, self.sub_centers)
        sizes = [sample_size(count, self.sample_rate, labels.shape[0]) for count in counts]
        if self.sparse_grad and (not self.weight.is_leaf or _dtensor.is_dtensor(self.weight)):
            raise TypeError("weight must be a plain parameter for sparse_grad=True, got a DTensor or a computed one")
        if self.sparse_grad and not sizes[peers.index]:  # an empty shard's gradient must be sparse too
            return inputs._replace(weight=sparse_rows(inputs.weight, labels[:0].long())), Sample(None, sum(sizes))
        if not self.sparse_grad and sizes[peers.index] == counts[peers.index]:
            return inputs, Sample(None, sum(sizes))
        weight, labels, chosen = sampled(
            inputs.weight, labels, sizes[peers.index], self.sub_centers, peers.mesh, self.sparse_grad
        )
        return inputs._replace(weight=weight, labels=labels), Sample(chosen, sum(sizes))
