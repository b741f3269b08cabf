"""A `python` command that skips the seconds of importing torch and the suite, by forking from a server that has.

The command hands its arguments, environment, folder and open files to the server, and ends as the fork does. It is the
fork's `sys.executable`, so workers and other children start the same way.
"""

import shlex
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).parent
COMMANDS = {"python": [], "pytest": ["-P", "-m", "pytest"], "gpuconform": ["-P", "-m", "gpuconform"]}


@contextmanager
def serving(environment):
    """Yields a folder that holds COMMANDS. What Python and torch read as they start comes from `environment`."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen()
        for name, arguments in COMMANDS.items():
            client = shlex.join([sys.executable, "-IS", str(HERE / "client.py"), f"{folder}/socket", *arguments])
            Path(folder, name).write_text(f'#!/bin/sh\nexec {client} "$@"\n')
            Path(folder, name).chmod(0o700)
        command = [sys.executable, "-P", HERE / "server.py", str(listener.fileno()), f"{folder}/python"]
        with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]):
            # If the server dies, clients must be refused and not left waiting.
            listener.close()
            yield Path(folder)
