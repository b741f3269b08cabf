"""Running a function or a command in another process. Only `ranks` also starts any.

`Worker` calls functions in a new interpreter. `Pool` and `in_fresh_process` are made of workers.
`run_captured` and `run_child` run commands.
"""

import ctypes
import gc
import importlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, Pipe
from queue import LifoQueue
from typing import Any, Self, TypeVar

from gpuconform.device import host

T = TypeVar("T")

Variables = Mapping[str, str | None]
"""Changes to the environment. None unsets a variable."""

PARENT_VARIABLE = "GPUCONFORM_PARENT"
PR_SET_PDEATHSIG = 1
MAX_HOST_WORKERS = 12
REPEATED_SIGNAL_S = 2.0

EXIT_WAIT_S = 20
"""How long a process is given to end. xdist gives its own workers 10 s, and one stuck in the driver never ends."""


class ProcessHung(RuntimeError):
    """The process gave no answer within its time limit, and has been killed."""


class ProcessCrashed(RuntimeError):
    """The process ended during a call. A negative `status` is the signal that ended it."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Worker:
    """A new interpreter that calls module-level functions. After a crash or a hang, the next call starts another.

    Each new process runs `setup` first. An `isolated` one prints nothing and imports only what is installed, whereas
    others share this process's output and `sys.path`. A process ends at the latest with the thread that started it.
    It inherits the open files in `descriptors`.
    """

    def __init__(
        self,
        setup: Callable[[], object] | None = None,
        variables: Variables | None = None,
        isolated: bool = False,
        descriptors: Sequence[int] = (),
    ) -> None:
        merged = {**os.environ, **(variables or {})}
        self.environment = {name: value for name, value in merged.items() if value is not None}
        self._setup, self._isolated, self._descriptors = setup, isolated, descriptors
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def is_running(self) -> bool:
        return self._running is not None

    def start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        """Start the process if there is none, without waiting for `setup`."""
        if self._running is None:
            path = "" if self._isolated else f"import sys; sys.path[:] = {list(map(str, sys.path))!a}; "
            output, (ours, theirs) = subprocess.DEVNULL if self._isolated else None, Pipe()
            with theirs:
                process = subprocess.Popen(
                    # -P keeps the current folder off sys.path.
                    [sys.executable, "-P", "-c", f"{path}from {__name__} import _serve; _serve({theirs.fileno()})"],
                    env=as_child(self.environment),
                    pass_fds=[theirs.fileno(), *self._descriptors],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                )
            self._running = process, ours
            # If it has died already, the first call reports that.
            with suppress(OSError):
                ours.send(self._setup)
        return self._running

    def call(self, function: Callable[..., T], *arguments: object, limit_s: float | None = None) -> T:
        """Return the function's result, or raise its exception, ProcessCrashed or ProcessHung."""
        process, pipe = self.start()
        try:
            pipe.send((function, arguments))
            if not pipe.poll(limit_s):
                raise ProcessHung(f"no answer in {limit_s:g} s")
            error, result = pipe.recv()
        except (EOFError, OSError):
            # Its pipe closes a moment before it has a status, which killing it now could replace.
            with suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_WAIT_S)
            self.close()
            name, status = getattr(function, "__name__", function), process.returncode
            raise ProcessCrashed(f"the process of {name} died, status {status}", status) from None
        except BaseException:
            # A late answer must not be taken for that of the next call.
            self.close()
            raise
        if error is not None:
            raise error
        value: T = result
        return value

    def kill(self) -> None:
        """Make a call that another thread waits for end as a crash."""
        if running := self._running:
            running[0].kill()

    def close(self) -> None:
        """Kill the process, and wait until it has ended and so released its GPU."""
        if self._running:
            (process, pipe), self._running = self._running, None
            process.kill()
            with pipe, suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_WAIT_S)


def _serve(descriptor: int) -> None:
    """The main loop of a worker's process."""
    # Ctrl-C is the parent's to handle.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    follow_parent()
    os.set_inheritable(descriptor, False)
    pipe = Connection(descriptor)
    if setup := pipe.recv():
        setup()
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send_bytes(reply_to(pipe.recv_bytes()))


def reply_to(request: bytes) -> bytes:
    try:
        function, arguments = pickle.loads(request)
        return pickle.dumps((None, function(*arguments)))
    except Exception as error:
        return pickle.dumps((portable(error), None))


