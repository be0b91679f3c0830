"""A primitive as the dispatcher sees it: one flat list of arguments, with a list of tensors as one of them."""

import typing
from collections.abc import Sequence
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


def _option_arguments(options: type) -> list[str]:
    return [
        argument
        for name, kind in typing.get_type_hints(options, include_extras=True).items()
        for argument in ([f"{_TYPES[kind]} {name}"] if kind in _TYPES else _option_arguments(kind))
    ]


class Schema:
    """The inputs come first, then the options. A backward op's last option is the forward op's options, spread out."""

    def __init__(self, primitive: Primitive) -> None:
        self.primitive = primitive
        self._tensors = len(primitive.inputs)
        self._listed = primitive.inputs[-1].endswith("[]")
        self._several = primitive.several_outputs
        self._nested = typing.get_type_hints(primitive.options).get("forward")

    def __str__(self) -> str:
        primitive = self.primitive
        tensors = [f"Tensor{name[len(bare) :]} {bare}" for name in primitive.inputs for bare in [name.rstrip("?[]")]]
        arguments = ", ".join(tensors + _option_arguments(primitive.options))
        return f"{primitive.name}({arguments}) -> Tensor{'[]' if self._several else ''}"

    def inputs(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """From the arguments, or from anything that has an entry for each."""
        *first, last = arguments[: self._tensors]
        return (*first, *last) if self._listed else (*first, last)

    def options(self, arguments: Sequence[Any]) -> AnyOptions:
        values = [tuple(value) if type(value) is list else value for value in arguments[self._tensors :]]
        if self._nested:
            own = len(self.primitive.options._fields) - 1
            values[own:] = [self._nested(*values[own:])]
        return self.primitive.options(*values)

    def arguments(self, inputs: Sequence[Any], options: AnyOptions) -> tuple[Any, ...]:
        if self._listed:
            inputs = (*inputs[: self._tensors - 1], list(inputs[self._tensors - 1 :]))
        return (*inputs, *options[:-1], *options[-1]) if self._nested else (*inputs, *options)

    def result(self, outputs: Sequence[Any]) -> Any:
        return list(outputs) if self._several else outputs[0]

    def outputs(self, result: Any) -> Sequence[Any]:
        return result if self._several else (result,)
