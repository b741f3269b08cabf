"""Checking what `gpuconform.operator` was told. Importing this needs no torch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from gpuconform.operators.declared.operands import Axis, Declared, Operand
from gpuconform.operators.subjects import NAME

MAX_AXES = 12


class Signature:
    """A formula with its operands, its parameters and its axes. `arguments` holds the order in which it takes them."""

    def __init__(self, function: Callable[..., Any], declarations: Mapping[str, Any]) -> None:
        self.function, self.name = function, getattr(function, "__name__", "formula").strip("<>_")
        self.operands: dict[str, Declared] = {}
        self.parameters: dict[str, tuple[Any, ...]] = {}
        self.dtype_arguments: list[str] = []
        self.arguments = [name for name, value in declarations.items() if not isinstance(value, Axis)]
        try:
            self._declare(declarations)
        except ValueError as error:
            raise ValueError(f"operator {self.name}: {error}") from None

    def _declare(self, declarations: Mapping[str, Any]) -> None:
        for name in self.arguments:
            if isinstance(value := declarations[name], str | Declared):
                self.operands[name] = Operand(value) if isinstance(value, str) else value
            elif isinstance(value, list | tuple | range) and value:
                self.parameters[name] = tuple(tuple(one) if isinstance(one, list) else one for one in value)
            elif repr(value) == "<class 'torch.dtype'>":
                self.dtype_arguments.append(name)
            else:
                raise ValueError(
                    f"{name}={value!r} must be a string of axes, a list of a parameter's values, or an Operand"
                )
        sizes = [size for operand in self.operands.values() for size in operand.named_sizes]
        named = dict.fromkeys(name for size in sizes for name in size.names)
        self.axes = {name: Axis() for name in named if name not in self.parameters}
        for name, value in declarations.items():
            if isinstance(value, Axis):
                if name not in self.axes:
                    raise ValueError(f"{name} is declared as an Axis, but no operand has that axis")
                del self.axes[name]
                self.axes[name] = value
        for term in (term for size in sizes for term in (*size.factors, size.divisor)):
            name, _, attribute = term.partition(".")
            values = self.parameters.get(name, [None] if attribute else [])
            lengths = [getattr(value, attribute, None) for value in values] if attribute else values
            if not all(isinstance(length, int) and length > 0 for length in lengths):
                raise ValueError(
                    f"{term} is part of a size, so it must be a parameter with positive integers as values"
                )
        for name, one in self.operands.items():
            read = inspect.signature(one.unused).parameters if isinstance(one, Operand) and one.unused else ()
            if unknown := set(read) - self.operands.keys():
                raise ValueError(f"unused= of {name} reads {min(unknown)}, which is no operand")
        if divisors := [size.text for size in sizes if size.divisor in self.axes]:
            raise ValueError(f"{divisors[0]}: a divisor must be a number or a parameter; name the two factors instead")
        if not 0 < len(self.axes) <= MAX_AXES or not NAME.fullmatch(self.name):
            raise ValueError(
                f"it needs an operand, 1 to {MAX_AXES} named axes, and a name of up to 64 ASCII characters"
            )
        try:
            hash(tuple(self.parameters.values()))
            inspect.signature(self.function).bind(*self.arguments)
        except TypeError as error:
            raise ValueError(f"the formula cannot be called with {', '.join(self.arguments)}: {error}") from None
