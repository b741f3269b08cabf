"""Compiling CUDA with NVRTC, which needs no GPU, and launching it on torch's current stream."""

import functools
import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpuconform.core.files import write_atomically
from gpuconform.core.outcomes import ExitCode, FatalError
from gpuconform.device import launching
from gpuconform.device.architectures import Architecture, architecture_of
from gpuconform.device.cache import RUN_FOLDER_VARIABLE, cache_dir

Argument = torch.Tensor | np.ndarray[Any, Any] | int | None

THREADS_PER_BLOCK = 256


@dataclass(frozen=True)
class Source:
    """One CUDA translation unit.

    Without `fuse`, the compiler forms no FMA. With a `target`, such as "sm_90a", it compiles for nothing else.
    """

    name: str
    text: str
    fuse: bool = True
    target: str | None = None

    def launch(
        self,
        kernel: str,
        blocks: int,
        threads: int,
        *arguments: Argument,
        device: torch.device | None = None,
        shared_bytes: int = 0,
        cluster: int = 1,
        overlap: bool = False,
    ) -> None:
        """Queue a kernel on `device`, or on that of the first tensor.

        A tensor arrives as its address, None as a null pointer, an int as `long long`, and the result of
        `by_value` as a structure. With `overlap` it may start before the one ahead of it ends, so it must wait itself.
        """
        import cupy

        device = device or next(argument.device for argument in arguments if isinstance(argument, torch.Tensor))
        values = tuple(a.data_ptr() if isinstance(a, torch.Tensor) else 0 if a is None else a for a in arguments)
        stream = torch.cuda.current_stream(device)
        overlap = overlap and _architecture(device.index).has_dependent_launch
        with cupy.cuda.Device(device.index), cupy.cuda.Stream.from_external(stream):
            function = _kernel(self, kernel, device.index)
            if shared_bytes or cluster > 1 or overlap:
                config = launching.LaunchConfig(blocks, threads, shared_bytes, cluster, overlap)
                launching.launch(function.kernel.ptr, config, stream.cuda_stream, values)
            else:
                function((blocks,), (threads,), values)

    def launch_each(self, kernel: str, items: int, *arguments: Argument) -> None:
        """Queue a kernel with at least one thread for each item."""
        self.launch(kernel, blocks_for(items, THREADS_PER_BLOCK), THREADS_PER_BLOCK, *arguments)


@functools.cache
def read_source(path: Path, target: str | None = None, **constants: int) -> Source:
    """Read a `.cu` file, with its local headers inlined and the constants that specialize it in front."""
    preamble = "".join(f"constexpr int {name} = {int(value)};\n" for name, value in constants.items())
    return Source(path.name, preamble + _with_includes(path), target=target)


def _with_includes(path: Path) -> str:
    return re.sub(
        r'^#include "(.+)"$', lambda found: _with_includes(path.parent / found[1]), path.read_text(), flags=re.M
    )


def compile_cubin(source: Source, architecture: str) -> bytes:
    """Compile for an architecture such as "sm_90", with subnormals kept and IEEE division.

    The compiler is part of the stack under test, so every run compiles anew, but only in one of its workers.
    """
    if not (folder := os.environ.get(RUN_FOLDER_VARIABLE)):
        return _compile(source, architecture)
    path = Path(folder, hashlib.sha256(repr((source, architecture)).encode()).hexdigest())
    with suppress(OSError):
        return path.read_bytes()
    cubin = _compile(source, architecture)
    # A cleaner of temporary files must not end a run.
    with suppress(OSError):
        write_atomically(path, cubin)
    return cubin


def _compile(source: Source, architecture: str) -> bytes:
    from cuda.core import Program, ProgramOptions

    # CuPy's own compile path always flushes subnormals, and some workloads depend on them.
    options = ProgramOptions(
        name=source.name, arch=architecture, std="c++17", fma=source.fuse, ftz=False, prec_div=True, prec_sqrt=True
    )
    return bytes(Program(source.text, "c++", options).compile("cubin").code)


def compiler_version() -> tuple[int, int]:
    from cuda.bindings import nvrtc

    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def by_value(members: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Pack members of one type as a C structure, to be a kernel's argument. CuPy passes one record by value."""
    return members.view(np.dtype([(f"member{i}", members.dtype) for i in range(len(members))]))


def blocks_for(items: int, per_block: int) -> int:
    """Return the number of blocks that covers all items."""
    return -(-items // per_block)


def architecture_on(device: torch.device) -> Architecture:
    return architecture_of(torch.cuda.get_device_capability(device))


def multiprocessors_of(device: torch.device) -> int:
    count: int = torch.cuda.get_device_properties(device).multi_processor_count
    return count


def require_toolchain() -> None:
    """Raise FatalError, with the remedy, if kernels could not be compiled or launched."""
    try:
        import cupy  # noqa: F401
        from cuda.core import Program  # noqa: F401
    except ImportError as error:
        extra = f"cuda{(torch.version.cuda or '13').split('.')[0]}"
        raise FatalError(
            f"CUDA kernels cannot be run: {str(error).strip().splitlines()[0]}. "
            f"Install gpuconform with its [{extra}] extra.",
            ExitCode.UNFIT,
        ) from error


def clear_compiled_kernels() -> None:
    """Make the next launch of each source compile it again."""
    _kernel.cache_clear()
    _module.cache_clear()


@functools.cache
def _architecture(device_index: int) -> Architecture:
    return architecture_on(torch.device("cuda", device_index))


@functools.cache
def _kernel(source: Source, name: str, device_index: int) -> Any:
    return _module(source, device_index).get_function(name)


@functools.cache
def _module(source: Source, device_index: int) -> Any:
    import cupy

    # CuPy loads only from a file.
    cubin = compile_cubin(source, source.target or _architecture(device_index).name)
    path = cache_dir() / f"{hashlib.sha256(cubin).hexdigest()[:32]}.cubin"
    write_atomically(path, cubin)
    return cupy.RawModule(path=str(path))
