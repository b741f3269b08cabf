"""Imports the slow packages once, and runs each client's command line in a fork."""

import atexit
import fcntl
import gc
import importlib
import json
import os
import re
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
import types
from contextlib import suppress
from pathlib import Path

LIBRARIES = ("torch", "pytest", "execnet", "click", "jinja2", "allure_commons")
OF_A_RUN = ("built_in", "runner.recorder", "runner.workers.controller", "fleet.summary", "testing.failing")
"""No plugin is among these, since pytest must be the one to import those."""


def preloaded():
    """Yields also what the conformance tests import."""
    yield from (*LIBRARIES, *(f"gpuconform.{name}" for name in OF_A_RUN))
    for path in sorted((Path(__file__).parents[4] / "tests").glob("*.py")):
        yield from re.findall(r"^from (gpuconform\S+) import", path.read_text(), flags=re.M)


def accept_in_a_fork(listener):
    """Returns a client's connection, in a new process. The server itself ends when its input is closed."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return client
        client.close()
    sys.exit()


def watch(pid, client):
    """Passes the client's signals on, kills the process if the client is killed, and reports its status."""

    def pass_signals():
        with suppress(OSError):
            while number := client.recv(1):
                os.kill(pid, number[0])
            os.kill(pid, signal.SIGKILL)

    threading.Thread(target=pass_signals).start()
    with suppress(BrokenPipeError):
        client.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def take_over(files, numbers):
    """Gives the client's files the numbers that they have there."""
    moved = [fcntl.fcntl(file, fcntl.F_DUPFD, max(files + numbers) + 1) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(moved, numbers, strict=True):
        os.dup2(file, number)
        os.close(file)
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        stream = os.fdopen(number, "w" if number else "r", errors=getattr(sys, name).errors, closefd=False)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    sys.stderr.reconfigure(line_buffering=True)


def run(arguments):
    """Does what Python would with this command line. Options other than -P, -B, -u, -m and -c are left to it."""
    flags = {argument for argument in arguments[:2] if argument in ("-P", "-B", "-u")}
    mode, *rest = arguments[len(flags) :]
    if mode.startswith("-") and mode not in ("-m", "-c"):
        os.execv(sys.orig_argv[0], [sys.orig_argv[0], *arguments])
    sys.dont_write_bytecode = "-B" in flags or bool(os.environ.get("PYTHONDONTWRITEBYTECODE"))
    sys.stdout.reconfigure(line_buffering="-u" in flags)
    if "-P" not in flags:
        sys.path.insert(0, {"-m": str(Path.cwd()), "-c": ""}.get(mode, str(Path(mode).resolve().parent)))
    sys.argv = [mode, *rest[mode.startswith("-") :]]
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    if mode == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif mode == "-c":
        exec(rest[0], vars(main))
    else:
        runpy.run_path(mode, run_name="__main__")


def end(status):
    """Exits as Python does, but without taking the modules apart, which is a third of a short run."""
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def python_path():
    return [str(Path(folder).absolute()) for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]


def main():
    for name in preloaded():
        importlib.import_module(name)
    # Scans for garbage would copy the shared pages.
    gc.freeze()
    client = accept_in_a_fork(socket.socket(fileno=int(sys.argv[1])))
    files = socket.recv_fds(client, 1, 64)[1]
    with client.makefile("rb") as request:
        arguments, environment, folder, numbers, parent = json.loads(request.readline())
    if pid := os.fork():
        watch(pid, client)
    client.close()
    take_over(files, numbers)
    installed = [entry for entry in sys.path if entry not in python_path()]
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:], sys.executable, tempfile.tempdir = python_path() + installed, sys.argv[2], None
    # The suite's processes end if their parent is not the one that started them.
    os.getppid = lambda: parent
    try:
        run(arguments)
    except SystemExit as stop:
        if not isinstance(stop.code, int):
            raise
        end(stop.code)
    end(0)


main()
