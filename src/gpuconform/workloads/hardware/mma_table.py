"""The parameters of the tensor cores' model for each architecture and format, and how far they are confirmed.

They come from Khattak and Mikaitis, "Accurate Models of NVIDIA Tensor Cores" (arXiv 2512.07004), and from MMA-Sim
(arXiv 2511.10909). Which architectures take fp8 through fp16 shows in the code that the compiler makes for them.
"""

from dataclasses import dataclass, replace

from gpuconform.device.architectures import Architecture
from gpuconform.device.cuda import compiler_version
from gpuconform.device.tensor_cores import MMA_SYNC, WGMMA, OperandFormat
from gpuconform.workloads.hardware.mma_model import Summation


@dataclass(frozen=True)
class Model:
    summation: Summation
    recorded_terms: int = 0
    """The length of the sums that others recorded on such a card, and that it matches. 0 means no recordings."""
    has_run: bool = False
    """Whether such a card has matched it on every family of operands."""


THROUGH_FP16_COMPILERS = ((12, 8), (13, 5))
"""The first and the last NVRTC that is known to take fp8 through fp16 as the model does. 12.6 adds in another order."""

Models = dict[tuple[str, str], Model]


def _row(instruction: str, half: Model, tf32: Model | None = None, fp8: Model | None = None) -> Models:
    by_format = {"fp16": half, "bf16": half if tf32 else None, "tf32": tf32, "e4m3": fp8, "e5m2": fp8}
    return {(instruction, name): model for name, model in by_format.items() if model}


def _unrecorded(models: Models) -> Models:
    return {key: Model(model.summation) for key, model in models.items()}


_HALF_24, _TF32_24 = Model(Summation(8, 24, min_exponent=-132), 8), Model(Summation(4, 24, min_exponent=-132), 4)
_HALF_25, _TF32_25 = Model(Summation(16, 25), 16), Model(Summation(8, 25), 4)
_AMPERE = _row(MMA_SYNC, _HALF_24, _TF32_24)
_SINCE_HOPPER = _row(MMA_SYNC, _HALF_25, _TF32_25, Model(Summation(16, 25, through_fp16=True), 32))
_HOPPER = _SINCE_HOPPER | _row(WGMMA, _HALF_25, _TF32_25, Model(Summation(32, 13, 13), 32))
_NEWEST = _unrecorded(_row(MMA_SYNC, _HALF_25, _TF32_25, Model(Summation(32, 25))))

MODELS: dict[str, Models] = {
    "sm_75": _unrecorded(_row(MMA_SYNC, _HALF_24)),
    "sm_80": _AMPERE,
    "sm_86": _AMPERE,
    "sm_87": _unrecorded(_AMPERE),
    "sm_89": _row(MMA_SYNC, _HALF_24, _TF32_24, Model(Summation(16, 13, 13, min_exponent=-132), 32)),
    "sm_90": {key: replace(model, has_run=True) for key, model in _HOPPER.items()},
    "sm_100": _SINCE_HOPPER,
    "sm_103": _unrecorded(_SINCE_HOPPER),
    "sm_110": _unrecorded(_SINCE_HOPPER),
    "sm_120": _NEWEST,
    "sm_121": _NEWEST,
}


def model_of(architecture: Architecture, instruction: str, format_: OperandFormat) -> Model:
    """An architecture that the table lacks gets the newest parameters, with nothing to confirm them."""
    model, (first, last) = MODELS.get(architecture.name, _NEWEST)[instruction, format_.name], THROUGH_FP16_COMPILERS
    if model.summation.through_fp16 and not first <= compiler_version() <= last:
        return Model(model.summation)
    return model
