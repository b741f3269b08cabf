"""Made-up runs of a fleet's nodes. No figure in them was measured."""

from dataclasses import replace

import numpy as np
from commands import run_command

from gpuconform.core.finding import Finding
from gpuconform.core.outcomes import Verdict
from gpuconform.device.discovery import Device, Hardware
from gpuconform.results.record import CheckRecord, HealthFinding, Measurement, RunRecord, exit_code_of

KEYS = [*(f"conv/latency/t{number}" for number in range(7)), "ceilings/latency/host-to-device"]
TIMES = len(KEYS)
LIBRARY_FAILURE = {"verdict": "failed", "suspect": "library"}
KNOWN_FAULT = {"verdict": "known-fault", "findings": (Finding("call", failure="wrong", known_fault="a-fault"),)}


def records_of(
    device, our_digest=1, cudnn_digest=2, slowdown=1.0, verdict="conforms", timed="conforms", case_hash="a", **last
):
    def test(name, verdict="conforms", **more):
        return CheckRecord(f"tests/test_conv.py::test_it[{device.id}-{name}]", Verdict(verdict), device.id, **more)

    for subject, digest in (("direct", our_digest), ("cudnn", cudnn_digest)):
        yield test(f"{subject}-fp32-layer", findings=(Finding("bound", 0.1, digest=f"{digest:016x}"),))
    for number, factor in enumerate(np.broadcast_to(slowdown, TIMES).tolist()):
        yield test(f"t{number}", timed, measurement=Measurement(KEYS[number], case_hash, "us", 100 * factor, 12))
    yield test("last", verdict, reason="the reason", **last)


def run_of(node, gpus=1, watts=700, odd=None, **fields):
    """Make a node's run. `odd` holds the arguments of `records_of` for its last GPU."""
    devices = [Device("cuda", Hardware("H100", None, watts), index, f"GPU-{node}-{index}") for index in range(gpus)]
    tests = tuple(test for d in devices for test in records_of(d, **(odd if odd and d is devices[-1] else {})))
    ending = exit_code_of(test.verdict for test in tests)
    run = RunRecord("0.1.0", "2030-01-02", 1.0, "standard", 0, tuple(devices), {"driver": "580"}, "", ending, tests)
    return replace(run, **{"host": node} | fields)


def health(severity):
    return {"health": (HealthFinding("cuda0", "ECC", severity, "errors.", "Reset it."),)}


def with_tests(run, *indices, selection=None):
    return replace(run, tests=tuple(run.tests[index] for index in indices), selection=selection)


def command(*arguments):
    return run_command("fleet", *arguments)
