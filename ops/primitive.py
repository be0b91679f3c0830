"""How an op describes itself to the front ends."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Annotated, Any, Generic, NamedTuple, Protocol, TypeVar

Tensor = Any
"""An array of whichever framework is calling."""
AnyOptions = Any
"""An instance of a primitive's own NamedTuple of options."""
Extent = Annotated[int, "symbolic"]
"""An option that is a size, which may be symbolic in a trace."""
Holds = Callable[[Any], bool]
"""Decides a comparison of sizes. If they depend on data it says False, and the op checks again when it runs."""
OwnOptions = TypeVar("OwnOptions")
FLOAT32_MAX = (2 - 2.0**-23) * 2.0**127

ITEM_SIZE = {
    **dict.fromkeys(("bool", "int8", "uint8"), 1),
    **dict.fromkeys(("float16", "bfloat16", "int16", "uint16"), 2),
    **dict.fromkeys(("float32", "int32", "uint32"), 4),
    **dict.fromkeys(("float64", "int64", "uint64"), 8),
}


class Array(NamedTuple):
    """An array without its data. Sizes may be symbolic everywhere but in a launch plan."""

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] = ()
    slot: int = -1  # place among a call's buffers: inputs, then outputs, then scratch
    on_host: bool = False  # a 0-d CPU array: it reaches the kernel as its float64 `float_parts`
    holds: Holds = bool  # for its sizes


class Output(NamedTuple):
    """An array to allocate: contiguous unless one of the last two fields says otherwise."""

    shape: tuple[int, ...]
    dtype: str
    channels_last: bool = False
    like: int | None = None  # the input whose memory order it keeps


