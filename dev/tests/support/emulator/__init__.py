"""Runs CUDA sources on the host, on CPU tensors, so that their logic is tested where there is no GPU.

    with emulator.emulated():
        y = direct.on_cuda(inputs_on_the_cpu)

A launch raises `Fault` on an access outside its tensors and its shared memory, a misaligned access, a race in shared
memory, the use of a copy that has not been waited for, and a barrier that not all threads reach. Shared memory starts
as NaN. translate.py lists the inline PTX that it knows. It knows nothing of clusters, races between blocks,
the rounding of tensor cores, or time, so it does not replace a run on a GPU.
"""

import ctypes
import functools
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

from emulator.build import load, runtime
from gpuconform.core.levels import Level
from gpuconform.device import launching
from gpuconform.device.cuda import Source, architecture_on
from gpuconform.kernels.conv.algorithm import ConvAlgorithm
from gpuconform.workloads.spiking.engines import CudaEngine

MULTIPROCESSORS = 132


class Fault(Exception):
    """The kernel did something that a GPU would trap on, or get wrong now and then."""


@contextmanager
def emulated(capability=(9, 0), multiprocessors=MULTIPROCESSORS, reachable=()):
    """Runs every launch of the context on the host. `reachable` lists tensors passed only inside a structure."""
    properties = SimpleNamespace(multi_processor_count=multiprocessors)
    with (
        patch.object(Source, "launch", functools.partialmethod(_launch, _spans(reachable))),
        patch.object(launching, "tensor_map", _map),
        patch.object(launching, "im2col_map", _map),
        patch.object(torch.cuda, "get_device_properties", lambda device=None: properties),
        patch.object(torch.cuda, "get_device_capability", lambda device=None: capability),
    ):
        yield


def as_subject(subject, capability=(9, 0)):
    """Turns one of our convolutions into a subject for the CPU, which runs its CUDA source."""
    implementation = subject.function.implementation

    class Emulated:
        def __getattr__(self, name):
            return getattr(implementation, name)

        def on_cpu(self, inputs):
            with emulated(capability):
                return implementation.on_cuda(inputs)

    assert isinstance(subject.function, ConvAlgorithm)
    function = replace(subject.function, implementation=Emulated())
    levels = {"level": Level.SMOKE, "cpu_level": Level.SMOKE}
    return replace(subject, name=f"emulated.{subject.name}", function=function, devices=("cpu",), timed=False, **levels)


def packed_for_the_host(kernel):
    """Makes one of our weight-only GEMMs run its CUDA source on CPU tensors. One multiprocessor needs no cluster."""

    def pack(weights):
        product = kernel(weights)
        product.on_cpu = emulated(multiprocessors=1)(product.on_cuda)
        return product

    return pack


class SpikingEngine(CudaEngine):
    """Runs the generated CUDA as on a small GPU that has no graphs."""

    def __init__(self, program, state, lanes, multiprocessors=2):
        with emulated(multiprocessors=multiprocessors):
            super().__init__(program, state, lanes, torch.device("cpu"))

    def submit(self, launches):
        with emulated(reachable=tuple(self.words.values())):
            for launch in launches:
                super().run(launch)

    def run(self, launch):
        self.submit((launch,))


def _launch(
    source, reachable, kernel, blocks, threads, *arguments, device=None, shared_bytes=0, cluster=1, overlap=False
):
    if not (0 < blocks < 2**31 and 0 < threads <= 1024 and cluster == 1):
        raise Fault(f"{kernel}: {blocks} blocks of {threads} threads in clusters of {cluster}")
    architecture = architecture_on(device)
    if shared_bytes > architecture.block_shared_bytes or (source.target and not architecture.has_wgmma):
        raise Fault(f"{kernel}: {architecture.name} runs no {source.target or 'code'} with {shared_bytes} shared bytes")
    values = [value if isinstance(value, np.ndarray) else np.array([_word(value)], np.int64) for value in arguments]
    spans = _spans(arguments) + reachable
    tables = [np.array(table, np.uint64) for table in ([v.ctypes.data for v in values], [v.nbytes for v in values])]
    owned = np.array(spans, np.uint64)
    fault = runtime().launch(
        getattr(load(source, architecture.capability), f"describe_{kernel}"),
        *(ctypes.c_void_p(table.ctypes.data) for table in (*tables, owned)),
        *(len(values), len(spans), blocks, threads, shared_bytes),
    )
    if fault:
        raise Fault(f"{source.name}, {kernel}: {fault.decode()}")


def _map(tensor, rows, columns=launching.SWIZZLED_COLUMNS, start=(0, 0), end=(0, 0)):
    """Builds the `Map` of tma.h, within the driver's limits."""
    whole_vectors = tensor.is_contiguous() and tensor.data_ptr() % 16 == tensor.shape[-1] % 8 == 0
    if not (whole_vectors and 0 < rows <= 256 and all(-128 <= offset < 128 for offset in (*start, *end))):
        raise Fault(f"the driver makes no map of {rows} rows of {tensor.shape} from {start} to {end}")
    words = [tensor.data_ptr(), rows, columns, *start, *end, *tensor.shape]
    # torch aligns it to 64 bytes, as the kernel expects.
    return torch.tensor(words + [0] * (launching.TENSOR_MAP_WORDS - len(words))).numpy()


def _word(argument):
    return argument.data_ptr() if isinstance(argument, torch.Tensor) else argument or 0


def _spans(values):
    """Returns the bounds of each tensor's whole storage, since a view of the packed codes stands for their records."""
    storages = (value.untyped_storage() for value in values if isinstance(value, torch.Tensor) and value.numel())
    return [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
