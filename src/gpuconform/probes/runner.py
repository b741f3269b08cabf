"""Running one subject through the trials of one probe. References are computed on the host."""

import functools
import hashlib
import warnings
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, cast

import numpy as np
import numpy.typing as npt
import torch

from gpuconform.core.finding import CRASH, DECLINED, Finding
from gpuconform.core.levels import Level
from gpuconform.core.outcomes import CheckSkipped, JudgeError, NotApplicable, NotRun
from gpuconform.device.discovery import Device
from gpuconform.device.errors import context_is_lost, is_out_of_memory
from gpuconform.numerics.checks import exact_answer, malformed, within_bounds
from gpuconform.numerics.draws import RandomSource
from gpuconform.numerics.exact import is_exact_on_integers
from gpuconform.numerics.formula.program import replaced
from gpuconform.numerics.reference import OutOfDomain, Reference
from gpuconform.operators.definition import OUTPUT, UPSTREAM, Operands, Operator, Outputs, Trial, is_gradient
from gpuconform.operators.findings import conforms, in_place_operands, of_output, would_pass_with
from gpuconform.operators.fitting import CaseFinder
from gpuconform.operators.subjects import BadSupports, Subject
from gpuconform.probes.failed_call import FailedCall, Placement, placements_of
from gpuconform.probes.layouts import lay_out, layouts_of
from gpuconform.probes.tracebacks import subjects_traceback

REFUSALS = (ValueError, TypeError, RuntimeError, AssertionError)
REFUSED = "refusal"
UNDEFINED = "cases that the formula has no answer for"
MAX_HINTS = 3
"""So many failing trials of a probe are judged again under looser declarations, until one passes."""

RECENT_FAILURES = 6
MAX_SAMPLED_ELEMENTS = 2**21
MAX_CACHED_ELEMENTS = 2**25
MAX_KEPT_BYTES = 2**28
"""An error's frames hold its operands, so it is kept for a debugger only if those are smaller than this."""

Call = Callable[[Any, Operands], Any]


class SubjectRaised(Exception):
    """Carries what the subject's own code raised, so that no error of the judge can be taken for one."""

    def __init__(self, error: Exception) -> None:
        super().__init__(f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}")
        self.error = error


class _ProbeAborted(BaseException):
    """Ends a probe whose subject can no longer be called."""


