"""A primitive as the dispatcher sees it: one flat list of arguments, with a list of tensors as one of them."""

import typing
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from tricaffe.ops.primitive import AnyOptions, Extent, Primitive

_TYPES = {
    bool: "bool",
    int: "int",
    Extent: "SymInt",
    float: "float",
    str: "str",
    tuple[bool, ...]: "bool[]",
    tuple[int, ...]: "SymInt[]",
    tuple[float, ...]: "float[]",
}


def _option_types(options: type) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, kind in typing.get_type_hints(options, include_extras=True).items():
        kind = str if typing.get_origin(kind) is typing.Literal else kind
        found |= {name: _TYPES[kind]} if kind in _TYPES else _option_types(kind)
    return found


def _picker(places: Sequence[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    first = min(places, default=0)
    return itemgetter(*places) if len(places) > 1 else itemgetter(slice(first, first + len(places)))


class Schema:
    """The inputs come first, then the options, and last whatever was `added` to either after the op's release.

    A backward op's last option is the forward op's options, spread out.
    """

    def __init__(self, primitive: Primitive) -> None:
        self.primitive = primitive
        self._tensors, self._listed = len(primitive.inputs), primitive.inputs[-1].endswith("[]")
        self._several = primitive.several_outputs
        self._nested: Any = typing.get_type_hints(primitive.options).get("forward")
        written = {name: f"(a{number}!)" for number, name in enumerate(primitive.mutates)}
        tensors = {
            bare: f"Tensor{written.get(bare, '')}{name[len(bare) :]}"
            for name in primitive.inputs
            for bare in [name.rstrip("?[]")]
        }
        self._types, self._added = tensors | _option_types(primitive.options), dict(primitive.added)
        self._names = [*(name for name in self._types if name not in self._added), *self._added]
        # From the primitive's order to the schema's, and back.
        self._sources = [list(self._types).index(name) for name in self._names]
        places = [self._names.index(name) for name in self._types]
        self._inputs, self._options = _picker(places[: self._tensors]), _picker(places[self._tensors :])
        self._defaults = tuple([self._added.get(name) for name in self._names])
        self._lists = [i for i, kind in enumerate(list(self._types.values())[self._tensors :]) if kind.endswith("[]")]
        self._own = len(primitive.options._fields) - 1

    def __str__(self) -> str:
        arguments = [
            f"{self._types[name]} {name}" + (f"={self._added[name]!r}" if name in self._added else "")
            for name in self._names
        ]
        result = "Tensor[]" if self._several else "Tensor" if self.primitive.returns else "()"
        return f"{self.primitive.name}({', '.join(arguments)}) -> {result}"

    def inputs(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """From the arguments, or from anything that has an entry for each. The dispatcher drops trailing defaults."""
        found = self._inputs(tuple(arguments) + self._defaults[len(arguments) :])
        return (*found[:-1], *(found[-1] or ())) if self._listed else found

    def options(self, arguments: Sequence[Any]) -> AnyOptions:
        values = [*self._options(tuple(arguments) + self._defaults[len(arguments) :])]
        for place in self._lists:
            values[place] = tuple(values[place])
        if self._nested:
            values[self._own :] = [self._nested._make(values[self._own :])]
        return self.primitive.options._make(values)

    def arguments(self, inputs: Sequence[Any], options: AnyOptions) -> list[Any]:
        if self._listed:
            inputs = (*inputs[: self._tensors - 1], list(inputs[self._tensors - 1 :]))
        flat = (*inputs, *options[:-1], *options[-1]) if self._nested else (*inputs, *options)
        return [flat[i] for i in self._sources]  # torch.compile traces this method, and no `itemgetter`

    def call(self, op: Any, inputs: Sequence[Any], options: AnyOptions) -> Sequence[Any]:
        return self.outputs(op(*self.arguments(inputs, options)))

    def result(self, outputs: Sequence[Any]) -> Any:
        return list(outputs) if self._several else outputs[0] if outputs else None

    def outputs(self, result: Any) -> Sequence[Any]:
        return result if self._several else () if result is None else (result,)
