"""From a fresh clone to a verdict, with nothing but Python 3.11 or later.

    python3 bootstrap.py [pytest arguments]       install into .venv and run the suite: on the GPU, or else the CPU
    python3 bootstrap.py test [tox arguments]     run the project's own tests, which need no GPU

If the Python that runs this already has torch, that torch is the one under test, and it is left as it is.
"""

import sys

EXIT_INTERRUPTED, EXIT_BAD_INPUT, EXIT_UNFIT = 2, 4, 7

# An older Python gets this far as long as it can parse the file.
if sys.version_info < (3, 11):  # noqa: UP036
    print("bootstrap.py: Python 3.11 or later is needed", file=sys.stderr)
    sys.exit(EXIT_BAD_INPUT)

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import site
import subprocess
import sysconfig
import tomllib
import venv
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent
DEFAULT_TORCH = "torch==2.13.0"
DEFAULT_TORCH_CUDA = 13
MIN_TORCH = (2, 11)
OWN_TORCH = "a torch of its own"


class SetupError(Exception):
    """The machine cannot be set up; the message says what to do."""


class CallersTorch(NamedTuple):
    """The caller's torch. `cuda` is the major version of its CUDA, and None for any other build."""

    version: str
    cuda: int | None
    has_bindings: bool


def driver_cuda_major() -> int | None:
    """Returns the newest CUDA that the NVIDIA driver supports, or None without a driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    return version.value // 1000 if driver.cuDriverGetVersion(ctypes.byref(version)) == 0 else None


def callers_torch() -> CallersTorch | None:
    if importlib.util.find_spec("torch") is None:
        return None
    try:
        import torch

        version, cuda = str(torch.__version__), torch.version.cuda
    except Exception as error:
        raise SetupError(
            f"this Python's torch cannot be imported ({error!r}); mend it, or use another Python"
        ) from None
    has_bindings = any(importlib.metadata.distributions(name="cuda-bindings"))
    return CallersTorch(version, int(cuda.split(".")[0]) if cuda else None, has_bindings)


def requirements(driver_cuda: int | None, torch: CallersTorch | None) -> list[str]:
    """Lists what the suite needs beside the caller's torch.

    pip is never told of that torch. It would replace a build whose metadata it does not accept, and put back the
    libraries that torch's metadata pins, where the caller has chosen others to test.
    CuPy shares torch's CUDA libraries, so it follows torch's version of CUDA, which the driver must support.
    """
    cuda = torch.cuda if torch else DEFAULT_TORCH_CUDA
    named = f"torch {torch.version}" if torch else DEFAULT_TORCH
    if torch and tuple(map(int, re.findall(r"\d+", torch.version)[:2])) < MIN_TORCH:
        raise SetupError(f"this Python has {named}, and 2.11 or later is needed; upgrade it, or use another Python")
    if driver_cuda and cuda and driver_cuda < cuda:
        raise SetupError(
            f"the driver supports CUDA {driver_cuda}, but {named} needs {cuda}; "
            f"install a CUDA {driver_cuda} build of torch 2.11 or later into this Python, and run again"
        )
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    packages = [package for package in project["dependencies"] if not re.match(r"torch\b", package)]
    if driver_cuda and cuda:
        if f"cuda{cuda}" not in project["optional-dependencies"]:
            raise SetupError(f"{named} is built for CUDA {cuda}, and the suite supports CUDA 12 and 13")
        packages += project["optional-dependencies"][f"cuda{cuda}"]
        if torch and not torch.has_bindings:
            packages.append(f"cuda-bindings=={cuda}.*")
    return packages if torch else [DEFAULT_TORCH, *packages]


def site_packages(folder: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))


def create_venv(folder: Path, purpose: str) -> None:
    """Makes a virtual environment, unless it is there. One that serves another purpose is refused, and left intact."""
    record = folder / "bootstrap.purpose"
    before = record.read_text() if record.exists() else None
    if any(folder.glob("lib/*/site-packages/torch")):
        before = OWN_TORCH
    if before not in (None, purpose):
        raise SetupError(
            f"{folder} is set up for {before}, and not for {purpose}. "
            f"Delete it and run again, or keep to it: {folder}/bin/python {ROOT}/bootstrap.py"
        )
    if before and (folder / "bin" / "python").exists():
        return
    # venv would keep the links to another Python, which a setup that failed may have left.
    for stale in (*folder.glob("bin/python*"), *folder.glob("bootstrap.*")):
        stale.unlink()
    try:
        venv.create(folder, with_pip=True, symlinks=True)
    except subprocess.CalledProcessError:
        raise SetupError(f"{folder} got no pip; on Debian or Ubuntu: `sudo apt install python3-venv`") from None
    except (OSError, ValueError) as error:
        raise SetupError(f"{folder} cannot be made: {error}") from None
    record.write_text(purpose)


def inherit_packages(folder: Path) -> None:
    """Lets the environment see the caller's packages, behind its own.

    The standard library is left out, since pip hides all that a .pth file lists from a build.
    """
    bare = [sys.executable, "-I", "-S", "-c", "import sys; print(*sys.path, sep='\\n')"]
    left_out = {ROOT, *(Path(path).resolve() for path in subprocess.check_output(bare, text=True).splitlines())}
    paths = [path.absolute() for path in map(Path, sys.path) if path.exists() and path.resolve() not in left_out]
    # Their .pth files hold import hooks too, such as that of an editable torch.
    sites = [path for path in paths if str(path) in (*site.getsitepackages(), site.getusersitepackages())]
    lines = [*map(str, paths), *(f"import site; site.addsitedir({str(path)!a})" for path in sites)]
    (site_packages(folder) / "caller.pth").write_text("\n".join(lines) + "\n")


def pip(folder: Path, *arguments: str) -> None:
    print(f"Installing into {folder}: {' '.join(arguments)}", flush=True)
    if subprocess.run([folder / "bin" / "python", "-m", "pip", "install", *arguments], cwd=ROOT).returncode:
        raise SetupError(f"pip could not install into {folder}; its own message is above")


def install(folder: Path, packages: list[str], with_suite: bool = False) -> None:
    """Installs the packages, unless an earlier call did. A second run therefore needs no network."""
    stamp = folder / "bootstrap.stamp"
    wanted = {*packages, str(ROOT), hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()}
    if stamp.exists() and wanted <= set(stamp.read_text().splitlines()):
        return
    pip(folder, *packages)
    if with_suite:
        pip(folder, "--no-deps", "--editable", ".")
        if not (folder / "bin" / "pytest").exists():
            # The caller's pytest has met the requirement, but its script starts the caller's Python.
            pip(folder, "--no-deps", "--ignore-installed", f"pytest=={importlib.metadata.version('pytest')}")
    stamp.write_text("\n".join(sorted(wanted)))


def prepare_suite() -> Path:
    folder, torch = ROOT / ".venv", callers_torch()
    packages = requirements(driver_cuda_major(), torch)
    if Path(sys.prefix).resolve() != folder.resolve():
        if torch:
            build = f"CUDA {torch.cuda}" if torch.cuda else "no CUDA"
            create_venv(folder, f"the torch of {sys.prefix} (Python {sysconfig.get_python_version()}, {build})")
            inherit_packages(folder)
        else:
            create_venv(folder, OWN_TORCH)
    install(folder, packages, with_suite=True)
    return folder / "bin" / "python"


def prepare_tox() -> Path:
    folder = ROOT / ".tox" / "bootstrap"
    create_venv(folder, "tox")
    install(folder, ["tox>=4.21"])
    return folder / "bin" / "python"


def main(arguments: list[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return
    if arguments[:1] == ["test"]:
        command = [str(prepare_tox()), "-m", "tox", "run", *arguments[1:]]
        os.chdir(ROOT)
    else:
        command = [str(prepare_suite()), "-m", "gpuconform", "run", *arguments]
    # The command replaces this process, so that a signal reaches the run, which then still writes its results.
    os.execv(command[0], command)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except SetupError as error:
        print(f"bootstrap.py: {error}", file=sys.stderr)
        sys.exit(EXIT_UNFIT)
    except KeyboardInterrupt:
        print("bootstrap.py: interrupted", file=sys.stderr)
        sys.exit(EXIT_INTERRUPTED)