class ProbeRunner:
    """Calls one subject on the trials that a probe gives it, and collects the findings.

    `excuse` marks a failure that is a known fault. `avoid` names the known fault that a trial would crash on.
    """

    def __init__(
        self,
        subject: Subject,
        operator: Operator[Any],
        device: Device,
        seed: int,
        level: Level = Level.STANDARD,
        excuse: Callable[[Finding], Finding] = lambda finding: finding,
        avoid: Callable[[str], str | None] = lambda trial: None,
    ) -> None:
        self.subject, self.operator, self.device, self.seed = subject, operator.specialized(subject), device, seed
        self.cases = operator.cases
        self.case_stride = subject.case_stride if level < Level.DEEP or subject.compiles_each_shape else 1
        self.sampled = self.case_stride > 1 and subject.variant is not None
        """Whether the subject meets only a sample of a declared operator's cases, in every probe."""
        self.strength = subject.strength if level < Level.DEEP or subject.case_stride > 1 else 3
        self.failures: list[Finding] = []
        self.context_lost = False
        self._excuse, self._avoid, self._finder = excuse, avoid, CaseFinder(subject, operator)
        self._other_findings: dict[str, Finding] = {}
        self._declined: Counter[str] = Counter()
        self._trial, self._refused, self._hints_left = "", False, MAX_HINTS
        self._cache = _ReferenceCache()
        self._launched: tuple[Trial[Any], dict[str, Placement]] | None = None
        self._may_refuse = False
        self._smallest: dict[bool, FailedCall] = {}

    @property
    def failed_calls(self) -> list[FailedCall]:
        """The smallest call that raised and the smallest that failed otherwise. The better to report comes first."""
        return sorted(self._smallest.values(), key=lambda call: call.rank)

    def run(self, probe: Callable[["ProbeRunner"], object], optional: bool = False) -> list[Finding]:
        """Run a probe. Return every failure, each known fault once, the worst share of each check, and remarks.

        A user's subject that is left with no case has not been judged, unless the probe is `optional`.
        """
        self._cache = _reference_cache(probe, self.operator, self.device.is_gpu, self.seed)
        try:
            with suppress(_ProbeAborted), warnings.catch_warnings(action="ignore"):
                probe(self)
        except CheckSkipped:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise JudgeError(f"at [{self._trial}]: {type(error).__name__}: {error}") from error
        findings = [*self.failures, *self._other_findings.values()]
        if all(finding.remark for finding in findings):
            reason = next(iter(self._declined), f"{self.subject.id}: this probe has no case for it")
            if optional or self.subject.built_in or not (self._declined or self._other_findings):
                raise NotApplicable(reason)
            if UNDEFINED in self._other_findings:
                raise NotRun(f"{self.subject.id}: the formula has no answer for any case of this probe")
            raise NotRun(f"{reason}; it accepts no case that this probe could find")
        declined = {} if self.subject.built_in else self._declined
        return findings + [Finding(DECLINED + reason, amount=count, remark=True) for reason, count in declined.items()]

    def accepts(self, case: Any) -> bool:
        """Whether the subject takes this very case. If not, its reason is kept."""
        with self._calling_supports():
            reason = self._finder.why_declined(case)
        if reason:
            self.decline(reason)
        return reason is None

    def fit(self, case: Any) -> Any:
        """Return the case, or else the nearest one that the subject supports, or else None."""
        return next(iter(self.fitted([case])), None)

    def fitted(self, cases: Iterable[Any], stride: int = 1) -> list[Any]:
        """Fit each case, and keep every `stride`-th of those that differ."""
        near = list(dict.fromkeys(filter(None, map(self._nearest, cases))))[::stride]
        near = [case for case in near if not self.sampled or self.operator.elements(case) <= MAX_SAMPLED_ELEMENTS]
        defined = [case for case in near if not self.operator.why_undefined(case)]
        if len(defined) < len(near):
            self.record(Finding(UNDEFINED, remark=True))
        return defined

    def _nearest(self, case: Any) -> Any:
        if self.accepts(case := self.operator.for_subject(case, self.subject)):
            return case
        with self._calling_supports(), self.subject.running():
            return self._finder.nearest(case)

    def decline(self, reason: str) -> None:
        self._declined[reason] += 1

    def draws(self, *label: object) -> RandomSource:
        return RandomSource(self.seed, label, torch.device("cpu"))

    def random(self, case: Any, *label: object) -> Trial[Any]:
        return Trial(case, self.operator.random(case, self.subject, self.draws(case, *label)))

    def exact_or_random(self, case: Any, wide: str | None = None) -> Trial[Any]:
        """Use integers if the subject must be exact on them, since no error hides there."""
        exact = is_exact_on_integers(self.subject.arithmetic)
        operands = self.operator.integer_inputs(case, self.subject, self.draws(case, wide), wide) if exact else None
        label = f"{wide} needing every bit" if wide else "whole numbers"
        return self.random(case, wide) if operands is None else Trial(case, operands, exact=True, label=label)

    def check(self, trial: Trial[Any], layouts: Mapping[str, str] | None = None, also_forward: bool = False) -> None:
        """Run and judge one trial. The subject may refuse operands that are in other `layouts`.

        With `also_forward`, a trial that has gradients is run without them too, since kernels then take other paths.
        """
        if layouts:
            values = {name: lay_out(trial.operands[name], layout).contiguous() for name, layout in layouts.items()}
            trial = replace(trial, operands=trial.operands | values)
        references = functools.cache(lambda: self.references(trial))
        for variant in (trial, trial.forward_only())[: 1 + (also_forward and UPSTREAM in trial.operands)]:
            views = {name: layout for name, layout in (layouts or {}).items() if name in variant.operands}
            suffix = "" if variant is trial else ", no gradient"
            label = ", ".join(f"{name} {layout}" for name, layout in views.items()) or trial.label
            self._check(replace(variant, label=label + suffix), views, references)
            # A refusal counts as one only from a subject that takes the same values when they are dense.
            if self._refused:
                dense = {name: t.clone(memory_format=torch.contiguous_format) for name, t in variant.operands.items()}
                self._check(replace(variant, operands=dense, label=trial.label + suffix), {}, references)

    def _check(self, trial: Trial[Any], layouts: Mapping[str, str], solve: Callable[[], dict[str, Reference]]) -> None:
        for _ in self.unless_known_crash(trial):
            placed = self.place(trial.operands)
            placed |= {name: lay_out(placed[name], layout) for name, layout in layouts.items()}
            with self.catching(may_refuse=bool(layouts)):
                outputs = self.call(trial, placed)
                self.judge(trial, outputs, solve() if UPSTREAM in placed else forward_of(solve()))

    def unless_known_crash(self, trial: Trial[Any]) -> Iterator[None]:
        """Start a trial. As the head of a `for`, this runs its body once, unless the trial is known to crash."""
        self._trial, self._refused, self._launched = str(trial), False, None
        if fault := self._avoid(self._trial):
            self._other_findings.setdefault(fault, Finding("not run", None, f"{self._trial}: known to crash", fault))
        else:
            yield

    @contextmanager
    def catching(self, may_refuse: bool = False) -> Iterator[None]:
        """Turns what the subject raises into a finding. An error of the device is never a refusal."""
        self._may_refuse = may_refuse
        try:
            yield
        except NotApplicable as reason:
            self.decline(str(reason))
        except OutOfDomain:
            self.record(Finding(UNDEFINED, remark=True))
        except SubjectRaised as raised:
            error = raised.error
            on_device = isinstance(error, torch.AcceleratorError) or "CUDA error" in str(error) or "CUDA_" in str(error)
            # cuBLAS says this before it launches anything, and torch calls it a CUDA error.
            on_device &= "CUBLAS_STATUS_NOT_SUPPORTED" not in str(error)
            self.context_lost = self.device.is_gpu and context_is_lost()
            if may_refuse and isinstance(error, REFUSALS) and not (on_device or self.context_lost):
                self._refused = True
                self.record(Finding(REFUSED, remark=True))
            else:
                self._record_error(raised)
            if self.context_lost:
                raise _ProbeAborted from error

    def _record_error(self, raised: SubjectRaised) -> None:
        finding = Finding(CRASH if self.context_lost else "call", failure=f"{self.subject.id} raised {raised}")
        evidence: dict[str, Any] = {"traceback": subjects_traceback(raised.error)}
        if self._launched:
            trial, placements = self._launched
            if sum(placement.storage_bytes for placement in placements.values()) < MAX_KEPT_BYTES:
                evidence["error"] = raised.error
            # Where an operand is NaN, the probe does not hold every output against the reference.
            if not any(tensor.double().isnan().any() for tensor in trial.operands.values()):
                evidence["references"] = lambda: self.references(trial)
        self.record(finding, **evidence)

    @contextmanager
    def separate_failures(self) -> Iterator[list[Finding]]:
        """Collects failures in a list of their own."""
        kept, self.failures = self.failures, []
        try:
            with suppress(_ProbeAborted):
                yield self.failures
        finally:
            self.failures = kept

    def place(self, operands: Operands) -> Operands:
        """Copy the operands to the device. Only a built-in subject is trusted to queue its work behind the copies."""
        return {
            name: t.to(self.device.torch, non_blocking=self.subject.built_in, copy=True) for name, t in operands.items()
        }

    def prepare(self, trial: Trial[Any], placed: Operands) -> Call:
        self._launched = trial, placements_of(placed)
        with _subjects_code(), self.subject.running():
            return self.operator.prepare(self.subject, trial.case, placed)

    def launch(
        self, trial: Trial[Any], placed: Operands, prepared: Call | None = None, meanwhile: Callable[[], object] = dict
    ) -> Outputs:
        """Call the subject, and given UPSTREAM its backward pass too. `meanwhile` runs between the two."""
        function = prepared or self.prepare(trial, placed)
        self._launched = launched = trial, placements_of(placed)
        leaves = {name: placed[name].detach().requires_grad_() for name in self._variables(placed)}
        with _subjects_code(), self.subject.running():
            outputs = self.operator.outputs_of(function(trial.case, placed | leaves))
        upstream_keys = self.operator.upstream_of(trial.case) if leaves else {}
        ends = [(outputs.get(name), placed[key]) for name, key in upstream_keys.items()]
        if not (ends and all(isinstance(y, torch.Tensor) and y.shape == upstream.shape for y, upstream in ends)):
            return outputs
        meanwhile()
        self._launched = launched
        with _subjects_code(), self.subject.running():
            ys, upstreams = zip(*ends, strict=True)
            gradients = torch.autograd.grad(ys, list(leaves.values()), upstreams, materialize_grads=True)
        return outputs | {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}

    def _variables(self, operands: Container[str]) -> list[str]:
        return [name for name in self.operator.differentiated if name in operands and UPSTREAM in operands]

    def call(
        self, trial: Trial[Any], placed: Operands, prepared: Call | None = None, meanwhile: Callable[[], object] = dict
    ) -> Outputs:
        """Launches, and waits for the device."""
        try:
            return self.launch(trial, placed, prepared, meanwhile)
        finally:
            # Also after a refusal: a kernel that was launched before it may still fail.
            self.wait()

    def wait(self) -> None:
        if self.device.is_gpu:
            with _subjects_code():
                torch.cuda.synchronize()

    def references(self, trial: Trial[Any]) -> dict[str, Reference]:
        operands, digest = trial.equivalent or trial.operands, hashlib.sha1(usedforsecurity=False)
        for name, tensor in operands.items():
            digest.update(f"{name} {tensor.dtype}".encode())
            digest.update(_bytes_of(tensor).data)
        if not (references := self._cache.get(key := (trial.case, digest.digest()))):
            references = self._solve(self.operator, trial.case, operands)
            self._cache.elements += self.operator.elements(trial.case) * len(references)
            if self._cache.elements <= MAX_CACHED_ELEMENTS:
                self._cache[key] = references
        return references

    def _solve(self, operator: Operator[Any], case: Any, operands: Operands) -> dict[str, Reference]:
        return {name: replace(r, for_gpu=self.device.is_gpu) for name, r in operator.references(case, operands).items()}

    def layouts_of(self, name: str, tensor: torch.Tensor) -> list[str]:
        return [one for one in layouts_of(tensor) if "expanded" not in one or self.operator.may_expand(name)]

    def on_host(self, output: Any, reference: Reference, name: str = OUTPUT) -> torch.Tensor | None:
        """Copy an output to the host. If its type, dtype, shape or device is wrong, record that and return None."""
        if wrong_form := malformed(output, reference, self.subject, self.device.torch):
            finding = wrong_form if is_gradient(name) else of_output(wrong_form, name)
            # Until its form is right, none of its values is known to count.
            ignored = torch.ones(reference.value.shape, dtype=torch.bool)
            self.record(finding, output=output, references=lambda: {name: reference}, ignored=ignored)
            return None
        values: torch.Tensor = output.detach().cpu()
        return values

    def judge(self, trial: Trial[Any], outputs: Outputs, references: Mapping[str, Reference] | None = None) -> bool:
        """Returns whether all outputs were the kind of tensor that they should be, whatever their values."""
        failures = len(self.failures)
        # A replayed graph and a huge call are judged as another trial than the one that was launched.
        is_launched = self._launched is not None and self._launched[0] is trial
        for name, reference in (references or self.references(trial)).items():
            if (got := self.on_host(outputs.get(name), reference, name)) is None:
                return False
            evidence = {"references": {name: reference}.copy} if is_launched else {}
            self._compare(got, reference, trial.exact, name, **evidence)
        if len(self.failures) > failures and self._hints_left and not self.subject.built_in:
            self._hints_left -= 1
            if hint := would_pass_with(self._passing_declarations(trial, outputs)):
                self._hints_left, first = 0, self.failures[failures]
                self.failures[failures] = replace(first, failure=f"{first.failure} {hint}")
        return True

    def _passing_declarations(self, trial: Trial[Any], outputs: Outputs) -> Iterator[str]:
        operands, on_host = (
            trial.equivalent or trial.operands,
            replaced(outputs, torch.Tensor, lambda y: y.detach().cpu()),
        )
        for declaration, subject in self.operator.looser(self.subject):
            operator = self.operator.specialized(subject)
            references = (
                self.references(trial) if operator == self.operator else self._solve(operator, trial.case, operands)
            )
            if conforms(
                {name: (on_host[name], r) for name, r in references.items() if name in on_host}, subject, trial.exact
            ):
                yield declaration

    def compare(self, got: torch.Tensor, reference: Reference, exact: bool, name: str = OUTPUT) -> None:
        """Judge an output that holds the rounded reference in the places that do not count."""
        ignored = got.double() == reference.value.to(got.dtype).double()
        self._compare(got, reference, exact, name, references=lambda: {name: reference}, ignored=ignored)

    def _compare(self, got: torch.Tensor, reference: Reference, exact: bool, name: str, **evidence: Any) -> None:
        try:
            findings = (exact_answer if exact else within_bounds)(got, reference, self.subject)
        except OutOfDomain:
            findings = [Finding(UNDEFINED, remark=True)]
        # Both bounds usually fail together, and the first says more.
        for finding in [finding for finding in findings if finding.failure][:1] or findings:
            self.record(of_output(finding, name), output=got, **evidence)

    def fail(self, check: str, failure: str) -> None:
        self.record(Finding(check, failure=failure))

    def require(self, check: str, holds: bool, otherwise: str) -> None:
        self.record(Finding(check, failure=None if holds else f"{self.subject.id} {otherwise}"))

    def record(self, finding: Finding, **evidence: Any) -> None:
        """Keep a finding. With a failure, `evidence` holds those fields of `FailedCall` that the launch does not."""
        if finding.failure:
            finding = self._excuse(replace(finding, failure=f"[{self._trial}] {finding.failure}"))
            self._keep_if_smallest(finding, evidence)
        if finding.failure and not finding.known_fault:
            if finding not in self.failures[-RECENT_FAILURES:]:
                self.failures.append(finding)
            return
        worst = self._other_findings.setdefault(finding.known_fault or finding.check, finding)
        if not finding.known_fault and (finding.share or 0) > (worst.share or 0):
            self._other_findings[finding.check] = finding

    def _keep_if_smallest(self, finding: Finding, evidence: dict[str, Any]) -> None:
        if not self._launched:
            return
        (trial, placements), operator, subject = self._launched, self.operator, self.subject

        def invoke(function: Callable[..., Any], operands: Operands) -> object:
            return operator.prepare(replace(subject, function=function), trial.case, operands)(trial.case, operands)

        variables = self._variables(placements)
        writable = in_place_operands(subject.variant and subject.variant.operator, placements)
        upstream = operator.upstream_of(trial.case) if variables else {}
        how = (variables, upstream, writable, self._may_refuse, trial.exact)
        call = FailedCall(subject, finding, trial.operands, placements, invoke, *how, **evidence)
        if call.rank < self._smallest.setdefault(bool(call.traceback), call).rank:
            self._smallest[bool(call.traceback)] = call

    @contextmanager
    def _calling_supports(self) -> Iterator[None]:
        """End the probe if the subject's `supports` raises, since it would do so for every case."""
        try:
            yield
        except BadSupports as error:
            self.failures.append(Finding("supports", failure=str(error)))
            raise _ProbeAborted from error


def forward_of(named: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the gradients among some outputs or their references."""
    return {name: one for name, one in named.items() if not is_gradient(name)}


def same_bits(a: object, b: torch.Tensor) -> bool:
    """Compare on the host: a copy is quick, but a kernel waits for its turn on a shared GPU."""
    alike = isinstance(a, torch.Tensor) and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
    return alike and np.array_equal(_bytes_of(cast(torch.Tensor, a)), _bytes_of(b))


@contextmanager
def _subjects_code() -> Iterator[None]:
    try:
        yield
    except CheckSkipped:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise SubjectRaised(error) from error


def _bytes_of(tensor: torch.Tensor) -> npt.NDArray[np.uint8]:
    """Return a copy, since storage that NumPy has seen can no longer be resized."""
    return tensor.detach().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8).to("cpu", copy=True).numpy()


class _ReferenceCache(dict[tuple[Any, bytes], dict[str, Reference]]):
    elements = 0


@functools.lru_cache(maxsize=1)
def _reference_cache(*probing: object) -> _ReferenceCache:
    """References take most of a probe's time, so they are kept while one subject after another meets it."""
    return _ReferenceCache()
