"""From a fresh clone to a verdict, with nothing but Python 3.11 or later.

    python3 bootstrap.py [pytest arguments]       install into .venv and run the suite: on the GPU, or else the CPU
    python3 bootstrap.py test [tox arguments]     run the project's own tests, which need no GPU

If the Python that runs this already has torch, that torch is the one under test, and it is left as it is.
"""

from __future__ import annotations

import ctypes
import hashlib
import importlib.util
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
DEFAULT_TORCH = "torch==2.13.0"
DEFAULT_TORCH_CUDA = 13
OLDEST_TORCH = (2, 11)
EXIT_BAD_INPUT, EXIT_UNFIT = 4, 7


class Refusal(Exception):
    """The machine cannot be set up; the message says what to do."""


def driver_cuda_major() -> int | None:
    """The newest CUDA that the NVIDIA driver supports, or None without a driver."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    return version.value // 1000 if driver.cuDriverGetVersion(ctypes.byref(version)) == 0 else None


def callers_torch() -> tuple[str, int | None] | None:
    """The version of this Python's torch and the major version of its CUDA, if it has torch."""
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    return str(torch.__version__), int(torch.version.cuda.split(".")[0]) if torch.version.cuda else None


def requirements(driver_cuda: int | None, torch: tuple[str, int | None] | None) -> list[str]:
    """CuPy shares torch's CUDA libraries, so it follows torch's version of CUDA, which the driver must support."""
    version, torch_cuda = torch or (None, DEFAULT_TORCH_CUDA)
    if version and tuple(map(int, version.split(".")[:2])) < OLDEST_TORCH:
        raise Refusal(
            f"this Python has torch {version}, and 2.11 or later is needed; upgrade it, or use another Python"
        )
    if driver_cuda and torch_cuda and driver_cuda < torch_cuda:
        raise Refusal(
            f"the driver supports CUDA {driver_cuda}, but {f'torch {version}' if version else DEFAULT_TORCH} needs "
            f"{torch_cuda}; install a CUDA {driver_cuda} build of torch 2.11 or later into this Python, and run again"
        )
    extra = f"[cuda{torch_cuda}]" if driver_cuda and torch_cuda else ""
    return [f"torch=={version}" if version else DEFAULT_TORCH, "--editable", f".{extra}"]


def environment(folder: Path, packages: list[str], inherit: bool = False) -> Path:
    """The Python of a virtual environment with these packages. With `inherit`, it sees the caller's as well."""
    paths = sysconfig.get_paths("venv", vars={"base": str(folder), "platbase": str(folder)})
    python, stamp = Path(paths["scripts"], "python.exe" if os.name == "nt" else "python"), folder / "bootstrap.stamp"
    if Path(sys.prefix).resolve() != folder and not python.exists():
        venv.create(folder, with_pip=True, symlinks=os.name != "nt")
    if inherit and Path(sys.prefix).resolve() != folder:
        inherited = [path for path in sys.path if path and Path(path).is_dir() and Path(path).resolve() != ROOT]
        Path(paths["purelib"], "caller.pth").write_text("\n".join(inherited) + "\n")
    wanted = hashlib.sha256(repr(packages).encode() + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing into {folder}: {' '.join(packages)}", flush=True)
        if subprocess.run([python, "-m", "pip", "install", *packages], cwd=ROOT).returncode:
            raise Refusal(f"pip could not install into {folder}; its own message is above")
        stamp.write_text(wanted)
    return python


def main(arguments: list[str]) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return 0
    if arguments[:1] == ["test"]:
        python = environment(ROOT / ".tox" / "bootstrap", ["tox>=4.21"])
        return subprocess.run([python, "-m", "tox", "run", *arguments[1:]], cwd=ROOT).returncode
    torch = callers_torch()
    python = environment(ROOT / ".venv", requirements(driver_cuda_major(), torch), inherit=torch is not None)
    return subprocess.run([python, "-m", "gpuconform", "run", *arguments]).returncode


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        print("bootstrap.py: Python 3.11 or later is needed", file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT)
    try:
        sys.exit(main(sys.argv[1:]))
    except Refusal as refusal:
        print(f"bootstrap.py: {refusal}", file=sys.stderr)
        sys.exit(EXIT_UNFIT)
