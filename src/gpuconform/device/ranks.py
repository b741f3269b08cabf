"""Processes that work in step, as those of torch.distributed do, and finding the one that stops the others.

One fresh interpreter imports the libraries and forks the ranks. They end with it, and it ends with its parent.
"""

import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe, wait
from queue import SimpleQueue
from typing import Any, Literal, NamedTuple, Self, TypeVar

from gpuconform.device.processes import (
    EXIT_WAIT_S,
    PR_SET_PDEATHSIG,
    ProcessCrashed,
    ProcessHung,
    Variables,
    Worker,
    describe_exit,
    preload,
    reply_to,
)

T = TypeVar("T")

GRACE_S = 1.0
"""How long the others are heard after one rank's error, which may only be the echo of another's death."""

PROGRESS_REQUEST = b""
PROGRESS_WAIT_S = 2.0


class Progress(NamedTuple):
    """How many steps of the present call a rank has begun, and a description of the last."""

    steps: int = 0
    activity: str = "waiting for the call"


class RanksFailed(RuntimeError):
    """A call did not end on every rank. `causes` describes the ranks at fault, and not those that waited for them."""

    def __init__(self, kind: Literal["died", "raised", "hung", "stalled"], causes: Mapping[int, str]) -> None:
        super().__init__("; ".join(f"rank {rank} {cause}" for rank, cause in causes.items()))
        self.kind, self.causes = kind, dict(causes)


class Ranks:
    """`count` processes that have imported `modules`, none of which may start CUDA. They end with the `with` block."""

    def __init__(self, count: int, modules: Sequence[str], variables: Variables, limit_s: float) -> None:
        self._pipes, theirs = map(list, zip(*(Pipe() for _ in range(count)), strict=True))
        descriptors = [pipe.fileno() for pipe in theirs]
        self._parent = Worker(variables=variables, descriptors=descriptors)
        self.pids: list[int] = []
        try:
            self.pids = self._parent.call(_fork, descriptors, modules, limit_s=limit_s)
        except BaseException:
            self.close()
            raise
        finally:
            for pipe in theirs:
                pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def call(self, function: Callable[..., T], *arguments: object, on: Sequence[int], limit_s: float) -> dict[int, T]:
        """Call `function(rank, *arguments)` on these ranks at once. RanksFailed or Ctrl-C ends all ranks."""
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for rank in on:
                # If it has died, waiting for its answer reports that.
                with suppress(OSError):
                    self._pipes[rank].send((function, (rank, *arguments)))
            answers = self._gather(on, limit_s)
            if errors := {rank: error for rank, (error, _) in answers.items() if error}:
                causes = {rank: f"raised {type(error).__name__}: {error}" for rank, error in errors.items()}
                raise RanksFailed("raised", causes) from next(iter(errors.values()))
            if silent := [rank for rank in on if rank not in answers]:
                raise self._hang_among(silent, limit_s)
            on_failure.pop_all()
        return {rank: answers[rank][1] for rank in on}

    def close(self) -> None:
        """Kill the ranks, and wait until they have ended and so released their GPUs."""
        try:
            if self._parent.is_running:
                with suppress(ProcessCrashed, ProcessHung):
                    self._parent.call(_kill, self.pids, limit_s=EXIT_WAIT_S)
        finally:
            self._parent.close()
            for pipe in self._pipes:
                pipe.close()

    def _gather(self, ranks: Sequence[int], limit_s: float) -> dict[int, tuple[Exception | None, Any]]:
        """Return the answers that come in time, in the order of their arrival. Raise if any rank has died."""
        answers: dict[int, tuple[Exception | None, Any]] = {}
        deadline = time.monotonic() + limit_s
        while len(answers) < len(ranks) and (ready := wait(self._pipes, max(0, deadline - time.monotonic()))):
            dead = []
            for rank in map(self._pipes.index, ready):
                try:
                    answers[rank] = self._pipes[rank].recv()
                except (EOFError, OSError):
                    dead.append(rank)
            if dead:
                raise RanksFailed("died", {rank: self._describe_death(rank) for rank in dead})
            if any(error for error, _ in answers.values()):
                deadline = min(deadline, time.monotonic() + GRACE_S)
        return answers

    def _hang_among(self, silent: Sequence[int], limit_s: float) -> RanksFailed:
        """Blame the ranks that are frozen, or else those that are furthest behind. If none is behind, all stalled."""
        for rank in silent:
            with suppress(OSError):
                self._pipes[rank].send_bytes(PROGRESS_REQUEST)
        answers, hung = self._gather(silent, PROGRESS_WAIT_S), f"gave no answer in {limit_s:g} s"
        if frozen := [rank for rank in silent if rank not in answers]:
            return RanksFailed("hung", dict.fromkeys(frozen, f"{hung}, and its process is frozen"))
        # A rank that has finished just now sends its result first.
        reached = {rank: one for rank, (_, one) in sorted(answers.items()) if isinstance(one, Progress)}
        reached = reached or dict.fromkeys(silent, Progress(activity="finishing"))
        last = {
            rank: f"{hung}, and was {one.activity}" for rank, one in reached.items() if one == min(reached.values())
        }
        return RanksFailed("stalled" if len(last) == len(silent) > 1 else "hung", last)

    def _describe_death(self, rank: int) -> str:
        with suppress(ProcessCrashed, ProcessHung):
            if self._parent.is_running:
                return self._parent.call(_describe_exit, self.pids[rank], limit_s=EXIT_WAIT_S)
        return "died"


_progress = Progress()


def begin_step(activity: str) -> None:
    """In a rank, note what it does next. Ranks that wait for each other must go through the same steps."""
    global _progress
    _progress = Progress(_progress.steps + 1, activity)


def _fork(descriptors: Sequence[int], modules: Sequence[str]) -> list[int]:
    preload(modules)
    pids = []
    for position, descriptor in enumerate(descriptors):
        if not (pid := os.fork()):
            try:
                ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
                # A pipe shows its rank's death only if no other process holds that end.
                for other in descriptors[position + 1 :]:
                    os.close(other)
                os.set_inheritable(descriptor, False)
                _serve(Connection(descriptor))
            finally:
                os._exit(1)
        os.close(descriptor)
        pids.append(pid)
    return pids


def _serve(pipe: Connection) -> None:
    """The main loop of a rank. A thread of its own reads the pipe, so that it answers while a call is stuck."""
    global _progress
    calls: SimpleQueue[bytes] = SimpleQueue()
    sending = threading.Lock()

    def listen() -> None:
        try:
            while True:
                if (request := pipe.recv_bytes()) != PROGRESS_REQUEST:
                    calls.put(request)
                    continue
                with sending:
                    pipe.send((None, _progress))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        _progress = Progress()
        reply = reply_to(calls.get())
        with sending:
            pipe.send_bytes(reply)


def _describe_exit(pid: int) -> str:
    """Leave the process unreaped, so that its id cannot be another's by the time that `_kill` uses it."""
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    return describe_exit(ended) if ended else "died"


def _kill(pids: Sequence[int]) -> None:
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    for pid in pids:
        os.waitpid(pid, 0)
