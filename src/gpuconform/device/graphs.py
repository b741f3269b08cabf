"""Capturing CUDA graphs, and naming their kernels. Unlike a profiler, that leaves nothing attached to the process."""

import functools

import torch

from gpuconform.device.driver import answer

MAX_NAME_LENGTH = 240


@functools.cache
def capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


def kernel_names(graph: torch.cuda.CUDAGraph) -> tuple[str, ...]:
    """Sorted, and each once. Empty if the driver cannot tell, as before CUDA 12.3. The graph must have been kept."""
    from cuda.bindings import driver

    try:
        handle = driver.CUgraph(int(graph.raw_cuda_graph()))
        _, count = answer(driver.cuGraphGetNodes(handle, 0))
        names = set()
        for node in answer(driver.cuGraphGetNodes(handle, count))[0] if count else ():
            if answer(driver.cuGraphNodeGetType(node))[0] == driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
                (launch,) = answer(driver.cuGraphKernelNodeGetParams(node))
                named = driver.cuFuncGetName(launch.func) if int(launch.func) else driver.cuKernelGetName(launch.kern)
                names.add(answer(named)[0])
    except RuntimeError:
        return ()
    return tuple(sorted({readable(name) for name in names if name}))


def readable(mangled: bytes) -> str:
    return torch._C._demangle(mangled.decode(errors="replace")).removeprefix("void ")[:MAX_NAME_LENGTH]
