"""Probes for work that leaves the caller's CUDA stream, or that a captured graph does not repeat."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from gpuconform.device.driver import checked
from gpuconform.device.errors import context_is_lost
from gpuconform.device.graphs import capture_stream
from gpuconform.operators.definition import Operands, Outputs, Trial
from gpuconform.probes.runner import Call, ProbeRunner, SubjectRaised

DELAY_CYCLES = 40_000_000
"""About 20 ms, which is far longer than the host takes to launch a subject that it has called before."""


def side_stream(runner: ProbeRunner) -> None:
    """The subject is called on a stream of its caller's. Work on any other runs too early, or too late."""
    side, default = capture_stream(runner.device.torch), torch.cuda.default_stream()
    for label, delayed in (
        ("its operands arrive late on a side stream", side),
        ("the default stream is busy", default),
    ):
        for trial in _trials(runner, label):
            for _ in runner.unless_known_crash(trial):
                with runner.catching():
                    placed, prepared = _warmed_up(runner, trial, side)
                    late = runner.place(trial.operands)
                    runner.wait()
                    with torch.cuda.stream(delayed):
                        torch.cuda._sleep(DELAY_CYCLES)
                    with torch.cuda.stream(side):
                        _refill(runner, placed, late)
                        outputs = runner.launch(trial, placed, prepared)
                        seen = {name: output.detach().clone() for name, output in outputs.items()}
                    runner.wait()
                    runner.judge(trial, seen)


def graph_replay(runner: ProbeRunner) -> None:
    """A captured call is replayed on new values. A subject that cannot be captured is listed, and not failed."""
    side = capture_stream(runner.device.torch)
    for trial in _trials(runner, "replayed in a graph"):
        for _ in runner.unless_known_crash(trial):
            with runner.catching():
                placed, prepared = _warmed_up(runner, trial, side)
                try:
                    with _captured(side) as graph:
                        outputs = runner.launch(trial, placed, prepared)
                except SubjectRaised as raised:
                    if context_is_lost():
                        raise
                    runner.decline(f"{runner.subject.id} cannot be captured in a graph: {raised}")
                    continue
                _replay(runner, trial, graph[0], placed, outputs)


def _trials(runner: ProbeRunner, label: str) -> list[Trial[Any]]:
    """Return trials with few rows and with many, since each may take another code path."""
    cases = runner.fitted(runner.cases.typical)[: None if runner.case_stride == 1 else 2]
    return [replace(runner.random(case), label=label) for case in cases]


def _with_other_values(runner: ProbeRunner, trial: Trial[Any], label: str) -> Trial[Any]:
    others = runner.random(trial.case, label).operands
    return replace(trial, operands=others | {name: trial.operands[name] for name in runner.operator.packed})


def _warmed_up(runner: ProbeRunner, trial: Trial[Any], stream: torch.cuda.Stream) -> tuple[Operands, Call]:
    """Plans and workspaces are made on other values, so that no stale memory holds the right answer."""
    other = _with_other_values(runner, trial, "warm-up")
    placed = runner.place(other.operands)
    prepared = runner.prepare(trial, placed)
    runner.wait()
    with torch.cuda.stream(stream):
        outputs = runner.call(other, placed, prepared)
    if not runner.judge(other, outputs):
        raise SubjectRaised(TypeError("it gave no output to follow"))
    return placed, prepared


def _refill(runner: ProbeRunner, placed: Operands, values: Operands) -> None:
    for name in placed.keys() - runner.operator.packed:
        placed[name].data.copy_(values[name])


@contextmanager
def _captured(stream: torch.cuda.Stream) -> Iterator[list[Any]]:
    """Capture a graph through the driver, since torch's own capture leaves the process broken when it fails.

    torch keeps freed memory for the stream that had it, so the graph's stays its own while that stream rests.
    """
    from cuda.bindings import driver

    handle, graph = driver.CUstream(stream.cuda_stream), list[Any]()
    with torch.cuda.stream(stream):
        checked(driver.cuStreamBeginCapture(handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            yield graph
        finally:
            status, captured = driver.cuStreamEndCapture(handle)
    if int(status):
        raise SubjectRaised(RuntimeError(repr(status)))
    graph.append(captured)


def _replay(runner: ProbeRunner, trial: Trial[Any], graph: Any, placed: Operands, outputs: Outputs) -> None:
    from cuda.bindings import driver

    (executable,) = checked(driver.cuGraphInstantiate(graph, 0))
    try:
        for values in (trial, _with_other_values(runner, trial, "second replay")):
            _refill(runner, placed, values.operands)
            runner.wait()
            checked(driver.cuGraphLaunch(executable, driver.CUstream(capture_stream(runner.device.torch).cuda_stream)))
            runner.wait()
            runner.judge(values, outputs)
    finally:
        driver.cuGraphExecDestroy(executable)
        driver.cuGraphDestroy(graph)
