"""Running a plan's steps in a worker process, so that a crash or a hang takes no finished figure with it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from gpuconform.core.outcomes import CheckSkipped, ExitCode, FatalError, Verdict
from gpuconform.device.discovery import Device
from gpuconform.device.errors import context_is_lost
from gpuconform.device.processes import ProcessCrashed, ProcessHung, Worker
from gpuconform.profile.plan import F, Plan, Row, S
from gpuconform.results.record import exit_code_of

MAX_REASON_LENGTH = 500

_worker_plan: Plan[Any, Any]
"""A worker process keeps its copy of the plan here."""


def pending_rows(plan: Plan[S, F]) -> dict[S, Row[F]]:
    """Return a "not run" row for each step, which `run_steps` replaces."""
    steps = (step for device in plan.devices for step in plan.steps(device))
    return dict.fromkeys(steps, Row(None, Verdict.NOT_RUN, "the command ended first"))


def run_steps(plan: Plan[S, F], device: Device, rows: dict[S, Row[F]], announce: Callable[[S], None]) -> None:
    """Replace each of the device's rows as its step ends. A subject that ends the worker gets no more steps."""
    fatal_steps: dict[str, S] = {}
    with Worker(partial(_start, plan, device)) as worker:
        for step in plan.steps(device):
            if step.subject in fatal_steps:
                rows[step] = Row(None, Verdict.NOT_RUN, f"the process had ended at {fatal_steps[step.subject]}")
                continue
            announce(step)
            try:
                rows[step], can_go_on = worker.call(_measure, step, device, limit_s=plan.limit_s)
            except ProcessHung as error:
                rows[step], can_go_on = Row(None, Verdict.FAILED, f"hang: {error}"), False
            except ProcessCrashed as error:
                reason = f"crash: the process ended with status {error.status}"
                rows[step], can_go_on = Row(None, Verdict.FAILED, reason), False
            if not can_go_on:
                fatal_steps[step.subject] = step
                worker.close()


def require_complete(plan: Plan[S, F], rows: Mapping[S, Row[F]]) -> None:
    """End the command with the exit code of the rows' verdicts, unless that is 0."""
    exit_code = exit_code_of(row.verdict for row in rows.values())
    if exit_code not in (ExitCode.CONFORMS, ExitCode.NOTHING_CHECKED):
        raise FatalError("not everything gave a figure; the last lines of the output say why", exit_code)
    if not any(row.verdict is Verdict.CONFORMS and step.subject not in plan.peers for step, row in rows.items()):
        raise FatalError("no subject could be timed; the last lines of the output say why", ExitCode.NOTHING_CHECKED)


def _start(plan: Plan[S, F], device: Device) -> None:
    global _worker_plan
    _worker_plan = plan
    plan.start(device)


def _measure(step: S, device: Device) -> tuple[Row[Any], bool]:
    """Return the step's row, and whether this process can go on."""
    can_go_on = True
    try:
        return _worker_plan.measure(step, device), True
    except CheckSkipped as error:
        verdict, reason = error.verdict, str(error).removeprefix(f"{step.subject}: ")
    except FatalError as error:
        verdict, reason = Verdict.UNFIT if error.exit_code == ExitCode.UNFIT else Verdict.FAILED, str(error)
    except Exception as error:
        verdict, reason = Verdict.FAILED, f"{type(error).__name__}: {error}"
        can_go_on = not (device.is_cuda and (isinstance(error, _worker_plan.fatal_errors) or context_is_lost()))
    return Row(None, verdict, reason[:MAX_REASON_LENGTH]), can_go_on
