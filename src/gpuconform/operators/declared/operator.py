"""An operator that is defined by a formula, as the probes see it."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from gpuconform.numerics.arithmetic import Accumulator
from gpuconform.numerics.draws import HOST, RandomSource
from gpuconform.numerics.formula.evaluation import evaluate, unquantized
from gpuconform.numerics.formula.program import FormulaError, Program, Slot
from gpuconform.numerics.formula.ranges import is_exact, require_in_range
from gpuconform.numerics.formula.references import references_of
from gpuconform.numerics.formula.tracing import trace
from gpuconform.numerics.reference import Reference
from gpuconform.operators.declared import calling, drawing
from gpuconform.operators.declared.operands import Index, Lengths, Operand
from gpuconform.operators.declared.probe_cases import LARGE, MEDIUM, SMALL, WIDE, WIDEST, probe_cases, wide_case
from gpuconform.operators.declared.shapes import Fields, Shapes
from gpuconform.operators.declared.signature import Signature
from gpuconform.operators.definition import (
    UPSTREAM,
    LargeCase,
    Operands,
    Operator,
    Outputs,
    SampleAxis,
    Trial,
    ValuePattern,
    is_upstream,
    looser_precisions,
    with_arithmetic,
)
from gpuconform.operators.fitting import sizes_near
from gpuconform.operators.subjects import Subject, Variant

MANY_PERIODS = 2**28
"""A large case is repeated up to about this often."""


@functools.cache
def operator_for(variant: Variant, dtype: torch.dtype) -> "DeclaredOperator":
    """Subjects that declare the same share one of these, and so their references."""
    try:
        return DeclaredOperator(variant.operator, variant, dtype)
    except FormulaError as error:
        raise FormulaError(f"operator {variant.operator.name} in {dtype}: {error}") from error.__cause__


def looser_formulas(subject: Subject, dtypes: Iterable[torch.dtype] = ()) -> Iterator[tuple[str, Subject]]:
    """Yield the declarations that a failing subject may have left out, given the dtypes of its operands."""
    for terms in (128, None) if any(dtype.is_floating_point and dtype.itemsize == 1 for dtype in dtypes) else ():
        yield from with_arithmetic(subject, sums=Accumulator(14, terms))
    yield from looser_precisions(subject)
    if subject.dtype.itemsize == 2:
        yield from with_arithmetic(subject, intermediates="16-bit")
    for activations in ("int8", "fp8") if subject.dtype.itemsize == 2 else ():
        yield from with_arithmetic(subject, activations=activations)


class DeclaredOperator(Operator[Any]):
    """An operand's key is its name, unless that would be taken for an upstream gradient."""

    # What an infinity does depends on the order of the arithmetic.
    non_finite_values = (torch.nan,)

    def __init__(self, formula: Signature, variant: Variant, dtype: torch.dtype) -> None:
        self.name, self.formula, self.variant, self._dtype = formula.name, formula, variant, dtype
        self._keys = {name: f"operand {name}" if is_upstream(name) else name for name in formula.operands}
        self._declared = {self._keys[name]: declared for name, declared in formula.operands.items()}
        tensors = {key: one for key, one in self._declared.items() if isinstance(one, Operand)}
        self._floating = {key: one for key, one in tensors.items() if one.is_floating}
        self._writable = [key for key, one in tensors.items() if one.in_place]
        self.packed = tuple(self._keys[name] for name in variant.packs)
        self.nan_propagating = tuple(self._floating)
        self.shared_operands = tuple(self._declared)[1:]
        self.differentiated = tuple(
            key
            for key, one in self._floating.items()
            if one.differentiable and (one.dtype or dtype).itemsize > 1 and key not in self.packed
        )
        self._programs: dict[tuple[Any, ...], Program] = {}
        self._shapes = Shapes(formula, self._checked_trace)
        self.case_type = self._shapes.case_type
        self._signature = functools.lru_cache(maxsize=4096)(self._outputs_or_reason)
        self._require_sound_formula()
        self.cases = probe_cases(self._shapes, self._large_cases)

    def looser(self, subject: Subject) -> Iterator[tuple[str, Subject]]:
        return looser_formulas(subject, [one.dtype for one in self._floating.values() if one.dtype])

    def substitutes(self, case: Any) -> dict[str, list[Any]]:
        fields, shapes = self._shapes.fields(case), self._shapes
        lengths = {
            axis: [shapes.allowed(axis, size, fields) for size in sizes_near(fields[axis])]
            for axis in reversed(shapes.axes)
        }
        return {shapes.attribute(name): list(values) for name, values in (lengths | shapes.choices).items()}

    def is_valid(self, case: Any) -> bool:
        return self._shapes.is_valid(self._shapes.fields(case))

    def why_undefined(self, case: Any) -> str | None:
        return reason if isinstance(reason := self._signature(case), str) else None

    def elements(self, case: Any) -> int:
        return self._shapes.elements(self._shapes.fields(case))

    def draw_case(self, integer: Callable[[int, int], int]) -> Any:
        lengths = {axis: integer(1, 24) * (1, 8, 32)[integer(0, 2)] for axis in self._shapes.axes}
        setting = {name: values[integer(0, len(values) - 1)] for name, values in self._shapes.choices.items()}
        return self._shapes.sized(lengths | setting, SMALL)

    def fields_of(self, case: Any) -> dict[str, Any]:
        return {name: json.loads(json.dumps(value, default=repr)) for name, value in self._shapes.fields(case).items()}

    def cases_from(self, given: Mapping[str, Any]) -> list[Any]:
        """A parameter that is left out takes each of its values."""
        shapes = self._shapes
        if unknown := given.keys() - shapes.base.keys():
            raise ValueError(f"{min(unknown)!r} is none of {', '.join(shapes.base)}")
        if bad := [axis for axis in shapes.axes if not (isinstance(given.get(axis), int) and given[axis] > 0)]:
            raise ValueError(f"the axis {bad[0]} needs a positive integer for its length")
        chosen = {}
        for name in given.keys() & shapes.choices.keys():
            same = (one for one in shapes.choices[name] if json.loads(json.dumps(one, default=repr)) == given[name])
            chosen[name] = next(same, tuple(given[name]) if isinstance(given[name], list) else given[name])
        return list(dict.fromkeys(shapes.case(setting | dict(given) | chosen) for setting in shapes.settings()))

    def may_expand(self, operand: str) -> bool:
        declared = self._declared.get(operand, Operand(""))
        if isinstance(declared, Operand):
            return not (declared.in_place or declared.restrict)
        return isinstance(declared, Index) and not declared.unique

    def random(self, case: Any, subject: Subject, draws: RandomSource) -> Operands:
        operands = self._draw(self._shapes.fields(case), draws)
        if subject.differentiable:
            operands |= {key: draws.normal(like.shape, like.dtype) for key, like in self._upstream_like(case).items()}
        return operands

    def integer_inputs(
        self, case: Any, subject: Subject, draws: RandomSource, wide: str | None = None
    ) -> Operands | None:
        """Take the largest integers on which the formula's steps cannot round, if it has only such steps."""
        if not self._is_polynomial(subject.differentiable):
            return None
        operands = self.random(case, subject, draws)
        program, free = (
            self._trace(case, operands),
            [key for key in operands if key in self._floating or is_upstream(key)],
        )
        for bits in range(11 if subject.arithmetic.operands == "tf32" else 21, 0, -1):
            limits = {
                key: min(2**bits - 1, int(2 / torch.finfo(operands[key].dtype).eps)) if wide in (None, key) else 1
                for key in free
            }
            largest = (limits.get(key) or float(tensor.double().abs().max()) for key, tensor in operands.items())
            if is_exact(program, dict(zip(program.operands, largest, strict=True))):
                return operands | {
                    key: draws.integers(operands[key].shape, torch.float64, -top, top).to(operands[key].dtype)
                    for key, top in limits.items()
                }
        return None

    def patterns(self, subject: Subject) -> dict[str, ValuePattern]:
        return drawing.patterns(self._declared, self._dtype, self._is_polynomial(False), self._shapes.fields)

    def special_trials(self, subject: Subject, fit: Callable[[Any], Any], draws: RandomSource) -> Iterator[Trial[Any]]:
        for label, pattern in self.patterns(subject).items():
            for case in filter(None, map(fit, self._special_cases(label))):
                if trial := pattern(Trial(case, self.random(case, subject, draws))):
                    yield replace(trial, label=label)

    def _special_cases(self, label: str) -> Sequence[Any]:
        """Return the cases that a pattern needs, beside the small ones that every pattern meets."""
        first = next(iter(self._floating), "")
        if " masked " in label or label.startswith((f"{first} plus", f"{first} times 2^9")):
            case = wide_case(self._shapes, WIDEST if " masked " in label else WIDE)
            return [case] if self.elements(case) <= LARGE else []
        # A short accumulator for 8-bit floats loses most on long positive sums.
        if label == drawing.POSITIVE and any(one.dtype and one.dtype.itemsize == 1 for one in self._floating.values()):
            return self.cases.long_sums
        # Not every shape has unused places.
        return self.cases.typical if label == drawing.UNUSED else []

    def prepare(self, subject: Subject, case: Any, operands: Operands) -> Callable[[Any, Operands], Any]:
        function = subject.function(*map(operands.get, self.packed)) if self.packed else subject.function

        def call(case: Any, operands: Operands) -> Outputs:
            fields, writable = self._shapes.fields(case), [key for key in self._writable if key in operands]
            return calling.subject_outputs(
                lambda named: function(*self._arguments(fields, named, self.packed)), operands, writable
            )

        return call

    def timed_call(self, subject: Subject, case: Any, operands: Operands) -> Callable[[], object]:
        function = subject.function(*map(operands.get, self.packed)) if self.packed else subject.function
        return functools.partial(function, *self._arguments(self._shapes.fields(case), operands, self.packed))

    def outputs_of(self, result: Any) -> Outputs:
        return result  # type: ignore[no-any-return]

    def upstream_of(self, case: Any) -> dict[str, str]:
        names = self._differentiable_outputs(case)
        return {name: f"{UPSTREAM} {position}" if position else UPSTREAM for position, name in enumerate(names)}

    def references(self, case: Any, operands: Operands) -> dict[str, Reference]:
        poisoned = any(tensor.double().isnan().any() for tensor in operands.values())
        found = references_of(self._trace(case, operands), in_range=not poisoned)
        axes = self._shapes.output_axes | {
            f"d{key}": [size.text for size in one.sizes] for key, one in self._declared.items()
        }
        return {
            name: replace(
                one,
                axes=tuple(axes[name]) if len(axes.get(name, ())) == one.value.dim() > 0 else (),
                may_be_infinite=True,
            )
            for name, one in found.items()
        }

    def sample_axes(self, case: Any) -> Iterator[SampleAxis]:
        """Yield each axis along which changing every other slice of the operands leaves the slices between alone."""
        fields = self._shapes.fields(case)
        operands, others = (self._draw(fields, RandomSource(seed, "sample axes", HOST)) for seed in (0, 1))
        quiet = evaluate(self._trace(case, operands))
        for axis in self._shapes.axes:
            names = {key: [size.text for size in one.sizes] for key, one in self._floating.items() if key in operands}
            along = {key: texts.index(axis) for key, texts in names.items() if texts.count(axis) == 1}
            # What depends on a slice of an axis that is indexed changes with the indices.
            indexed = (size for one in self._declared.values() for size in one.named_sizes[len(one.sizes) :])
            if fields[axis] < 2 or not along or any(axis in size.names for size in indexed):
                continue
            loud = []
            for factor in (9, torch.nan):
                changed = {key: operands[key].clone() for key in along}
                for key, tensor in changed.items():
                    tensor.movedim(along[key], 0)[1::2] = (others[key].double() * factor).movedim(along[key], 0)[1::2]
                loud.append(evaluate(self._trace(case, operands | changed)))
            outputs = {
                name: dim
                for name, value in quiet.items()
                for dim in range(value.dim())
                if value.shape[dim] == fields[axis]
                if all(torch.equal(value.movedim(dim, 0)[::2], one[name].movedim(dim, 0)[::2]) for one in loud)
            }
            if outputs:
                yield SampleAxis(f"slice along {axis}", along, outputs)

    def other_batches(self, trial: Trial[Any]) -> Iterator[Trial[Any]]:
        fields = self._shapes.fields(trial.case)
        packed = {name for key in self.packed for size in self._declared[key].named_sizes for name in size.names}
        for axis in [axis for axis in self._shapes.axes if axis not in packed][:1]:
            for length in (1, 3 * fields[axis]):
                if (
                    self.why_undefined(case := self._shapes.sized(fields | {axis: length}, MEDIUM, list(fields)))
                    is None
                ):
                    fresh = self._draw(self._shapes.fields(case), RandomSource(0, case, HOST))
                    kept = {key: tensor for key, tensor in trial.operands.items() if key in self.packed}
                    if all(fresh[key].shape == tensor.shape for key, tensor in kept.items()):
                        yield Trial(case, fresh | kept)

    def _large_cases(self) -> Iterator[LargeCase[Any]]:
        """Yield a case for each axis along which repeating the operands repeats every output."""
        shapes = self._shapes
        for setting in shapes.settings()[:2]:
            for axis in (axis for axis, rule in shapes.axes.items() if not (rule.sizes or rule.at_most)):
                case = shapes.sized(dict.fromkeys(shapes.axes, 256) | {axis: 7} | setting, MEDIUM, [axis])
                if repeats := self._repeats(axis, case):
                    holds = functools.partial(self._repeats_alike, axis, case)
                    for first in repeats:
                        yield LargeCase(case, shapes.attribute(axis), first | repeats[0] | repeats[1], holds)

    def _repeats_alike(self, axis: str, case: Any, other: Any) -> bool:
        return other == case or self._repeats(axis, other) == self._repeats(axis, case)

    def _repeats(self, axis: str, case: Any) -> tuple[dict[str, int], ...]:
        """Return the dimensions along which the operands and the outputs repeat as an axis grows, if they do."""
        shapes, given = self._shapes, self._shapes.fields(case)
        small = shapes.sized(shapes.base | {name: given[name] for name in shapes.choices}, MEDIUM)
        fields, along = shapes.fields(small), self._dims(axis, given)
        if not along or along != self._dims(axis, fields) or self.why_undefined(small):
            return ()
        operands = self._draw(fields, RandomSource(0, "large", HOST))
        twice = {key: torch.cat([t, t], along[key]) if key in along else t for key, t in operands.items()}
        once, repeated = evaluate(self._trace(small, operands)), evaluate(self._trace(small, twice))
        dims = {name: i for name, y in once.items() for i, size in enumerate(y.shape) if repeated[name].size(i) != size}
        expected = {name: torch.cat([once[name]] * 2, dim) for name, dim in dims.items()}
        return () if calling.disagreement(repeated, expected) else (along, dims)

    def _dims(self, axis: str, fields: Fields) -> dict[str, int]:
        """Return the dimension of each operand that grows in step with an axis, or nothing if one grows otherwise.

        It does so where the axis occurs twice, in a product, or as a range. A scale for all rows does not grow.
        """
        dims: dict[str, int] = {}
        longer = fields | {axis: fields[axis] * MANY_PERIODS}
        for key, declared in self._declared.items():
            uses = [i for i, size in enumerate(declared.named_sizes) if axis in size.names]
            if not uses or all(size.of(longer) == size.of(fields) for size in declared.named_sizes):
                continue
            size, is_own = declared.named_sizes[uses[0]], len(uses) == 1 and uses[0] < len(declared.sizes)
            in_step = size.factors == (axis,) and size.of(longer) == size.of(fields) * MANY_PERIODS
            if not (is_own and in_step and (isinstance(declared, Operand | Lengths) or self.may_expand(key))):
                return {}
            dims[key] = uses[0]
        return dims

    def _require_sound_formula(self) -> None:
        for setting in self._shapes.settings():
            fields = self._shapes.fields(self._shapes.sized(self._shapes.base | setting, MEDIUM))
            operands = self._draw(fields, RandomSource(0, "formula", HOST))
            program = self._trace_fields(fields, operands)
            calling.require_deterministic(program, self._trace_fields(fields, operands))
            if self.variant.formula is not self.formula.function:
                original = self._trace_fields(fields, operands, formula=self.formula.function)
                problems = [calling.disagreement(way(program), way(original)) for way in (evaluate, unquantized)]
                if all(problems):
                    raise FormulaError(f"a subject's formula must equal the operator's in float64, but {problems[-1]}")

    @functools.cache  # noqa: B019, since `operator_for` keeps every instance anyway
    def _is_polynomial(self, with_gradients: bool) -> bool:
        """Whether the formula only adds, multiplies and selects operands that may take any value."""
        if any(one.restrict or one.low is not None or one.high is not None for one in self._floating.values()):
            return False
        operands = self._draw(self._shapes.base, RandomSource(0, "polynomial", HOST))
        case = self._shapes.case(self._shapes.base)
        operands |= {
            key: torch.ones(like.shape, dtype=like.dtype)
            for key, like in self._upstream_like(case).items()
            if with_gradients
        }
        program = self._trace(case, operands)
        return is_exact(program, dict.fromkeys(program.operands, 1))

    def _outputs_or_reason(self, case: Any) -> dict[str, Slot] | str:
        """Return the outputs that have a gradient, or else why the formula has no answer for a case."""
        try:
            program = self._checked_trace(self._shapes.fields(case))
        except FormulaError:
            raise
        except Exception as error:
            return f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
        return {name: program.outputs[name] for name in program.differentiable}

    def _differentiable_outputs(self, case: Any) -> dict[str, Slot]:
        if isinstance(like := self._signature(case), str):
            raise FormulaError(f"operator {self.name} has no answer for {case}: {like}")
        return like

    def _upstream_like(self, case: Any) -> dict[str, Slot]:
        return {key: self._differentiable_outputs(case)[name] for name, key in self.upstream_of(case).items()}

    def _checked_trace(self, fields: Fields) -> Program:
        program = self._trace_fields(fields, self._draw(fields, RandomSource(0, "shapes", HOST)))
        require_in_range(program)
        return program

    def _draw(self, fields: Fields, draws: RandomSource) -> Operands:
        given = (
            name
            for name in self.formula.operands
            if fields.get(f"has_{name}", True) or not self.formula.operands[name].optional
        )
        return {
            self._keys[name]: drawing.draw(self.formula.operands[name], fields, self._dtype, draws) for name in given
        }

    def _arguments(self, fields: Fields, operands: Operands, without: tuple[str, ...] = ()) -> list[Any]:
        names = (name for name in self.formula.arguments if self._keys.get(name) not in without)
        given = fields | dict.fromkeys(self.formula.dtype_arguments, self._dtype)
        return [operands.get(self._keys[name]) if name in self._keys else given[name] for name in names]

    def _trace(self, case: Any, operands: Operands) -> Program:
        upstream = {name: operands[key] for name, key in self.upstream_of(case).items()} if UPSTREAM in operands else {}
        given = {key: tensor for key, tensor in operands.items() if not is_upstream(key)}
        tensors = [*given.values(), *upstream.values()]
        if program := self._programs.get(key := (case, *given, *(tensor.shape for tensor in tensors))):
            return program.on(tensors)
        program = self._trace_fields(self._shapes.fields(case), given, upstream)
        if (
            not (program.read_values or program.cast_values)
            and sum(tensor.numel() for tensor in program.constants.values()) <= MEDIUM
        ):
            self._programs[key] = program.on(tensor.to("meta") for tensor in tensors)
        return program

    def _trace_fields(
        self,
        fields: Fields,
        operands: Operands,
        upstream: Operands | None = None,
        formula: Callable[..., Any] | None = None,
    ) -> Program:
        function = formula or self.variant.formula

        def outputs(named: Operands) -> Outputs:
            return calling.formula_outputs(
                lambda given: self.variant.judged(function(*self._arguments(fields, given))), named, self._writable
            )

        return trace(outputs, operands, upstream, [key for key in self.differentiated if key in operands])
