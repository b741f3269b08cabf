"""The projections and heads of five language models, and which products each level takes."""

from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.operators.quantized_gemm.case import QgemmCase
from gpuconform.operators.quantized_gemm.models import MODELS

LAYER_OF_VICUNA_7B = ("qkv", "out", "gate_up", "down")
ROWS = {Level.SMOKE: (1, 16), Level.STANDARD: (1, 16, 128), Level.DEEP: (1, 16, 128, 512)}
STEP_ROWS = (1, 16)
TIMED_ROWS = (*STEP_ROWS, 128)
GROUP_SIZES = (None, 128)
CPU_DIVISOR = 8


def projection(model: str, name: str, m: int, group_size: int | None, device: Device) -> QgemmCase:
    k, n = (side if device.is_gpu else side // CPU_DIVISOR for side in MODELS[model].projections[name])
    return QgemmCase(m, k, n, group_size, name=f"{model}.{name}")


def checked_cases(device: Device, level: Level) -> list[QgemmCase]:
    """The projections, and small shapes that fill no tile, in the formats that the projections leave out."""
    layer = _layer(device, level)
    if level == Level.SMOKE:
        return layer
    return [
        *dict.fromkeys(layer + _of_every_model(device, TIMED_ROWS if level == Level.DEEP else (16,))),
        *_ragged(device),
    ]


def timed_cases(device: Device, level: Level) -> list[QgemmCase]:
    return [case for case in _layer(device, level) if case.m in TIMED_ROWS]


def timed_projections(device: Device, level: Level) -> list[QgemmCase]:
    """Every projection and head at the rows of a decoder's step, and Vicuna 7B's layer at those of its prompt."""
    prompt = [projection("vicuna7b", name, 128, 128, device) for name in LAYER_OF_VICUNA_7B]
    return _of_every_model(device, STEP_ROWS) + prompt if device.is_gpu and level > Level.SMOKE else []


def fused_cases(device: Device, level: Level) -> list[QgemmCase]:
    """List the cases with a bias and a residual: where a decoder adds them, and where the sizes fill no tile."""
    real = [projection("vicuna7b", "out", m, 128, device) for m in TIMED_ROWS]
    return real + _ragged(device) if level > Level.SMOKE else []


def _of_every_model(device: Device, rows: tuple[int, ...]) -> list[QgemmCase]:
    """Drop cases of a shape that an earlier one has, since models share some shapes."""
    named = [(model.id, name) for model in MODELS.values() for name in model.projections]
    return list(dict.fromkeys(projection(model, name, m, 128, device) for model, name in named for m in rows))


def _ragged(device: Device) -> list[QgemmCase]:
    # Only so many rows and outputs get a GPU's largest tiles.
    large = [QgemmCase(1000, 520, 4001, 128, name="large")] if device.is_gpu else []
    return large + [
        QgemmCase(m, 1000, 77, group_size, zero_points=True, activation_order=scattered, name=name)
        for group_size, scattered, name in ((32, False, "ragged"), (64, True, "reordered"))
        for m in (3, 37)
    ]


def _layer(device: Device, level: Level) -> list[QgemmCase]:
    names = ["out"] if level == Level.SMOKE else LAYER_OF_VICUNA_7B
    return [
        projection("vicuna7b", name, m, size, device) for name in names for size in GROUP_SIZES for m in ROWS[level]
    ]