def portable(error: Exception) -> Exception:
    """Return a copy of the exception that can be sent to another process, and that keeps no frame alive."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(repr(error))
    copy.add_note("In a fresh process:\n" + "".join(traceback.format_exception(error)))
    return copy


class Pool(ThreadPoolExecutor):
    """An executor of up to `count` workers, in which a crash costs only the task that caused it.

    Leaving its `with` block waits for all tasks. Leaving it by an exception, such as Ctrl-C, kills them.
    """

    def __init__(
        self, count: int, setup: Callable[[], object] | None = None, variables: Variables | None = None
    ) -> None:
        super().__init__(count)
        self._workers = [Worker(setup, variables) for _ in range(count)]
        self._idle: LifoQueue[Worker] = LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        return super().submit(self._call, partial(function, **keywords) if keywords else function, *arguments)

    def _call(self, function: Callable[..., T], *arguments: object) -> T:
        worker = self._idle.get()
        try:
            return worker.call(function, *arguments)
        finally:
            self._idle.put(worker)

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        try:
            self.shutdown(wait=kind is None, cancel_futures=kind is not None)
        finally:
            self.abandon()

    def abandon(self) -> None:
        """End all processes without waiting for their tasks."""
        self.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.kill()
        self.shutdown()
        for worker in self._workers:
            worker.close()


def pool_without_gpus(tasks: int) -> Pool:
    """Return a pool for host work. Its processes see no GPU, so none can disturb NVML's readings with a context."""
    count = max(1, min(tasks, host.cores() - 1, MAX_HOST_WORKERS))
    return Pool(count, variables={"CUDA_VISIBLE_DEVICES": ""})


_spares: list[tuple[Variables, Worker]] = []


def in_fresh_process(function: Callable[..., T], *arguments: object) -> T:
    """Call a function in a process that has never touched a GPU, and that has ended when this returns."""
    return in_fresh_process_with({}, function, *arguments)


def in_fresh_process_with(variables: Variables, function: Callable[..., T], *arguments: object) -> T:
    """Do the same with these variables. Libraries read them as they load, so a spare must have started with them."""
    fitting = [index for index, (started_with, _) in enumerate(_spares) if started_with == variables]
    with _spares.pop(fitting[0])[1] if fitting else Worker(variables=variables) as worker:
        return worker.call(function, *arguments)


def start_spares(variables_of_each: Sequence[Variables], modules: Sequence[str]) -> None:
    """Start fresh processes ahead of need, since importing `modules` can take longer than a measurement."""
    for variables in variables_of_each:
        _spares.append((variables, worker := Worker(partial(preload, modules), variables)))
        worker.start()


def end_spares() -> None:
    while _spares:
        _spares.pop()[1].close()


def preload(modules: Sequence[str]) -> None:
    for module in modules:
        # An import that fails here fails again in the call, which reports it.
        with suppress(Exception):
            importlib.import_module(module)
    freeze_objects()


def freeze_objects() -> None:
    """A meter of memory collects garbage often, and would scan all modules and tests that exist by now each time."""
    gc.collect()
    gc.freeze()


@dataclass(frozen=True)
class CommandResult:
    status: int
    stdout: str
    stderr: str

    @property
    def last_line(self) -> str:
        return (self.stderr.strip() or self.stdout.strip()).rpartition("\n")[2]


def run_captured(
    command: Sequence[str], environment: Mapping[str, str], stdin: str = "", limit_s: float | None = None
) -> CommandResult:
    """Run a command without a shell. Raises OSError if it cannot be started, and ProcessHung at the limit."""
    try:
        done = subprocess.run(command, input=os.fsencode(stdin), capture_output=True, env=environment, timeout=limit_s)
    except subprocess.TimeoutExpired:
        raise ProcessHung(f"no answer in {limit_s:g} s") from None
    return CommandResult(done.returncode, done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace"))


def run_child(command: Sequence[str]) -> int:
    """Run a command that shares our output, and return its status. An interruption ends it and all its workers."""
    # In a session of its own it gets one signal, from here. A second would cut its clean-up short.
    with subprocess.Popen(command, env=as_child(os.environ), stdin=subprocess.DEVNULL, start_new_session=True) as child:
        try:
            return child.wait()
        finally:
            with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                child.terminate()
                child.wait(EXIT_WAIT_S)
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def as_child(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment for a process of ours that must end with this one, even if this one is killed."""
    return {**environment, PARENT_VARIABLE: str(os.getpid())}


def follow_parent() -> None:
    """If this process was started `as_child`, have Linux send it SIGTERM when its parent dies."""
    if parent := os.environ.pop(PARENT_VARIABLE, None):
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))
        if str(os.getppid()) != parent:
            signal.raise_signal(signal.SIGTERM)


def describe_exit(ended: os.waitid_result) -> str:
    if ended.si_code == os.CLD_EXITED:
        return f"exited with status {ended.si_status}"
    hint = ", as when the host is out of memory" if ended.si_status == signal.SIGKILL else ""
    return f"was ended by {signal.Signals(ended.si_status).name}{hint}"


@contextmanager
def interrupted_by_termination() -> Iterator[None]:
    """Treat SIGTERM, with which CI cancels a job, and the SIGHUP of a lost terminal as Ctrl-C.

    `timeout` sends its signal twice. The second would cut the clean-up short, so one that follows at once is dropped.
    """
    quiet_until = 0.0

    def interrupt(*_: object) -> None:
        nonlocal quiet_until
        if time.monotonic() >= quiet_until:
            quiet_until = time.monotonic() + REPEATED_SIGNAL_S
            raise KeyboardInterrupt

    numbers = [signal.SIGTERM, *(n for n in (signal.SIGHUP, signal.SIGINT) if signal.getsignal(n) != signal.SIG_IGN)]
    in_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, interrupt) for number in numbers if in_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
