"""Compiles the runtime and the kernels with g++, once for each text."""

import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path

from system_programs import require

from emulator.translate import for_the_host, with_plain_attributes
from gpuconform.device.cache import cache_dir

HERE = Path(__file__).parent
COMPILE = ("g++", "-std=c++17", "-march=native", "-fPIC", "-fno-strict-aliasing", "-w", f"-I{HERE}", "-xc++", "-")
# The sanitizers only insert calls before each access. The runtime answers them, in place of their own libraries.
INSTRUMENTED = ("-O1", "-fsanitize=thread,alignment", "--param=tsan-instrument-func-entry-exit=0", "-fno-math-errno")


@functools.cache
def runtime():
    library = _library('#include "runtime.cpp"', ("-O2", "-U_FORTIFY_SOURCE"), ())
    library.launch.restype = ctypes.c_char_p
    return library


@functools.cache
def load(source, capability):
    defines = ["-D__CUDA_ARCH__={}{}0".format(*capability)]
    defines += ["-D__CUDA_ARCH_FEAT_SM90_ALL"] if source.target == "sm_90a" else []
    expanded = _run([*COMPILE, "-E", "-P", *defines], with_plain_attributes(source.text))
    flags = (*INSTRUMENTED, "-fvisibility=hidden", f"-ffp-contract={'fast' if source.fuse else 'off'}")
    return _library(for_the_host(expanded), flags, ("-nostdlib", runtime()._name))


def _library(text, flags, linking):
    headers = [path.read_text() for path in sorted(HERE.iterdir()) if path.suffix in (".h", ".cpp")]
    key = hashlib.sha256(repr((text, flags, linking, headers, COMPILE, os.uname().nodename)).encode()).hexdigest()
    path = cache_dir() / f"emulated-{key[:32]}.so"
    if not path.exists():
        unlinked, linked = (path.with_suffix(f".{os.getpid()}.{kind}") for kind in ("o", "new"))
        _run([*COMPILE, *flags, "-c", "-o", unlinked], text)
        _run(["g++", "-shared", unlinked, *linking, "-o", linked])
        unlinked.unlink()
        linked.replace(path)
    return ctypes.CDLL(str(path))


def _run(command, text=""):
    require("g++")
    done = subprocess.run(command, input=text, text=True, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"g++ failed:\n{done.stderr[:4000]}")
    return done.stdout
