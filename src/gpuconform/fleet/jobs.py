"""Running one Slurm job on each node: submitting, waiting within limits, and reporting how each job went wrong."""

import contextlib
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from gpuconform.core.files import make_folder
from gpuconform.core.outcomes import ExitCode, FatalError, escaped
from gpuconform.device.discovery import ALL_HIDDEN, NO_CARD, WRONG_TORCH
from gpuconform.fleet import slurm
from gpuconform.fleet.findings import FleetFinding, Topic
from gpuconform.fleet.hostlist import NodeNames
from gpuconform.fleet.request import LOG_NAME, Request
from gpuconform.fleet.slurm import Node, SlurmError
from gpuconform.results.record import FILE_NAME

MIN_POLL_S, MAX_POLL_S = 0.25, 15.0
SHARED_FOLDER_LAG_S = 60.0
"""NFS may hide another machine's new file for this long."""

WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD")
FORGOTTEN, UNKNOWN = "FORGOTTEN", "UNKNOWN"
ENDED_BY_ITSELF = ("COMPLETED", "FAILED", FORGOTTEN)
ENDED_BY_NODE = ("NODE_FAIL", "BOOT_FAIL", "TIMEOUT")
ENDED_BY_OTHERS = ("CANCELLED", "PREEMPTED", "DEADLINE", "REVOKED", "OUT_OF_MEMORY")


@dataclass
class _Job:
    node: Node
    id: str
    folder: Path
    submitted: float
    started: float | None = None
    ended: float | None = None


def chosen_nodes(names: Sequence[str], partition: str | None) -> list[Node]:
    slurm.require_slurm()
    known, where = slurm.list_nodes(partition), f" in partition {escaped(partition)}" if partition else ""
    names = list(dict.fromkeys(map(NodeNames(known).spelling_of, names)))
    if unknown := [name for name in names if name not in known]:
        raise FatalError(f"Slurm lists no node {', '.join(unknown[:5])}{' and more' * (len(unknown) > 5)}{where}")
    if not known:
        raise FatalError(f"Slurm lists no node{where}")
    return [known[name] for name in names or known]


