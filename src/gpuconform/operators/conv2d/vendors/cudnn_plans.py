"""Every execution plan that cuDNN's heuristics offer for a convolution. torch runs only the first that works."""

import functools
import importlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from gpuconform.core.finding import Finding
from gpuconform.core.levels import Level
from gpuconform.core.outcomes import Inconclusive
from gpuconform.device.discovery import Device
from gpuconform.numerics.arithmetic import Arithmetic, Fft, Transform, Winograd
from gpuconform.numerics.checks import within_bounds
from gpuconform.numerics.draws import HOST, RandomSource
from gpuconform.numerics.reference import Reference
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs, Pair, random_inputs
from gpuconform.operators.conv2d.layers import LAYERS
from gpuconform.operators.conv2d.reference import solved_on
from gpuconform.operators.subjects import Subject

PACKAGE = "nvidia-cudnn-frontend"
PLANNED_LAYERS = ("vgg19.conv5_1", "alexnet.conv1", "alexnet.conv2")
"""A 3 × 3 and a 5 × 5 filter, which have Winograd plans, and a strided one over too few channels to fill a vector."""
BATCH = 2
ALIGNMENT_BYTES = 16
X_UID, WEIGHT_UID, Y_UID = 1, 2, 3

WINOGRAD_TILES = {
    "WINOGRAD_TILE_4x4": Winograd(2, filter_size=3),
    "WINOGRAD_TILE_6x6": Winograd(4, filter_size=3),
    "WINOGRAD_TILE_13x13": Winograd(9, filter_size=5),
}
NOTES = (
    "TENSOR_CORE",
    "DOWN_CONVERT_INPUTS",
    "REDUCED_PRECISION_REDUCTION",
    "NONDETERMINISTIC",
    "FFT",
    "WINOGRAD",
    *WINOGRAD_TILES,
)


@dataclass(frozen=True)
class Storage:
    """The dtype and the memory format of a convolution's operands."""

    id: str
    dtype: torch.dtype
    memory_format: torch.memory_format


@dataclass(frozen=True)
class Plan:
    """One engine with one setting of its knobs, built for the operands that `plans` was given."""

    name: str
    notes: frozenset[str]
    graph: Any
    index: int

    def __call__(self, inputs: ConvInputs) -> torch.Tensor:
        device = inputs.x.device
        # Memory that an earlier plan gave back holds the right answer, which would hide an output left unwritten.
        y = _output(inputs, device).fill_(torch.nan)
        size_bytes = self.graph.get_workspace_size_plan_at_index(self.index)
        workspace = torch.empty(size_bytes, dtype=torch.uint8, device=device)
        addresses = {X_UID: inputs.x.data_ptr(), WEIGHT_UID: inputs.weight.data_ptr(), Y_UID: y.data_ptr()}
        with torch.cuda.device(device):
            handle = _handle(device.index)
            _frontend().set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
            self.graph.execute_plan_at_index(addresses, workspace.data_ptr(), self.index, handle=handle)
            torch.cuda.synchronize()
        return y


def planned_cases(device: Device, level: Level) -> list[ConvCase]:
    """The cases are few and small, since cuDNN compiles many plans when they are built."""
    if not device.is_gpu or level != Level.DEEP:
        return []
    return [replace(layer, batch=BATCH, bias=False) for layer in LAYERS if layer.name in PLANNED_LAYERS]


def storages(device: Device, level: Level) -> list[Storage]:
    """Tensor-core engines are written for channels-last operands, and FFT and Winograd engines for channels-first."""
    return [
        Storage("fp16", torch.float16, torch.channels_last),
        Storage("fp32", torch.float32, torch.contiguous_format),
    ]


def stored_problem(case: ConvCase, storage: Storage, device: Device, seed: int) -> tuple[ConvInputs, Reference]:
    """Random operands in the storage's dtype and format, with their reference."""
    inputs, answer = solved_on(
        device.torch, random_inputs(case, storage.dtype, RandomSource(seed, (case, case.name), HOST))
    )
    x, weight = (operand.contiguous(memory_format=storage.memory_format) for operand in (inputs.x, inputs.weight))
    return inputs._replace(x=x, weight=weight), answer


def plans(inputs: ConvInputs) -> Iterator[Plan]:
    """Each distinct plan that can be built for the operands as they lie."""
    if inputs.bias is not None:
        raise ValueError("a cuDNN convolution plan takes no bias: give a case with bias=False")
    if inputs.x.data_ptr() % ALIGNMENT_BYTES or inputs.weight.data_ptr() % ALIGNMENT_BYTES:
        raise ValueError(f"{PACKAGE} tells cuDNN that operands are aligned to {ALIGNMENT_BYTES} bytes; these are not")
    refusals = _refusals()
    with torch.cuda.device(inputs.x.device):
        noted = {note: _plans_with(note, inputs) for note in NOTES}
        graph = _graph(inputs)
    for name, index in _indices(graph).items():
        try:
            with torch.cuda.device(inputs.x.device):
                graph.build_plan_at_index(index)
        except refusals:
            # The heuristics list candidates, and building one is how cuDNN says whether it takes the problem.
            continue
        yield Plan(name, frozenset(note for note in NOTES if name in noted[note]), graph, index)


