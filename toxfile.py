"""Tells tox.ini which Python holds the stack to be judged."""

import importlib.util
import shutil
import sys

from tox.plugin import impl


@impl
def tox_add_core_config(core_conf, state):
    """The Python that runs tox, unless tox lives apart from torch, as under pipx: then the first on the PATH."""
    python = sys.executable if importlib.util.find_spec("torch") else shutil.which("python3") or sys.executable
    core_conf.add_constant("caller_python", "the Python whose torch is under test", python)
