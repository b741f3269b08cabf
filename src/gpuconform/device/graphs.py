"""Capturing CUDA graphs, and naming their kernels. Unlike a profiler, that leaves nothing attached to the process."""

import functools

import torch

from gpuconform.device.driver import checked

MAX_NAME_LENGTH = 240


@functools.cache
def capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the one stream for all captures, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


def kernel_names(graph: torch.cuda.CUDAGraph) -> tuple[str, ...]:
    """List the distinct kernels of a graph that was made with `keep_graph`. Drivers before CUDA 12.3 name none."""
    from cuda.bindings import driver

    try:
        handle = driver.CUgraph(int(graph.raw_cuda_graph()))
        _, count = checked(driver.cuGraphGetNodes(handle, 0))
        names = set()
        for node in checked(driver.cuGraphGetNodes(handle, count))[0] if count else ():
            if checked(driver.cuGraphNodeGetType(node))[0] == driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
                (launch,) = checked(driver.cuGraphKernelNodeGetParams(node))
                named = driver.cuFuncGetName(launch.func) if int(launch.func) else driver.cuKernelGetName(launch.kern)
                names.add(checked(named)[0])
    except RuntimeError:
        return ()
    return tuple(sorted({_demangled(name) for name in names if name}))


def _demangled(mangled: bytes) -> str:
    return torch._C._demangle(mangled.decode(errors="replace")).removeprefix("void ")[:MAX_NAME_LENGTH]
