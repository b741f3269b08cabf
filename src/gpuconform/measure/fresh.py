"""Running a function in a process that has never touched a GPU.

Importing torch and transformers can take longer than the measurement, so such processes can be started
ahead, and import while other tests run.
"""

import contextlib
import importlib
import multiprocessing
import os
import pickle
import signal
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, TypeVar
from unittest.mock import patch

T = TypeVar("T")

MAX_POOLED = 12


class _Process:
    def __init__(self, modules: Sequence[str]) -> None:
        context, self.environment = multiprocessing.get_context("spawn"), dict(os.environ)
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, modules), daemon=True)
        self._process.start()
        theirs.close()

    def call(self, function: Callable[..., T], arguments: tuple[object, ...]) -> T:
        try:
            self._pipe.send((function, arguments))
            error, result = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            raise RuntimeError(
                f"the process of {getattr(function, '__name__', function)} died, status {self._process.exitcode}"
            ) from None
        finally:
            self.end()
        if error is not None:
            raise error
        value: T = result
        return value

    def end(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


_spares: list[_Process] = []


def in_fresh_process(function: Callable[..., T], *arguments: object) -> T:
    """The result or the exception of a module's function. The process has ended when this returns."""
    return (_spares.pop(0) if _spares else _Process(())).call(function, arguments)


def in_fresh_process_with(environment: Mapping[str, str | None], function: Callable[..., T], *arguments: object) -> T:
    """With these variables set, or for None unset. Libraries read them as they load, so a spare must have had them."""
    if _spares and all(_spares[0].environment.get(name) == value for name, value in environment.items()):
        return in_fresh_process(function, *arguments)
    with patch.dict(os.environ):
        for name, value in environment.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        process = _Process(())
    return process.call(function, arguments)


def pool_without_gpus(tasks: int) -> ProcessPoolExecutor:
    """For work on the host. Its processes see no GPU, so none can disturb NVML's readings with a context."""
    count = max(1, min(tasks, len(os.sched_getaffinity(0)) - 1, MAX_POOLED))
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), initializer=_hide_gpus)


def _hide_gpus() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def start_spares(count: int, modules: Sequence[str]) -> None:
    _spares.extend(_Process(modules) for _ in range(count))


def end_spares() -> None:
    while _spares:
        _spares.pop().end()


def _serve(pipe: Connection, modules: Sequence[str]) -> None:
    # Ctrl-C is the parent's to handle. Whatever fails to import here will do so again, and be reported, in the call.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for module in modules:
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    reply: tuple[Exception | None, Any]
    try:
        function, arguments = pipe.recv()
        reply = None, function(*arguments)
    except Exception as error:
        reply = portable(error), None
    with contextlib.suppress(BrokenPipeError):
        pipe.send(reply)


def portable(error: Exception) -> Exception:
    """A copy that can be sent to another process, and that keeps no frame alive."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(repr(error))
    copy.add_note("In a fresh process:\n" + "".join(traceback.format_exception(error)))
    return copy
