"""Measures a model's memory by part: it loads, warms up, infers, trains for two steps, and releases everything."""

import gc
from dataclasses import dataclass, replace

import torch

from gpuconform.core.outcomes import CheckSkipped, Inconclusive
from gpuconform.device.discovery import Device
from gpuconform.device.processes import in_fresh_process, in_fresh_process_with
from gpuconform.measure.driver_memory import UNREADABLE, OtherProcesses
from gpuconform.measure.memory import Meter, metered
from gpuconform.measure.readings import NVML, MemoryReading, Timing
from gpuconform.measure.timer import time_calls
from gpuconform.workloads.vram import DEFAULT_SETTINGS
from gpuconform.workloads.vram.free_memory import require_free_memory
from gpuconform.workloads.vram.model import build_model
from gpuconform.workloads.vram.phi.case import VramCase
from gpuconform.workloads.vram.phi.training import Batch, new_optimizer, train_step


@dataclass(frozen=True)
class Footprint:
    """The meters' readings for each part. `disturbance` says why NVML's readings cannot be trusted."""

    parts: dict[str, MemoryReading]
    buffer_bytes: int
    disturbance: CheckSkipped | None = None

    def bytes_of(self, part: str, meter: str) -> int:
        if meter == NVML and self.disturbance:
            raise self.disturbance
        if meter not in self.parts[part]:
            raise Inconclusive(UNREADABLE)
        return self.parts[part][meter]


def measure_footprint(case: VramCase, device: Device) -> Footprint:
    """On a GPU this takes a fresh process, so that neither context nor workspaces depend on what ran before."""
    if not device.is_gpu:
        return footprint_here(case, device)
    require_free_memory(case.id, case.needs_bytes, device)
    others = OtherProcesses(device)
    footprint = in_fresh_process_with(DEFAULT_SETTINGS, footprint_here, case, device)
    return replace(footprint, disturbance=others.disturbance(was_read=NVML in footprint.parts["context"]))


def time_training_step(case: VramCase, device: Device) -> Timing:
    """On a GPU this takes a fresh process too, which spares this one the import of transformers."""
    if not device.is_gpu:
        return training_time_here(case, device)
    require_free_memory(case.id, case.needs_bytes, device)
    return in_fresh_process(training_time_here, case, device)


def training_time_here(case: VramCase, device: Device) -> Timing:
    model, batch = build_model(case.settings, device.torch).train(), Batch(case, device, case.batch, case.length)
    optimizer = new_optimizer(model)
    return time_calls([lambda: train_step(model, optimizer, batch)], device)


def footprint_here(case: VramCase, device: Device) -> Footprint:
    # The first model of a process sets off imports, which may make tensors of their own on the default device.
    build_model(case.settings, torch.device("meta"))
    with metered(device) as meter:
        torch.ones(1, device=device.torch)
        context = meter.settled()
        model = build_model(case.settings, device.torch)
        gc.collect()
        loaded = meter.settled()
        one_token, batch = Batch(case, device, 1, 1), Batch(case, device, case.batch, case.length)
        cold = meter.settled()
        # Libraries load kernels and take workspaces on first use, and other ones for other shapes.
        for warm_up in (one_token, batch):
            _one_pass(model, warm_up, one_token, meter)
        gc.collect()
        warm = meter.settled()
        # Tensors in a cycle of references pile up for as long as the collector happens not to run.
        gc.disable()
        try:
            parts = _one_pass(model, batch, one_token, meter)
            parts["leftover"] = _minus(meter.settled(), warm)
        finally:
            gc.enable()
        parts |= {"context": context, "weights": _minus(loaded, context), "workspaces": _minus(warm, cold)}
    storages = {buffer.untyped_storage().data_ptr(): buffer.nbytes for buffer in model.buffers()}
    return Footprint(parts, buffer_bytes=sum(storages.values()))


def _one_pass(model: torch.nn.Module, batch: Batch, one_token: Batch, meter: Meter) -> dict[str, MemoryReading]:
    """Each part is the difference between two readings, between which nothing else changes."""
    parts, start = {}, meter.settled()
    with torch.no_grad():
        logits = batch.logits(model.eval())
    parts["inference_output"] = _minus(meter.settled(), start)
    del logits

    with batch.autocast():
        # Autocast keeps its copy of the weights to the end of the block, and one token leaves nothing else.
        one_token.logits(model.train())
        with_copy = meter.settled()
        logits = batch.logits(model)
        parts["autocast_copy"] = _minus(with_copy, start)
        parts["activations"] = {m: size - logits.nbytes for m, size in _minus(meter.settled(), with_copy).items()}
        del logits

    optimizer = new_optimizer(model)
    meter.settled()
    for part in ("peak_step1", "peak_step2"):
        if not train_step(model, optimizer, batch).isfinite():
            raise FloatingPointError("the training loss is not finite")
        parts[part] = meter.peak()
    trained = meter.settled()
    optimizer.zero_grad(set_to_none=True)
    with_state = meter.settled()
    del optimizer
    return parts | {"gradients": _minus(trained, with_state), "optimizer_state": _minus(with_state, meter.settled())}


def _minus(after: MemoryReading, before: MemoryReading) -> MemoryReading:
    return {meter: after[meter] - before[meter] for meter in after if meter in before}
