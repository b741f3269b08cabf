"""Fixtures of the self-tests, none of which needs a GPU."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import forked_python
import pytest
from hypothesis import settings

from gpuconform.device.discovery import Device, Hardware, cpu_device

ROOT = Path(__file__).parents[2]
# Several subprocesses run at once, and torch's idle threads would spin on the others' cores.
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "COLUMNS": "200", "OMP_NUM_THREADS": "1"}

# The same holds for pytest-xdist's workers, which import torch after this.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_configure():
    """A shell starts a background job with SIGINT ignored, and the runs that tests interrupt would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="module", autouse=True)
def _earlier_objects_frozen():
    """The tests of memory collect garbage often, and would each time scan all that other files have left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def cpu():
    return cpu_device()


@pytest.fixture(scope="session")
def h100():
    """The description of a GPU, for code that only looks at it."""
    return Device("cuda", Hardware("NVIDIA H100 80GB HBM3", None, 700), 0, "GPU-0", "sm_90")


@pytest.fixture(scope="session")
def forking_commands():
    with forked_python.serving(os.environ | NO_GPU) as folder:
        yield folder


@pytest.fixture
def python(tmp_path, request):
    """Runs Python in a subprocess that sees no GPU, by default in an empty folder."""
    fresh = request.node.get_closest_marker("fresh_python")
    program = sys.executable if fresh else request.getfixturevalue("forking_commands") / "python"

    def run(*arguments, cwd=tmp_path, input=None):
        command, piped = [program, *map(str, arguments)], {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.run(command, cwd=cwd, env=os.environ | NO_GPU, input=input, text=True, timeout=600, **piped)

    return run


@pytest.fixture
def cli(python):
    return lambda *arguments: python("-m", "gpuconform", *arguments)


@pytest.fixture
def small_suite(tmp_path, python):
    """Runs the real plugin and fixtures on the given tests."""

    def run(tests, *arguments):
        for name in ("conftest.py", "pytest.ini"):
            shutil.copy(ROOT / name, tmp_path)
        shutil.copytree(ROOT / "fixtures", tmp_path / "fixtures", dirs_exist_ok=True)
        (tmp_path / "tests").mkdir(exist_ok=True)
        header = """
            import os, pytest
            from gpuconform.core.finding import Finding
            from gpuconform.core.outcomes import *
            pytestmark = pytest.mark.workload("toy")
            def test_sound(check): check(Finding("sound", 0.25))
        """
        (tmp_path / "tests" / "test_toy.py").write_text(textwrap.dedent(header) + textwrap.dedent(tests))
        return python("-m", "pytest", "--out=out", *arguments)

    return run