class Screening:
    """The jobs of one `fleet run`. Their name and `folder` are unique, so no others are cancelled or merged."""

    def __init__(self, request: Request, echo: Callable[[str], None]) -> None:
        token = f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{secrets.token_hex(4)}"
        self.name, self.folder = f"gpuconform-{token}", request.out.absolute() / token
        self.findings: list[FleetFinding] = []
        self.exit_codes: dict[str, int] = {}
        self._request, self._echo = request, echo
        self._timed_out: set[str | None] = set()
        self._jobs: list[_Job] = []

    def run(self, nodes: Sequence[Node]) -> None:
        make_folder(self.folder)
        try:
            self._submit(nodes)
            sent = len(self._jobs)
            self._wait()
        except BaseException:
            # Cancelling by name also finds a job whose id sbatch had no time to give.
            self._cancel()
            raise
        if len(self._timed_out) == sent > 1:
            self.findings = [_blame_time_limit(one) if one.node in self._timed_out else one for one in self.findings]

    def _submit(self, nodes: Sequence[Node]) -> None:
        refusals = []
        for node in nodes:
            if not node.in_service:
                self._add_finding(node, f"no job was sent: Slurm has the node as {node.state}", at_fault=True)
                continue
            make_folder(folder := self.folder / node.name)
            try:
                job = slurm.submit(self._request.options(node, self.name, folder), self._request.script(folder))
                self._jobs.append(_Job(node, job, folder, time.monotonic()))
            except SlurmError as error:
                refusals.append(error)
                self._add_finding(node, f"no job was sent: {error}", at_fault=False)
        if refusals and not self._jobs:
            raise FatalError(f"Slurm took no job: {refusals[0]}")
        self._echo(escaped(f"Jobs sent: {len(self._jobs):,}, named {self.name}, with results in {self.folder}"))

    def _wait(self) -> None:
        began, last_progress = time.monotonic(), ""
        while self._jobs:
            time.sleep(min(MAX_POLL_S, max(MIN_POLL_S, (time.monotonic() - began) / 20)))
            try:
                states, absent = slurm.job_states(self.name), (FORGOTTEN, "")
            except SlurmError as error:
                states, absent = {}, (UNKNOWN, str(error))
            late: list[tuple[_Job, str, str]] = []
            for job in list(self._jobs):
                state, reason = states.get(job.id, absent)
                if state in (*ENDED_BY_ITSELF, *ENDED_BY_NODE, *ENDED_BY_OTHERS):
                    self._end(job, state)
                elif self._is_late(job, state):
                    late.append((job, state, reason))
            if late:
                self._give_up(late)
            running = sum(job.started is not None for job in self._jobs)
            progress = f"{running:,} running, {len(self._jobs) - running:,} waiting"
            if progress != last_progress and self._jobs:
                self._echo(last_progress := progress)

    def _is_late(self, job: _Job, state: str) -> bool:
        if job.started is None and state not in (*WAITING, UNKNOWN):
            job.started = time.monotonic()
        if job.started is None:
            return time.monotonic() > job.submitted + self._request.queue_limit_s
        return time.monotonic() > job.started + self._request.time_limit_s

    def _give_up(self, late: Sequence[tuple[_Job, str, str]]) -> None:
        """Cancel late jobs without waiting for them to end, which on a dead node they may never do."""
        self._cancel([job.id for job, _, _ in late])
        nodes: dict[str, Node] = {}
        with contextlib.suppress(SlurmError):
            nodes = slurm.list_nodes(None)
        for job, state, reason in late:
            self._jobs.remove(job)
            node = nodes.get(job.node.name, job.node)
            if state == UNKNOWN:
                self._add_finding(node, f"job {job.id} was given up: {reason}", at_fault=False)
            elif job.started is None:
                message = f"job {job.id} did not start within {self._request.queue_limit_s:g} s ({reason})"
                self._add_finding(node, f"{message}; the node is {node.state}", at_fault=not node.in_service)
            else:
                message = f"job {job.id} timed out: it was still {state} after {self._request.time_limit_s:g} s"
                self._add_finding(node, message, at_fault=True)
                self._timed_out.add(node.name)

    def _end(self, job: _Job, state: str) -> None:
        job.ended = job.ended or time.monotonic()
        has_results = (job.folder / FILE_NAME).exists()
        ending = slurm.exit_of(job.id) if state == "FAILED" else None
        code, signal = ending or (0, 0)
        expects_results = state == "COMPLETED" or code in (ExitCode.FAILED, ExitCode.NOT_JUDGED)
        if expects_results and not has_results and time.monotonic() < job.ended + SHARED_FOLDER_LAG_S:
            return
        self._jobs.remove(job)
        self.exit_codes[job.node.name] = code
        if state == "TIMEOUT":
            self._timed_out.add(job.node.name)
        if state not in ENDED_BY_ITSELF:
            self._add_finding(job.node, f"job {job.id} ended as {state}", at_fault=state in ENDED_BY_NODE)
        elif not (job.folder / LOG_NAME).exists():
            self._add_finding(job.node, f"job {job.id} left not even a log: is the folder shared with the node?", False)
        elif signal:
            self._add_finding(job.node, f"job {job.id} was killed by signal {signal}", at_fault=True)
        elif not has_results:
            # Selecting no tests gives the same code as having no GPU, and a bad torch is shared by every node.
            log = _tail(job.folder / LOG_NAME)
            lost_gpus = code == ExitCode.NOTHING_CHECKED and job.node.gpus > 0 and (NO_CARD in log or ALL_HIDDEN in log)
            message = f"job {job.id} left no results" + (f", and ended with exit code {code}" if ending else "")
            at_fault = lost_gpus or (code == ExitCode.UNFIT and WRONG_TORCH not in log)
            self._add_finding(job.node, f"{message}; its log ends: {_last_line(log)}", at_fault)

    def _add_finding(self, node: Node, message: str, at_fault: bool) -> None:
        """Record how a job went wrong. A node that was only busy, or that got a bad command, is not `at_fault`."""
        folder = self.folder / node.name
        topic: Topic = "run" if (folder / FILE_NAME).exists() else "missing"
        log = str(folder / LOG_NAME) if (folder / LOG_NAME).exists() else None
        exit_code = ExitCode.UNFIT if at_fault else ExitCode.NOT_JUDGED
        self.findings.append(FleetFinding(topic, exit_code, node.name, message, at_fault, path=log))

    def _cancel(self, jobs: Sequence[str] = ()) -> None:
        try:
            slurm.cancel(self.name, jobs)
        except SlurmError as error:
            self._echo(f"Jobs may be left ({error}). Cancel them with: scancel --name={self.name}")


def _blame_time_limit(timeout: FleetFinding) -> FleetFinding:
    """Blame the time limit and not the node, since every job timed out."""
    message = f"{timeout.message}, as did every job; raise --time-limit"
    return replace(timeout, exit_code=ExitCode.NOT_JUDGED, message=message, drain=False)


def _tail(log: Path) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 2000))
            return file.read().decode(errors="replace")
    except OSError as error:
        return f"({error.strerror})"


def _last_line(log: str) -> str:
    # pytest follows an error in the arguments with its own settings, indented.
    return next((line[:300] for line in reversed(log.strip().splitlines()) if line[:1].strip()), "(nothing)")
