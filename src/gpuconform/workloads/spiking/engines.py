"""Running a translated program on a device. An engine owns its copy of the buffers."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from gpuconform.device.cuda import Source, by_value, multiprocessors_of
from gpuconform.device.graphs import capture_stream
from gpuconform.workloads.spiking.translate import cuda, host
from gpuconform.workloads.spiking.translate.grid import grid_of, threads_of
from gpuconform.workloads.spiking.translate.program import Program

Buffer = np.ndarray[Any, Any]
State = dict[str, Buffer]

MAX_THREADS = 8
MIN_INDEXES_PER_THREAD = 512
"""Fewer indexes would take a CPU thread less time than waking it does."""

BLOCKS_PER_SM, BLOCKS_PER_SM_IF_LARGE, LARGE_NEURON_COUNT = 10, 32, 2**15
"""A launch's stages over the spike list share this many blocks for each multiprocessor.

With few, all are resident together. In a large network spikes then queue behind each other, and more are faster.
"""

MAX_PINNED_BYTES = 2**24
"""Reads up to this size go to pinned memory, which is faster. torch never gives that back, so large ones do not."""


class Engine(ABC):
    """A program and its buffers on one backend. `lanes` is the most threads that one index of a stage can keep busy."""

    def __init__(self, program: Program, state: State, lanes: int) -> None:
        self.program, self.lanes = program, lanes
        self.dtypes = {name: of.dtype for name, of in program.buffers.elements}
        self.counts = {name: len(state[name]) for name in self.dtypes}

    @abstractmethod
    def run(self, launch: str) -> None:
        """Queue one stage, or one fusion."""

    def submit(self, launches: tuple[str, ...]) -> None:
        """Queue launches at once, in whatever way costs the host least."""
        for launch in launches:
            self.run(launch)

    @abstractmethod
    def wait(self) -> None:
        """Block until everything queued has run."""

    @abstractmethod
    def read(self, name: str) -> Buffer:
        """Return a copy of a buffer, once everything queued has run."""

    def read_many(self, names: Collection[str]) -> State:
        return {name: self.read(name) for name in names}

    @abstractmethod
    def write(self, name: str, values: Buffer) -> None:
        """Replace a buffer, after all that is queued."""


class TorchEngine(Engine):
    """An engine that holds each buffer as a tensor of 32-bit words, in the order of the program's `Buffers`."""

    def __init__(self, program: Program, state: State, lanes: int, device: torch.device) -> None:
        super().__init__(program, state, lanes)
        self.device = device
        self.words = {name: _as_words(state[name]).to(device, copy=True) for name in self.dtypes}
        self._addresses = np.array([words.data_ptr() for words in self.words.values()], np.int64)

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def read(self, name: str) -> Buffer:
        return self.words[name].to("cpu", copy=True).numpy().view(self.dtypes[name])

    def write(self, name: str, values: Buffer) -> None:
        self.words[name].copy_(_as_words(np.asarray(values, self.dtypes[name])))


class HostEngine(TorchEngine):
    """The CPU backend, which compiles the program with Numba and runs it on several threads."""

    def __init__(self, program: Program, state: State, lanes: int = 1, threads: int | None = None) -> None:
        super().__init__(program, state, lanes, torch.device("cpu"))
        self.threads = threads or min(MAX_THREADS, max(2, torch.get_num_threads()))
        self._run = _compile_for_host(program)
        self._stage_numbers = {stage: number for number, stage in enumerate(program.stages)}

    def run(self, launch: str) -> None:
        for task in self.program.launches[launch].tasks:
            self._run_stage(task.function.name, self.counts[task.over])

    def _run_stage(self, stage: str, count: int) -> None:
        threads = max(1, min(self.threads, count // MIN_INDEXES_PER_THREAD))
        run_slice = functools.partial(self._run, self._addresses.ctypes.data, self._stage_numbers[stage], count)
        others = [_workers().submit(run_slice, thread, threads) for thread in range(1, threads)]
        try:
            run_slice(0, threads)
        finally:
            for other in others:
                other.result()


class CudaEngine(TorchEngine):
    """The CUDA backend, with one kernel for each launch."""

    def __init__(self, program: Program, state: State, lanes: int, device: torch.device) -> None:
        super().__init__(program, state, lanes, device)
        self._source, self._buffers = cuda_source(program), by_value(self._addresses)
        listed = (self.counts[task.over] for one in program.launches.values() for task in one.tasks if task.limit)
        blocks_per_sm = BLOCKS_PER_SM_IF_LARGE if max(listed, default=0) >= LARGE_NEURON_COUNT else BLOCKS_PER_SM
        max_blocks = blocks_per_sm * multiprocessors_of(device)
        self._grids = {}
        for name, one in program.launches.items():
            blocks_each = max_blocks // max(1, sum(bool(task.limit) for task in one.tasks))
            self._grids[name] = grid_of(one, self.counts, lanes, blocks_each, cuda.BY_INDEX_THREADS)
        self._graphs: dict[tuple[str, ...], torch.cuda.CUDAGraph | None] = {}

    def run(self, launch: str) -> None:
        (blocks, stages), threads = (
            self._grids[launch],
            threads_of(self.program.launches[launch], cuda.BY_INDEX_THREADS),
        )
        if blocks:
            grid = by_value(np.array(stages, np.int32).ravel())
            kernel = cuda.kernel_name(launch)
            self._source.launch(kernel, blocks, threads, self._buffers, grid, device=self.device, overlap=True)

    def read(self, name: str) -> Buffer:
        words = self.words[name]
        pinned = words.is_cuda and words.nbytes <= MAX_PINNED_BYTES
        return torch.empty_like(words, device="cpu", pin_memory=pinned).copy_(words).numpy().view(self.dtypes[name])

    def submit(self, launches: tuple[str, ...]) -> None:
        """Replay a CUDA graph from the second submission on. The first loads the kernels, which a capture cannot."""
        if launches not in self._graphs:
            self._graphs[launches] = None
            return super().submit(launches)
        with torch.cuda.device(self.device):
            if (graph := self._graphs[launches]) is None:
                self._graphs[launches] = graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, stream=capture_stream(self.device)):
                    super().submit(launches)
            return graph.replay()


EngineFactory = Callable[[Program, State, int], Engine]


def cuda_source(program: Program) -> Source:
    return Source("spiking.cu", cuda.emit_cuda(program), fuse=False)


def _as_words(buffer: Buffer) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(buffer).view(np.int32))


@functools.cache
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="spiking")


@functools.cache
def _compile_for_host(program: Program) -> Callable[[int, int, int, int, int], None]:
    """Compile the program as one intrinsic of Numba's. From Python, Numba would take many times as long."""
    import numba.extending

    signature = numba.void(*[numba.int64] * 5)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.call(host.emit_host(program, builder.module), arguments)
        return context.get_dummy_value()

    run = numba.extending.intrinsic(lambda typing, buffers, stage, count, thread, threads: (signature, generate))
    compiled: Callable[[int, int, int, int, int], None] = numba.njit(signature, nogil=True)(
        lambda buffers, stage, count, thread, threads: run(buffers, stage, count, thread, threads)
    )
    return compiled
