"""Running a translated program on a device. An engine owns its copy of the buffers."""

import functools
import hashlib
import importlib.util
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpuconform.device.cache import cache_dir, write_atomically
from gpuconform.device.cuda import Source, blocks_for, by_value
from gpuconform.device.discovery import Device
from gpuconform.spiking.translate import cuda, host
from gpuconform.spiking.translate.program import Program

Buffer = np.ndarray[Any, Any]
State = dict[str, Buffer]

MOST_THREADS = 8
INDEXES_PER_THREAD = 512
"""Fewer would take less time than waking the thread does."""


class Engine:
    """Holds each buffer as a tensor of 32-bit words, in the order of the program's `Buffers`."""

    def __init__(self, program: Program, state: State, device: torch.device) -> None:
        self.program = program
        self._dtypes = {name: of.dtype for name, of in program.buffers.elements}
        self.words = {name: _as_words(state[name]).to(device, copy=True) for name in self._dtypes}
        self._addresses = np.array([words.data_ptr() for words in self.words.values()], np.int64)

    def run(self, stage: str, count: int) -> None:
        raise NotImplementedError

    def read(self, name: str) -> Buffer:
        return self.words[name].to("cpu", copy=True).numpy().view(self._dtypes[name])

    def write(self, name: str, values: Buffer) -> None:
        self.words[name].copy_(_as_words(np.asarray(values, self._dtypes[name])))


class HostEngine(Engine):
    """The program compiled by Numba, and run on several threads."""

    def __init__(self, program: Program, state: State, threads: int | None = None) -> None:
        super().__init__(program, state, torch.device("cpu"))
        self.threads = threads or min(MOST_THREADS, max(2, torch.get_num_threads()))
        self._run = _compile_for_host(host.emit_host(program))
        self._numbers = {stage: number for number, stage in enumerate(program.stages)}

    def run(self, stage: str, count: int) -> None:
        threads = max(1, min(self.threads, count // INDEXES_PER_THREAD))
        share = functools.partial(self._run, self._addresses.ctypes.data, self._numbers[stage], count)
        others = [_workers().submit(share, thread, threads) for thread in range(1, threads)]
        try:
            share(0, threads)
        finally:
            for other in others:
                other.result()


class CudaEngine(Engine):
    def __init__(self, program: Program, state: State, device: torch.device) -> None:
        super().__init__(program, state, device)
        self._source, self._device = cuda_source(program), device

    def run(self, stage: str, count: int) -> None:
        blocks = count if self.program.stages[stage].takes_lanes else blocks_for(count, cuda.THREADS)
        buffers = by_value(self._addresses)
        self._source.launch(cuda.kernel_name(stage), blocks, cuda.THREADS, buffers, count, device=self._device)


def engine_on(device: Device) -> Callable[[Program, State], Engine]:
    return functools.partial(CudaEngine, device=device.torch) if device.is_gpu else HostEngine


def cuda_source(program: Program) -> Source:
    return Source("spiking.cu", cuda.emit_cuda(program), fuse=False)


def _as_words(buffer: Buffer) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(buffer).view(np.int32))


@functools.cache
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MOST_THREADS, thread_name_prefix="spiking")


@functools.cache
def _compile_for_host(text: str) -> Callable[[int, int, int, int, int], None]:
    """Numba caches machine code only for a module that is a file, and does not notice changes in what it imports."""
    intrinsics = Path(host.__file__).with_name("intrinsics.py").read_text()
    name = f"gpuconform_spiking_{hashlib.sha256((text + intrinsics).encode()).hexdigest()[:32]}"
    path = cache_dir() / f"{name}.py"
    if not path.exists() or path.read_text() != text:
        write_atomically(path, text.encode())
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    run: Callable[[int, int, int, int, int], None] = module.run
    return run
