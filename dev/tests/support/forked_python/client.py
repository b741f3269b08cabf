"""Stands for a fork of the server: passes signals on to it, and ends with its status."""

import json
import os
import signal
import socket
import sys
from pathlib import Path

address, *arguments = sys.argv[1:]
files = [int(path.name) for path in list(Path("/proc/self/fd").iterdir()) if path.exists()]
with socket.socket(socket.AF_UNIX) as server:
    server.connect(address)
    socket.send_fds(server, [b"."], files)
    server.sendall(json.dumps([arguments, dict(os.environ), str(Path.cwd()), files, os.getppid()]).encode() + b"\n")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: server.send(bytes([number])))
    status = int(server.recv(16))
if status < 0:
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
sys.exit(status)
