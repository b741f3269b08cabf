"""Which kernels a captured CUDA graph launches. Unlike a profiler, asking leaves nothing attached to the process."""

from typing import Any

import torch

LONGEST_NAME = 240


def kernel_names(graph: torch.cuda.CUDAGraph) -> tuple[str, ...]:
    """Sorted, and each once. Empty if the driver cannot tell, as before CUDA 12.3. The graph must have been kept."""
    from cuda.bindings import driver

    try:
        handle = driver.CUgraph(int(graph.raw_cuda_graph()))
        _, count = _answer(driver.cuGraphGetNodes(handle, 0))
        names = set()
        for node in _answer(driver.cuGraphGetNodes(handle, count))[0] if count else ():
            if _answer(driver.cuGraphNodeGetType(node))[0] == driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
                (launch,) = _answer(driver.cuGraphKernelNodeGetParams(node))
                named = driver.cuFuncGetName(launch.func) if int(launch.func) else driver.cuKernelGetName(launch.kern)
                names.add(_answer(named)[0])
    except RuntimeError:
        return ()
    return tuple(sorted({readable(name) for name in names if name}))


def readable(mangled: bytes) -> str:
    return torch._C._demangle(mangled.decode(errors="replace")).removeprefix("void ")[:LONGEST_NAME]


def _answer(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    if int(returned[0]):
        raise RuntimeError(returned[0])
    return returned[1:]
