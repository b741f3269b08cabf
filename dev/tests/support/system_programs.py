"""The programs that some tests need and pip cannot install.

Where one is missing, its tests are skipped by its name. With REQUIRE_SYSTEM_PROGRAMS set, as in CI, they fail instead.
tox.ini puts a whole command under the same rule:

    python system_programs.py PROGRAM COMMAND...
"""

import functools
import os
import shutil
import sys
from pathlib import Path

import pytest

from gpuconform.device import vulkan

REQUIRED = "REQUIRE_SYSTEM_PROGRAMS"
SLURM_PATH = f"{os.environ['PATH']}:/usr/sbin"


def _on_path(*names):
    return next(filter(None, map(shutil.which, names)), None)


def _slurm():
    programs = [shutil.which(name, path=SLURM_PATH) for name in ("munged", "slurmctld", "slurmd", "sbatch", "setpriv")]
    return all(programs) and any(Path("/usr/lib").glob("*/libnss_wrapper.so"))


def _software_vulkan():
    try:
        return vulkan.software_adapter()
    except vulkan.NoVulkan:
        # pip installs wgpu, so its absence is an error and no reason to skip.
        import wgpu  # noqa: F401

        return None


PROGRAMS = {
    "g++": (functools.partial(_on_path, "g++"), "apt install g++"),
    "Vulkan": (_software_vulkan, "apt install libvulkan1 mesa-vulkan-drivers"),
    "Chromium": (
        functools.partial(_on_path, "chromium-headless-shell", "google-chrome", "chromium", "chromium-browser"),
        "apt install chromium-headless-shell fonts-dejavu-core",
    ),
    "Allure": (functools.partial(_on_path, "allure"), "npm install --global allure"),
    "promtool": (functools.partial(_on_path, "promtool"), "apt install prometheus, or promtool from Debian 13 on"),
    "Slurm": (_slurm, "apt install slurmctld slurmd slurm-client munge libnss-wrapper util-linux"),
}


def require(name):
    """Returns the program's path, or for Vulkan the software adapter. Without the program, the test ends here."""
    find, command = PROGRAMS[name]
    if found := find():
        return found
    problem = f"{name} is not installed (`{command}`)"
    if os.environ.get(REQUIRED):
        pytest.fail(f"{problem}, and {REQUIRED} is set", pytrace=False)
    pytest.skip(problem)


def software_adapter():
    return require("Vulkan")


def main(name, *command):
    try:
        require(name)
    except pytest.skip.Exception as skip:
        print(f"SKIPPED {Path(command[0]).name} {' '.join(command[1:])}: {skip}")
    except pytest.fail.Exception as failure:
        sys.exit(str(failure))
    else:
        os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
