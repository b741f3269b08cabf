"""Running one subject through the trials of one probe. References are computed on the host."""

import functools
import hashlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch

from gpuconform.device.discovery import Device
from gpuconform.device.faults import context_is_lost, is_out_of_memory
from gpuconform.levels import Level
from gpuconform.numerics.checks import exact_answer, malformed, within_bounds
from gpuconform.numerics.draws import Draws
from gpuconform.numerics.exact import is_exact_on_integers
from gpuconform.numerics.finding import Finding
from gpuconform.numerics.reference import Reference
from gpuconform.outcomes import NoAnswer, NotApplicable
from gpuconform.probes.layouts import lay_out
from gpuconform.probes.operator import OUTPUT, UPSTREAM, Operands, Operator, Outputs, Trial
from gpuconform.subjects import Subject

MOST_FAILURES = 3
REFUSALS = (ValueError, TypeError, RuntimeError, AssertionError)
GRADIENTS = ("x", "weight", "bias", "query", "key", "value")

Call = Callable[[Any, Operands], Any]
Solved = dict[tuple[Any, bytes], dict[str, Reference]]


class _Enough(BaseException):
    """Ends a probe that has failed often enough to be understood."""


class Bench:
    """`excuse` marks a failure that is a known fault. `avoid` names the known fault that a trial would crash on."""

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
        self.subject, self.operator, self.device, self.seed = subject, operator, device, seed
        self.cases = operator.cases
        self.thinning = subject.thinning if level < Level.DEEP else 1
        self.failures: list[Finding] = []
        self.context_lost = False
        self._excuse, self._avoid = excuse, avoid
        self._others: dict[str, Finding] = {}
        self._declined = f"{subject.id}: this probe has no case for it"
        self._trial = ""
        self._solved: Solved = {}

    def run(self, probe: Callable[["Bench"], None]) -> list[Finding]:
        """The failures, the first instance of each known fault, and the worst share of each check."""
        self._solved = _solved_for(probe, self.operator, self.device.is_gpu, self.seed)
        with suppress(_Enough), warnings.catch_warnings(action="ignore"):
            probe(self)
        if not self.failures and not self._others:
            raise NotApplicable(self._declined)
        return [*self.failures, *self._others.values()]

    def fit(self, case: Any) -> Any:
        """The case or the nearest that the subject supports, or None."""
        for near in self.operator.nearby(case, self.subject):
            try:
                self.subject.require_support(near)
                return near
            except NotApplicable as reason:
                self._declined = str(reason)
        return None

    def fitted(self, cases: Iterable[Any]) -> list[Any]:
        return list(dict.fromkeys(filter(None, map(self.fit, cases))))

    def draws(self, *label: object) -> Draws:
        return Draws(self.seed, label, torch.device("cpu"))

    def random(self, case: Any, *label: object) -> Trial[Any]:
        return Trial(case, self.operator.random(case, self.subject, self.draws(case, *label)))

    def sharpest(self, case: Any, wide: str | None = None) -> Trial[Any]:
        """Whole numbers where the subject must be exact on them, since no error hides there; else random operands."""
        exact = is_exact_on_integers(self.subject.arithmetic)
        operands = self.operator.whole(case, self.subject, self.draws(case, wide), wide) if exact else None
        label = f"{wide} needing every bit" if wide else "whole numbers"
        return self.random(case, wide) if operands is None else Trial(case, operands, exact=True, label=label)

    def put(self, trial: Trial[Any], layouts: Mapping[str, str] | None = None) -> None:
        """Run and judge one trial. The subject may refuse operands that are in other `layouts`."""
        if layouts:
            values = {name: lay_out(trial.operands[name], layout).contiguous() for name, layout in layouts.items()}
            label = ", ".join(f"{name} {layout}" for name, layout in layouts.items())
            trial = replace(trial, operands=trial.operands | values, label=label)
        for _ in self.attempt(trial):
            placed = self.place(trial.operands)
            placed |= {name: lay_out(placed[name], layout) for name, layout in (layouts or {}).items()}
            with self.blame(may_refuse=bool(layouts)):
                self.judge(trial, self.call(trial, placed))

    def attempt(self, trial: Trial[Any]) -> Iterator[None]:
        """Yields once, unless the trial is known to bring the process down."""
        self._trial = str(trial)
        if fault := self._avoid(self._trial):
            self._others.setdefault(fault, Finding("not run", None, f"{self._trial}: known to crash", fault))
        else:
            yield

    @contextmanager
    def blame(self, may_refuse: bool = False) -> Iterator[None]:
        """Turns what the subject raises into a finding. An error of the device is never a refusal."""
        try:
            yield
        except NotApplicable as reason:
            self._declined = str(reason)
        except NoAnswer:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            on_device = isinstance(error, torch.AcceleratorError) or "CUDA error" in str(error) or "CUDA_" in str(error)
            if may_refuse and isinstance(error, REFUSALS) and not on_device:
                self.note(Finding("refusal"))
            else:
                first_line = next(iter(str(error).splitlines()), "")
                self.fail("call", f"{self.subject.id} raised {type(error).__name__}: {first_line}")
            if on_device and self.device.is_gpu and context_is_lost():
                self.context_lost = True
                raise _Enough from error

    @contextmanager
    def apart(self) -> Iterator[list[Finding]]:
        """Collects failures in a list of their own."""
        kept, self.failures = self.failures, []
        try:
            with suppress(_Enough):
                yield self.failures
        finally:
            self.failures = kept

    def place(self, operands: Operands) -> Operands:
        return {name: tensor.to(self.device.torch, copy=True) for name, tensor in operands.items()}

    def prepare(self, trial: Trial[Any], placed: Operands) -> Call:
        return self.operator.prepare(self.subject, trial.case, placed)

    def call(
        self, trial: Trial[Any], placed: Operands, prepared: Call | None = None, meanwhile: Callable[[], object] = dict
    ) -> Outputs:
        """The output and, given UPSTREAM, the gradients. `meanwhile` runs between the two."""
        try:
            function = prepared or self.prepare(trial, placed)
            if UPSTREAM not in placed:
                return {OUTPUT: function(trial.case, placed)}
            leaves = {name: placed[name].detach().requires_grad_() for name in GRADIENTS if name in placed}
            output = function(trial.case, placed | leaves)
            if not isinstance(output, torch.Tensor) or output.shape != placed[UPSTREAM].shape:
                return {OUTPUT: output}
            meanwhile()
            gradients = torch.autograd.grad(output, list(leaves.values()), placed[UPSTREAM])
            return {OUTPUT: output} | dict(zip(leaves, gradients, strict=True))
        finally:
            # Also after a refusal: a kernel that was launched before it may still fail.
            if self.device.is_gpu:
                torch.cuda.synchronize()

    def references(self, trial: Trial[Any]) -> dict[str, Reference]:
        digest = hashlib.sha256()
        for name, tensor in trial.operands.items():
            digest.update(f"{name} {tensor.dtype}".encode())
            digest.update(_bytes_of(tensor).numpy().data)
        if (key := (trial.case, digest.digest())) not in self._solved:
            references = self.operator.references(trial.case, trial.operands)
            self._solved[key] = {name: replace(r, for_gpu=self.device.is_gpu) for name, r in references.items()}
        return self._solved[key]

    def on_host(self, output: Any, reference: Reference) -> torch.Tensor | None:
        """None, and a failure, if the output is not the kind of tensor that it should be."""
        if wrong_form := malformed(output, reference, self.subject, self.device.torch):
            self.note(wrong_form)
            return None
        values: torch.Tensor = output.detach().cpu()
        return values

    def judge(self, trial: Trial[Any], outputs: Outputs, references: Mapping[str, Reference] | None = None) -> None:
        for name, reference in (references or self.references(trial)).items():
            if (got := self.on_host(outputs[name], reference)) is None:
                return
            self.compare(got, reference, trial.exact, name)

    def compare(self, got: torch.Tensor, reference: Reference, exact: bool, name: str = OUTPUT) -> None:
        findings = (exact_answer if exact else within_bounds)(got, reference, self.subject)
        # Both bounds usually fail together, and the first says more.
        for finding in [finding for finding in findings if finding.failure][:1] or findings:
            self.note(finding if name == OUTPUT else replace(finding, check=f"{finding.check} of d{name}"))

    def fail(self, check: str, failure: str) -> None:
        self.note(Finding(check, failure=failure))

    def require(self, check: str, holds: bool, otherwise: str) -> None:
        self.note(Finding(check, failure=None if holds else f"{self.subject.id} {otherwise}"))

    def note(self, finding: Finding) -> None:
        if finding.failure:
            finding = self._excuse(replace(finding, failure=f"[{self._trial}] {finding.failure}"))
        if finding.failure and not finding.known_fault:
            self.failures.append(finding)
            if len(self.failures) >= MOST_FAILURES:
                raise _Enough
            return
        worst = self._others.setdefault(finding.known_fault or finding.check, finding)
        if not finding.known_fault and (finding.share or 0) > (worst.share or 0):
            self._others[finding.check] = finding


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(_bytes_of(a), _bytes_of(b))


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)


@functools.lru_cache(maxsize=1)
def _solved_for(*probing: object) -> Solved:
    """References take most of a probe's time, so they are kept while one subject after another meets it."""
    return {}
