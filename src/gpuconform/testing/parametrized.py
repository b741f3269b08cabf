"""The probes as ordinary pytest tests, which need no plugin."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch

from gpuconform.core.levels import Level
from gpuconform.core.outcomes import CheckSkipped, NotApplicable
from gpuconform.device.discovery import Device, cpu_device, cuda_device
from gpuconform.operators.catalogue import operator_of
from gpuconform.operators.findings import summary_of
from gpuconform.operators.subjects import Subject, subjects_of
from gpuconform.probes import shapes
from gpuconform.probes.catalogue import PROBES, Probe, require_distinct_ids
from gpuconform.probes.runner import ProbeRunner
from gpuconform.testing.ambient import neutral_torch
from gpuconform.testing.failing import raise_for_debugger, reproducer_note, traceback_among


def battery_of(
    functions: Sequence[Callable[..., Any]], level_name: str, seed: int, reproducers: str | Path | None
) -> Callable[..., None]:
    if level_name not in (levels := {str(level): level for level in Level}):
        raise ValueError(f"battery(level={level_name!r}): choose from {', '.join(levels)}")
    if not functions:
        raise ValueError("battery(): give a function that is registered as a subject, or its operator")
    if unknown := [function for function in functions if not subjects_of(function)]:
        raise ValueError(f"battery({unknown[0]!r}): give a function that is registered as a subject, or its operator")
    level = levels[level_name]
    subjects = list({id(subject): subject for one in functions for subject in subjects_of(one)}.values())
    require_distinct_ids(subjects)

    def test(subject: Subject, device_kind: str, probe: Probe, request: pytest.FixtureRequest) -> None:
        __tracebackhide__ = True
        if not _is_present(device_kind):
            pytest.fail(f"{subject.id} was not judged: it runs on CUDA alone, and torch finds no GPU", pytrace=False)
        with neutral_torch() as ambient:
            subject = replace(subject, torch_changes=ambient | subject.torch_changes)
            runner = ProbeRunner(subject, operator_of(subject), _device(device_kind), seed, level)
            try:
                failures = summary_of(runner.run(probe.run, probe.optional))
            except NotApplicable as reason:
                pytest.skip(str(reason))
            except CheckSkipped as reason:
                raise pytest.fail.Exception(f"{subject.id} was not judged: {reason}", pytrace=False) from None
            if not failures:
                return
            calls = runner.failed_calls
            notes = [reproducer_note(call, request.node.name, reproducers) for call in calls[:1]]
        message = "\n\n".join(filter(None, [failures, traceback_among(calls), *notes]))
        raise_for_debugger(pytest.fail.Exception(message, pytrace=False), calls if request.config.option.usepdb else [])

    return pytest.mark.parametrize(("subject", "device_kind", "probe"), list(_rows(subjects, level)))(test)


def _rows(subjects: Sequence[Subject], level: Level) -> Iterator[Any]:
    """Subjects vary fastest, so that they share references. One that can run nowhere gets a single, failing test."""
    for position, probe in enumerate(PROBES.values()):
        for subject in subjects:
            present = list(filter(_is_present, subject.devices))
            for kind in subject.devices:
                if probe.applies(subject, kind, level) and (kind in present or not position):
                    absent = pytest.mark.skipif(bool(present) and kind not in present, reason="torch finds no GPU")
                    yield pytest.param(subject, kind, probe, id=_id(subject, kind, probe.name), marks=absent)
    for subject in subjects:
        for kind in filter(_is_present, subject.devices):
            for name, fields in subject.cases.items():
                probe = Probe(functools.partial(shapes.own_case, fields=fields))
                yield pytest.param(subject, kind, probe, id=_id(subject, kind, name))


def _id(subject: Subject, device_kind: str, probe: str) -> str:
    return f"{device_kind}-{subject.operator}-{subject.id}-{probe}"


def _is_present(device_kind: str) -> bool:
    return device_kind == "cpu" or torch.cuda.is_available()


def _device(kind: str) -> Device:
    return cpu_device() if kind == "cpu" else cuda_device(torch.cuda.current_device())
