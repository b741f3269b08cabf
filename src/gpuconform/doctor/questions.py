"""What the doctor asks of each library. It asks in other processes, since a broken one may crash or hang."""

import ctypes
import importlib
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from gpuconform.core.outcomes import FatalError
from gpuconform.device.processes import ProcessCrashed, ProcessHung, Worker

MAX_WAIT_S = 60.0


@dataclass(frozen=True)
class Answer:
    """What a library said, or the error that kept it from answering."""

    value: Any = None
    error: str | None = None


def ask(names: Sequence[str]) -> dict[str, Answer]:
    """Ask in order and in one process, as a run would load the libraries. If torch fails, the rest is left out."""
    answers: dict[str, Answer] = {}
    with Worker(isolated=True) as worker:
        for name in names:
            # After a crash the new process loads torch again, since the others use the CUDA libraries that it brings.
            if "torch" in answers and not worker.is_running:
                _ask(worker, "torch")
            answers[name] = _ask(worker, name)
            if name == "torch" and answers[name].error:
                break
    return answers


def _ask(worker: Worker, name: str) -> Answer:
    try:
        return worker.call(_answer, name, limit_s=MAX_WAIT_S)
    except ProcessHung as hang:
        return Answer(error=str(hang))
    except ProcessCrashed as crash:
        how = f"signal {-crash.status}" if crash.status and crash.status < 0 else f"status {crash.status}"
        return Answer(error=f"it ended the process with {how}")


def _nvml() -> dict[str, Any]:
    import pynvml

    pynvml.nvmlInit()
    return {"driver": pynvml.nvmlSystemGetDriverVersion(), "count": pynvml.nvmlDeviceGetCount()}


def _driver() -> dict[str, Any]:
    from gpuconform.device import driver

    library, version = ctypes.CDLL(driver.LIBRARY), ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    return {"cuda": version.value // 1000, "status": library.cuInit(0), "uuids": driver.visible_uuids()}


def _torch() -> dict[str, Any]:
    import torch

    return {"version": str(torch.__version__), "cuda": torch.version.cuda}


def _stack() -> dict[str, str]:
    import torch

    from gpuconform.device.stack import stack_versions

    return stack_versions(gpu=bool(torch.version.cuda))


def _devices() -> list[dict[str, Any]]:
    from gpuconform.device.discovery import find_devices

    return [asdict(device) for device in find_devices("cuda", "all")]


def _cuda_core() -> None:
    # Releases before 0.5 import, and have no such name.
    from cuda.core import Program  # noqa: F401


def _nvrtc() -> None:
    from gpuconform.device.architectures import OLDEST
    from gpuconform.device.cuda import Source, compile_cubin

    compile_cubin(Source("doctor.cu", 'extern "C" __global__ void nothing() {}'), OLDEST.name)


def _vulkan() -> dict[str, Any]:
    from gpuconform.device import vulkan

    gpus = vulkan.gpu_adapters()
    return {"gpus": len(gpus), "adapters": list(map(vulkan.model_of, gpus or [vulkan.software_adapter()]))}


def _importing(module: str) -> Callable[[], str]:
    return lambda: importlib.import_module(module).__name__


QUESTIONS: dict[str, Callable[[], object]] = {
    "nvml": _nvml,
    "driver": _driver,
    "torch": _torch,
    "stack": _stack,
    "devices": _devices,
    "cuda.bindings": _importing("cuda.bindings.nvrtc"),
    "cuda.core": _cuda_core,
    "nvrtc": _nvrtc,
    "vulkan": _vulkan,
    **{module: _importing(module) for module in ("cupy", "cudnn", "numba", "wgpu")},
}


def _answer(name: str) -> Answer:
    try:
        # Plain values only: unpickling one of a library's own types would load that library in the doctor itself.
        return Answer(json.loads(json.dumps(QUESTIONS[name]())))
    except Exception as error:
        message = " ".join(str(error).split())[:300]
        return Answer(error=message if isinstance(error, FatalError) else f"{type(error).__name__}: {message}")