class Framework(Protocol):
    """What checks and derivatives need of PyTorch or JAX."""

    np: Any  # `torch` or `jax.numpy`; derivatives use only what the two share
    array_types: tuple[type, ...]
    array_name: str
    holds: Holds

    def call(self, name: str, inputs: Sequence[Tensor], options: AnyOptions) -> Sequence[Tensor]:
        """Run a primitive, visibly to every transform."""

    def accept(self, name: str, x: Tensor) -> Tensor:
        """A user's array, as the framework computes on it."""

    def dtype(self, x: Tensor) -> str: ...

    def cast(self, x: Tensor, dtype: str) -> Tensor: ...

    def stopped(self, x: Tensor) -> Tensor:
        """`x`, as a constant for the gradient."""

    def arange(self, n: int, beside: Tensor) -> Tensor: ...

    def zeros(self, shape: tuple[int, ...], dtype: str, beside: Tensor) -> Tensor: ...

    def with_image_numbers(self, parts: Sequence[Tensor]) -> Tensor:
        """Join matrices of one type by rows, after a first column that holds each one's place in `parts`."""

    def with_image_column(self, batch: Tensor) -> Tensor:
        """Put a first column before each matrix of a batch, which holds its place there."""

    def loop(self, function: Callable[[Sequence[Tensor]], Sequence[Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
        """Map `function` over the inputs' first axis, and stack each of its outputs."""

    def parameter(self, value: float | Tensor, beside: Tensor) -> Tensor:
        """A margin or scale as an array, whose value can change between calls without a recompile."""


class Call(NamedTuple, Generic[OwnOptions]):
    """What a derivative knows of a call. Inputs that the primitive did not ask to keep are None."""

    arrays: Sequence[Any]  # an Array for each input that was given
    inputs: Sequence[Tensor]
    outputs: dict[str, Tensor]  # the kept ones
    options: OwnOptions


@dataclass(frozen=True, eq=False)
class Primitive:
    """One custom op. Its launch plan is the function of its name in its family's `plan`.

    Derivatives use None for a zero tangent or gradient, and need not cast their results.
    """

    name: str
    family: str
    inputs: tuple[str, ...]  # "name?" may be None; a last "name[]" takes all remaining inputs
    options: Any  # a NamedTuple class
    outputs: Callable[..., Sequence[Output]]  # (options, *arrays): checks the call and gives the shapes
    formula: Callable[..., Sequence[Tensor]]  # (an `arrays.Arrays`, options, *inputs) -> outputs
    # (xp, call, *tangents) -> a tangent per output. None: reverse mode only.
    jvp: Callable[..., Sequence[Tensor]] | None
    # (xp, call, needs, *grads) -> a gradient per input. It may not read an input that the primitive is linear in.
    vjp: Callable[..., Sequence[Tensor]]
    # (xp, size, options, batched, *inputs) -> outputs, batch axis first; or None to ask for a loop.
    batch: Callable[..., Sequence[Tensor] | None] | None = None
    # The reverse, which lets XLA see that parts of a formula's work are independent: (xp, options, *inputs) -> one
    # part's options, and the inputs with a leading axis of parts or None. The outputs are the parts', end to end.
    apart: Callable[..., tuple[AnyOptions, Sequence[Tensor] | None]] = lambda xp, options, *inputs: (options, None)
    returns: tuple[str, ...] = ("out",)  # the outputs' names; a call may lack the last ones; "name[]" is a list
    kept_outputs: tuple[str, ...] = ()  # those that the derivatives read
    drops_last: Callable[[AnyOptions], bool] | None = None  # whether derivatives skip the last input, or list
    # The inputs and options that came after the op's release, with their defaults. They go last in its schema.
    added: tuple[tuple[str, object], ...] = ()
    mutates: tuple[str, ...] = ()  # the inputs that it writes to. Such an op returns nothing, and JAX lacks it
    has_kernels: Callable[[AnyOptions], bool] = lambda options: True  # else a GPU runs the formula too
    scalars: tuple[str, ...] = ()  # inputs that may be `on_host`
    verify: Callable[..., None] | None = None  # (options, arrays, *values): raises on a bad value
    verified: tuple[str, ...] = ()  # the inputs whose values `verify` gets
    shown: tuple[tuple[str, str], ...] = ()  # the user's names for inputs, where the schema has others

    def input_name(self, index: int) -> str:
        return self.inputs[min(index, len(self.inputs) - 1)].rstrip("?[]")

    @property
    def several_outputs(self) -> bool:
        return len(self.returns) > 1 or any(name.endswith("[]") for name in self.returns)

    def to_verify(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [inputs[place] for place in self._verified_places]

    @functools.cached_property
    def _verified_places(self) -> list[int]:
        return [place for place in range(len(self.inputs)) if self.input_name(place) in self.verified]

    def kept(
        self, options: AnyOptions, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], dict[str, Tensor]]:
        """The inputs that the derivatives may read, with None for the others, and the outputs that they may."""
        if self.drops_last and self.drops_last(options):
            count = len(self.inputs) - 1
            inputs = (*inputs[:count], *(None,) * (len(inputs) - count))
        if not self.kept_outputs:
            return inputs, {}
        return inputs, {name: x for name, x in zip(self.returns, outputs, strict=False) if name in self.kept_outputs}

    def batched(
        self, xp: Framework, size: int, options: AnyOptions, batched: Sequence[bool], inputs: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """The outputs under `vmap`, batch axis first. Errors speak of the shapes that the mapped function sees."""
        pairs = list(zip(inputs, batched, strict=True))
        each = self.outputs(options, *[None if x is None else outline(xp, x, b) for x, b in pairs])
        outputs = self.batch(xp, size, options, batched, *inputs) if self.batch else None
        if outputs is not None:
            return outputs
        if size == 0:
            return [xp.zeros((0, *x.shape), x.dtype, inputs[0]) for x in each]

        def one(mapped: Sequence[Tensor]) -> Sequence[Tensor]:
            items = iter(mapped)
            return xp.call(self.name, [next(items) if b else x for x, b in pairs], options)

        return xp.loop(one, [x for x, b in pairs if b])

    def plan(self, machine: Hashable, *args: Hashable) -> Any:
        """(machine, options, outputs, *inputs) -> Plan. Triton is first imported here."""
        try:
            plans = import_module(f"{self.family}.plan")
        except ModuleNotFoundError as error:
            raise RuntimeError(
                f"tricaffe needs Triton to run its kernels ({error}); `with tricaffe.portable():` runs without it"
            ) from error
        return getattr(plans, self.name)(machine, *args).split(machine)


def outline(xp: Framework, x: Tensor, skipped: int = 0) -> Array:
    """All that a check needs of `x`, without its first `skipped` axes."""
    return Array(tuple(x.shape[skipped:]), xp.dtype(x), holds=xp.holds)


def no_tangents(xp: Framework, call: Call[object], *tangents: Tensor) -> list[Tensor]:
    return []


def no_gradients(xp: Framework, call: Call[object], needs: Sequence[bool], *grads: Tensor) -> list[Tensor]:
    return [None] * len(needs)


def stacked(xp: Framework, size: int, batched: Sequence[bool], *inputs: Tensor) -> list[Tensor]:
    """Give every input a leading batch axis."""
    return [
        x if x is None or has_axis else xp.np.broadcast_to(x, (size, *x.shape))
        for x, has_axis in zip(inputs, batched, strict=True)
    ]


def folded(x: Tensor) -> Tensor:
    """Merge the first two axes."""
    return None if x is None else x.reshape((x.shape[0] * x.shape[1], *x.shape[2:]))


def without_trailing_ones(x: Tensor, rank: int) -> Tensor:
    return x.reshape(x.shape[:rank]) if x.ndim > rank and all(n == 1 for n in x.shape[rank:]) else x


def total(*terms: Tensor) -> Tensor:
    """The sum of tangents, any of which may be None."""
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


def accumulator(*dtypes: str) -> str:
    return "float64" if "float64" in dtypes else "float32"


def to_float32(value: float, rounding: Callable[[float], int] = round) -> float:
    """In plain Python, which torch.compile can trace. `rounding` may be `math.ceil`."""
    if abs(value) > FLOAT32_MAX:
        return -FLOAT32_MAX if rounding is math.ceil and -math.inf < value < 0 else math.copysign(math.inf, value)
    step = 2.0 ** max(math.frexp(value)[1] - 24, -149)
    return rounding(value / step) * step
