"""Recording the steps of a formula, and of its backward pass, while it runs in the dtypes that it declares."""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from gpuconform.device.dispatch import DispatchMode
from gpuconform.numerics.formula import steps
from gpuconform.numerics.formula.pointwise import ACCURACY
from gpuconform.numerics.formula.products import product_shape
from gpuconform.numerics.formula.program import FormulaError, Kind, Program, Slot, Step, leaves, replaced

aten = torch.ops.aten

ESCAPES = ("numpy", "__array__", "__dlpack__", "data_ptr", "tolist")

Formula = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]
"""Maps named operands to named outputs."""


def trace(
    formula: Formula,
    operands: Mapping[str, Tensor],
    upstream: Mapping[str, Tensor] | None = None,
    differentiated: Collection[str] = (),
) -> Program:
    """Run a formula on copies of its operands, and return its steps.

    `upstream` holds the gradients of some outputs. The program's outputs then include that of each `differentiated`
    operand, under the operand's name with a "d" in front.
    """
    tracer = _Tracer(next(iter(operands.values())).device)
    with torch.inference_mode(False), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
        copies = {name: tracer.operand(tensor) for name, tensor in operands.items()}
        incoming = {name: tracer.operand(tensor) for name, tensor in (upstream or {}).items()}
        variables = {f"d{name}": copies[name].requires_grad_() for name in differentiated}
        with tracer:
            with _EscapeGuard(tracer):
                outputs = dict(formula(copies))
            tracer.program.outputs = {name: tracer.slot(tensor) for name, tensor in outputs.items()}
            tracer.program.forward = list(outputs)
            tracer.program.differentiable = [
                name for name, y in outputs.items() if y.requires_grad and y.element_size() > 1
            ]
            if incoming:
                # At a maximum or a bound that two values share, either may get the gradient.
                tracer.program.has_ties |= any(step.name in steps.SELECTIONS for step in tracer.program.steps)
                gradients = torch.autograd.grad(
                    [outputs[name] for name in incoming],
                    list(variables.values()),
                    list(incoming.values()),
                    materialize_grads=True,
                )
                tracer.program.outputs |= dict(zip(variables, map(tracer.slot, gradients), strict=True))
    return tracer.program


