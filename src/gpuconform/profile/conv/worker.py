"""The process in which a profile is timed. A subject that crashes, hangs or spoils the GPU's context ends only that."""

import multiprocessing
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from gpuconform.core.outcomes import CheckSkipped, Verdict
from gpuconform.device.discovery import Device
from gpuconform.device.errors import context_is_lost
from gpuconform.operators.conv2d.case import ConvCase
from gpuconform.operators.subjects import registered
from gpuconform.profile.conv import peers
from gpuconform.profile.conv.figures import Figures
from gpuconform.profile.conv.timing import NotCapturable, Stopwatch, WrongAnswer

MAX_WAIT_S = 120
"""For each run of one subject on one layer."""

MAX_REASON_LENGTH = 500


class Worker:
    """`load` registers the subjects in each new process. A contender that has ended one is not tried again."""

    def __init__(self, load: Callable[[], None], device: Device, runs: int) -> None:
        self._arguments, self._wait_s = (load, device, runs), MAX_WAIT_S * runs
        self._running: tuple[BaseProcess, Connection] | None = None
        self._retired: dict[str, str] = {}

    def figures(self, contender: str, case: ConvCase) -> Figures:
        if contender in self._retired:
            return Figures(Verdict.NOT_RUN, f"it ended the process on {self._retired[contender]}")
        figures, usable = self._ask(contender, case)
        if not usable:
            self._retired[contender] = case.id
            self.close()
        return figures

    def close(self) -> None:
        if self._running:
            (process, pipe), self._running = self._running, None
            process.kill()
            process.join()
            pipe.close()

    def _ask(self, contender: str, case: ConvCase) -> tuple[Figures, bool]:
        process, pipe = self._running = self._running or self._start()
        try:
            pipe.send((contender, case))
            if not pipe.poll(self._wait_s):
                return Figures(Verdict.FAILED, f"hang: no answer in {self._wait_s} s"), False
            answer: tuple[Figures, bool] = pipe.recv()
        except (EOFError, OSError):
            process.join(self._wait_s)
            return Figures(Verdict.FAILED, f"crash: the process ended with status {process.exitcode}"), False
        return answer

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, *self._arguments))
        process.start()
        theirs.close()
        return process, ours


def attempt(contender: str, case: ConvCase, device: Device, runs: int) -> tuple[Figures, bool]:
    """Also says whether this process can go on."""
    stopwatch, subjects = Stopwatch(device, runs), registered("conv", device.kind)
    try:
        if contender == peers.FORCED:
            return stopwatch.fastest(peers.forced_algorithms(), case), True
        known = subjects + [peers.peer_of(subject, device) for subject in subjects]
        return stopwatch.figures(next(subject for subject in known if subject.id == contender), case), True
    except CheckSkipped as reason:
        return Figures(reason.verdict, str(reason).removeprefix(f"{contender}: ")[:MAX_REASON_LENGTH]), True
    except Exception as error:
        kind = "" if isinstance(error, WrongAnswer | NotCapturable) else f"{type(error).__name__}: "
        spoiled = isinstance(error, NotCapturable) or (device.is_gpu and context_is_lost())
        return Figures(Verdict.FAILED, f"{kind}{error}"[:MAX_REASON_LENGTH]), not spoiled


def _serve(pipe: Connection, load: Callable[[], None], device: Device, runs: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    peers.autotune()
    load()
    with suppress(EOFError, BrokenPipeError):
        while True:
            contender, case = pipe.recv()
            pipe.send(attempt(contender, case, device, runs))
