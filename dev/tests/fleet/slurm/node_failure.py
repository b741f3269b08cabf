"""A pytest plugin that stands in for a node's failure: the job hangs, or is killed, before its first test."""

import os
import signal
import time

if os.environ.get("KILLED_NODE") == os.environ["SLURMD_NODENAME"]:
    os.kill(os.getpid(), signal.SIGKILL)
time.sleep(120)