class _Tracer(DispatchMode):
    """Knows each tensor by its address and layout, so it keeps them all alive."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.program, self._device = Program(), device
        self._slots: dict[tuple[Any, ...], tuple[Slot, Tensor]] = {}
        self._count = 0
        self._outer: list[str] = []
        self._coarse: torch.dtype | None = None

    def operand(self, tensor: Tensor) -> Tensor:
        copy = tensor.detach().to(self._device, copy=True, memory_format=torch.contiguous_format)
        self.program.operands[self._bind(copy)] = tensor.detach()
        return copy

    def slot(self, tensor: Tensor) -> Slot:
        """A tensor that was not seen before is a constant of the formula."""
        if known := self._slots.get(_identity(tensor)):
            return known[0]
        with self.suspended():
            self.program.constants[slot := self._bind(tensor)] = tensor.detach().clone()
        return slot

    def is_inexact(self, tensor: Tensor) -> bool:
        return self.slot(tensor).base in self.program.inexact

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, before = op.overloadpacket.__name__, self._coarse
        if name in steps.ROUND_INSIDE and isinstance(args[0], Tensor) and args[0].dtype in steps.HALF_DTYPES:
            self._coarse = args[0].dtype
        try:
            return self._traced(op, name, args, dict(kwargs or {}))
        finally:
            self._coarse = before

    def _traced(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise FormulaError(f"the formula is not deterministic: {self._described(op)} draws random numbers")
        if name in ("detach", "detach_", "lift_fresh"):
            return op(*args, **kwargs)
        if "device" in kwargs:
            kwargs["device"] = self._device
        args = replaced(tuple(args), Tensor, lambda tensor: tensor.to(self._device))
        if rewrite := _rewrite_of(op):
            with self:
                if (result := rewrite(*args, **kwargs)) is not NotImplemented:
                    return result
        if name in ("_to_copy", "copy_"):
            return self._cast(op, args, kwargs)
        if (result := self._primitive(op, name, args, kwargs)) is not NotImplemented:
            return result
        if op in decomposition_table and op.name() not in self._outer:
            self._outer.append(op.name())
            try:
                with self:
                    result = decomposition_table[op](*args, **kwargs)
            finally:
                self._outer.pop()
        if result is NotImplemented:
            raise FormulaError(f"there is no error rule for {self._described(op)}; write it with simpler operators")
        return result

    def _primitive(self, op: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Record a step that has a rule, or return NotImplemented."""
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        floating = any(tensor.is_floating_point() for tensor in tensors)
        if op.namespace != "aten" or (op is aten.view.dtype and (floating or args[1].is_floating_point)):
            return NotImplemented
        if name in ("_local_scalar_dense", "equal", "nonzero", "masked_select") or (
            name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1])
        ):
            self.program.read_values = True
            deciding = tensors[name in ("index", "masked_select") :]
            if any(map(self.is_inexact, deciding)):
                raise FormulaError(f"{self._described(op)} lets a rounded value decide a shape or a Python number")
        if name in steps.PRODUCTS and floating and not args[0].numel() * args[1].numel():
            return self._record(op, Kind.EXACT, args, kwargs, op(*args, **kwargs)) if "mm" in name else NotImplemented
        if name in steps.PRODUCTS and floating:
            # The values are never read, and a product in 16 bits is slow on a CPU.
            blank = args[0].new_zeros(product_shape(name, args))
            result = blank if name != "convolution_backward" else tuple(blank if w else None for w in args[-1])
            return self._record(op, Kind.PRODUCT, args, kwargs, result)
        known = name in steps.EXACT or name in ACCURACY or name in steps.SUMS or op.is_view or name == "_unsafe_view"
        made = name in steps.FILLS or name in steps.BLANKS or name in steps.UNINITIALIZED
        extreme = name == "scatter_reduce" and args[4] in ("amax", "amin")
        if floating and not (known or made or extreme):
            return NotImplemented
        result = op(*args, **kwargs)
        first = next(iter(leaves(result)))
        if not isinstance(first, Tensor):
            self.program.read_values = True
            return result
        if first.is_complex() or (first.is_floating_point() and not (known or made or extreme)):
            return NotImplemented
        if made:
            return self._made(op, name, args, kwargs, result)
        if name in steps.SCATTERED_SUMS and name != "index_put" and not tensors[-1].numel():
            return self._record(aten.clone.default, Kind.EXACT, args[:1], {}, result)
        accumulates = name not in steps.MOVES or (name.endswith("index_put") and args[3:] == (True,))
        self.program.read_values |= torch.Tag.dynamic_output_shape in op.tags and name != "index"
        if not accumulates:
            _require_one_writer(op, name, args, kwargs)
        kind = Kind.POINTWISE if name in ACCURACY else Kind.SUM if name in steps.SUMS and accumulates else Kind.EXACT
        return self._record(op, kind if first.is_floating_point() else Kind.EXACT, args, kwargs, result)

    def _made(self, op: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor) -> Tensor:
        """Record a tensor that is made from Python numbers as a constant, rounded to its dtype if need be."""
        if name in steps.UNINITIALIZED:
            result.fill_(math.nan if result.is_floating_point() else 0)
        if op is aten.fill.Tensor:
            with self:
                return torch.zeros_like(args[0]).copy_(args[1])
        if name in steps.FILLS and result.is_floating_point():
            wide = op(args[0].double(), args[1]) if name == "fill" else op(*args, **kwargs | {"dtype": torch.float64})
            if not torch.equal(wide, result.double()):
                return self._record(aten.clone.default, Kind.ROUND, (wide,), {}, result)  # type: ignore[no-any-return]
        self.slot(result)
        return result

    def _cast(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        source = args[op is aten.copy_.default]
        if op is aten.copy_.default:
            with self:
                source = source.to(args[0].dtype)
            self.program.mutated.add(self.slot(args[0]).base)
            return self._record(op, Kind.EXACT, (args[0], source), {}, op(args[0], source))
        result = op(source, **kwargs)
        if result.is_complex():
            raise FormulaError("there is no error rule for complex numbers; write the formula with real ones")
        if not result.is_floating_point():
            self.program.has_jumps |= source.is_floating_point() and self.is_inexact(source)
            return self._record(op, Kind.EXACT, args, {"dtype": result.dtype}, result)
        exact = steps.holds_exactly(result.dtype, source.dtype)
        if not exact and not self.is_inexact(source):
            self.program.cast_values = True
            exact = torch.equal(result.double(), source.double())
        kind = Kind.EXACT if exact else Kind.QUANTIZE if result.element_size() == 1 else Kind.ROUND
        return self._record(aten.clone.default, kind, args, {}, result)

    def _record(self, op: Any, kind: Kind, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        program, name = self.program, op.overloadpacket.__name__
        args, kwargs = replaced((args, kwargs), Tensor, self.slot)
        inputs = tuple(leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Slot))
        inexact = any(slot.base in program.inexact for slot in inputs)
        program.has_jumps |= inexact and (name in steps.JUMPS or kind is Kind.QUANTIZE or name in ("max", "min"))
        program.has_ties |= name in steps.UNORDERED_TIES and not kwargs.get("stable")
        tensors = list(leaves(result))
        # Arithmetic on 16-bit tensors is done in fp32 and then rounded. Only scattered sums round each addition.
        narrow = kind in (Kind.POINTWISE, Kind.SUM, Kind.PRODUCT) and next(_present(tensors)).element_size() < 4
        if narrow and name not in steps.SCATTERED_SUMS:
            (tensor,) = _present(tensors)
            wide = self._new_slot(tensor, dtype=torch.float32)
            program.inexact.add(wide.base)
            results = tuple(None if one is None else wide for one in tensors)
            program.steps.append(Step(op, name, kind, args, kwargs, inputs, results, self._coarse))
            op, name, kind, args, kwargs, inputs = aten.clone.default, "clone", Kind.ROUND, (wide,), {}, (wide,)
            tensors = [tensor]
        aliases = op.is_view or name in ("_unsafe_view", "copy_")
        floats = {slot.source_dtype for slot in inputs if slot.dtype.is_floating_point}
        source = floats.pop() if kind is Kind.EXACT and len(floats) == 1 else None
        results = tuple(
            None if t is None else self._bind(t, inputs[0].base if aliases else None, source) for t in tensors
        )
        program.steps.append(step := Step(op, name, kind, args, kwargs, inputs, results, self._coarse))
        if inexact or step.rounds:
            program.inexact.update(slot.base for slot in results if slot)
        return result

    def _bind(self, tensor: Tensor, base: int | None = None, source: torch.dtype | None = None) -> Slot:
        self._slots[_identity(tensor)] = (slot := self._new_slot(tensor, base, source=source)), tensor.detach()
        return slot

    def _new_slot(
        self, like: Tensor, base: int | None = None, dtype: torch.dtype | None = None, source: torch.dtype | None = None
    ) -> Slot:
        self._count += 1
        dtype = dtype or like.dtype
        return Slot(self._count, base or self._count, dtype, source or dtype, like.shape, like.stride())

    def _described(self, op: Any) -> str:
        return op.name() + (f", which is part of {self._outer[0]}," if self._outer else "")  # type: ignore[no-any-return]


class _EscapeGuard(TorchFunctionMode):
    """Refuses to let values leave torch, where their steps could not be followed."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ESCAPES and (args[0].is_floating_point() or self._tracer.is_inexact(args[0])):
            raise FormulaError(f"there is no error rule for values that leave torch through Tensor.{name}")
        self._tracer.program.read_values |= name in ESCAPES
        return func(*args, **(kwargs or {}))


@functools.cache
def _rewrite_of(op: Any) -> Callable[..., Any] | None:
    """Return a function that does the operator's work with simpler ones, if it is never recorded as it is."""
    name = op.overloadpacket.__name__
    if op.namespace == "prims":
        return op.impl_aten  # type: ignore[no-any-return]
    if op._can_decompose():
        return op.decompose  # type: ignore[no-any-return]
    if op._schema.is_mutable and name != "copy_" and op.namespace == "aten":
        return functools.partial(_in_place, op)
    return steps.REWRITES.get(name) if op.namespace == "aten" else None


def _in_place(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Compute out of place and then copy, so that `copy_` is the only step that writes."""
    name = op.overloadpacket.__name__
    if name == "_native_batch_norm_legit" and not args[5]:
        return NotImplemented
    if "out" in kwargs:
        return kwargs.pop("out").copy_(op.overloadpacket(*args, **kwargs))
    if not name.endswith("_") or name in ("resize_", "set_"):
        raise FormulaError(f"there is no error rule for {op.name()}, which changes its arguments")
    result = aten.index_put(*args[:4]) if "index_put" in name else getattr(aten, name[:-1])(*args, **kwargs)
    if torch.Tag.inplace_view not in op.tags:
        return args[0].copy_(result)
    # The tensor takes the layout of the view that was just recorded, and is known by that from now on.
    with DispatchMode.suspended():
        return op(*args, **kwargs)


def _require_one_writer(op: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Where two values go to one place, torch does not say which of them stays."""
    if name == "scatter" and "reduce" in kwargs:
        raise FormulaError("there is no error rule for scatter with reduce=; use scatter_reduce")
    position = {"scatter": 3, "index_copy": 3, "index_put": 2, "_unsafe_index_put": 2}.get(name)
    if (
        position is None
        or not isinstance(source := args[position], Tensor)
        or source.numel() <= 1
        or not args[0].numel()
    ):
        return
    start, ones = (torch.full(t.shape, v, device=t.device) for t, v in ((args[0], 0), (source, 1)))
    add = {"scatter": aten.scatter_add, "index_copy": aten.index_add}.get(name)
    writers = add(start, *args[1:3], ones) if add else aten.index_put(start, args[1], ones, True)
    if (writers > 1).any():
        advice = "accumulate them, or declare the index as gpuconform.Index(..., unique=True)"
        raise FormulaError(
            f"the formula is not deterministic: {op.name()} writes several values to one place; {advice}"
        )


def _present(tensors: list[Tensor | None]) -> Any:
    return (tensor for tensor in tensors if tensor is not None)


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