def declared_arithmetic(notes: Collection[str], dtype: torch.dtype, filter_size: Pair) -> Arithmetic:
    """What a plan's numerical notes allow it."""
    transform = _transform(notes, filter_size)
    narrows = "TENSOR_CORE" in notes or "DOWN_CONVERT_INPUTS" in notes
    # fp16 has the mantissa of TF32. fp16 operands lose nothing to it unless a transform has widened them first.
    rounds = narrows and (dtype == torch.float32 or transform is not None)
    return Arithmetic(
        operands="tf32" if rounds else "exact",
        sums="16-bit" if "REDUCED_PRECISION_REDUCTION" in notes and dtype != torch.float32 else "fp32",
        transform=transform,
        repeats_bitwise="NONDETERMINISTIC" not in notes,
    )


def plan_within_bounds(plan: Plan, inputs: ConvInputs, answer: Reference) -> Finding:
    """Judge one plan against both bounds. If it does not run it fails, and the other plans are still judged."""
    check, notes = f"plan {plan.name}", f"notes: {', '.join(sorted(plan.notes)) or 'none'}"
    arithmetic = declared_arithmetic(plan.notes, inputs.x.dtype, inputs.case.filter_size)
    try:
        y = plan(inputs)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        return Finding(check, failure=f"cuDNN built this plan and could not run it: {error} ({notes})")
    findings = within_bounds(y, answer, Subject("conv", plan.name, plan, inputs.x.dtype, ("cuda",), arithmetic))
    share = max((finding.share for finding in findings if finding.share is not None), default=None)
    failures = "; ".join(f"{finding.check}: {finding.failure}" for finding in findings if finding.failure)
    return Finding(check, share, f"{failures} ({notes})" if failures else None)


def _transform(notes: Collection[str], filter_size: Pair) -> Transform | None:
    if "FFT" in notes:
        return Fft()
    if not any(note.startswith("WINOGRAD") for note in notes):
        return None
    # Notes describe an engine, which may hold a tile for each size of filter, or name none.
    fitting = {note: tile for note, tile in WINOGRAD_TILES.items() if (tile.filter_size,) * 2 == filter_size}
    named = [tile for note, tile in fitting.items() if note in notes]
    return max(named or fitting.values(), key=lambda winograd: winograd.tile, default=None)


def _plans_with(note: str, inputs: ConvInputs) -> set[str]:
    """The frontend can bar plans by a note but cannot list a plan's notes, so this reads its reason for refusing each.

    It looks at notes before names. Barring every name as well keeps it from building the plans without the note.
    """
    graph, names = _graph(inputs), set()
    graph.deselect_numeric_notes([getattr(_frontend().numerical_note, note)])
    graph.deselect_engines([""])
    for name, index in _indices(graph).items():
        reason = ""
        try:
            graph.build_plan_at_index(index)
        except _refusals() as error:
            reason = str(error)
        if "Deselecting execution plan" not in reason:
            raise Inconclusive(f"cannot read a plan's numerical notes from this {PACKAGE}: install version 1.18.0")
        if "with name" not in reason:
            names.add(name)
    return names


def _indices(graph: Any) -> dict[str, int]:
    """Key the plans by name, which spells the engine and its knobs, since the heuristics offer many twice."""
    return {graph.get_plan_name_at_index(index): index for index in range(graph.get_execution_plan_count())}


def _graph(inputs: ConvInputs) -> Any:
    cudnn = _frontend()
    stored = {torch.float16: cudnn.data_type.HALF, torch.float32: cudnn.data_type.FLOAT}[inputs.x.dtype]
    graph = cudnn.pygraph(
        io_data_type=stored,
        intermediate_data_type=cudnn.data_type.FLOAT,
        compute_data_type=cudnn.data_type.FLOAT,
        handle=_handle(inputs.x.device.index),
    )
    x, weight = (
        graph.tensor(dim=list(operand.shape), stride=list(operand.stride()), data_type=stored, name=name, uid=uid)
        for name, uid, operand in (("x", X_UID, inputs.x), ("weight", WEIGHT_UID, inputs.weight))
    )
    y = graph.conv_fprop(
        image=x, weight=weight, padding=list(inputs.padding), stride=list(inputs.stride), dilation=list(inputs.dilation)
    )
    output = _output(inputs, torch.device("meta"))
    y.set_output(True)
    y.set_data_type(stored)
    y.set_dim(list(output.shape))
    y.set_stride(list(output.stride()))
    y.set_uid(Y_UID)
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.B, cudnn.heur_mode.FALLBACK])
    return graph


def _output(inputs: ConvInputs, device: torch.device) -> torch.Tensor:
    memory_format = torch.contiguous_format if inputs.x.is_contiguous() else torch.channels_last
    return torch.empty(inputs.case.out_shape, dtype=inputs.x.dtype, device=device, memory_format=memory_format)


def _refusals() -> tuple[type[Exception], ...]:
    return _frontend().cudnnGraphNotSupportedError, RuntimeError


@functools.cache
def _handle(device_index: int) -> int:
    """A handle belongs to the device that is current when it is made."""
    return int(_frontend().create_handle())


def _frontend() -> Any:
    try:
        return importlib.import_module("cudnn")
    except ImportError as error:
        raise Inconclusive(f"listing cuDNN's plans needs {PACKAGE}: pip install {PACKAGE}==1.18.0") from error
