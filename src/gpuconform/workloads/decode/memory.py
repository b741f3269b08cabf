"""Checking a decoder's memory against the size of its state, and against its own estimate of its peak."""

import torch

from gpuconform.core.finding import Finding
from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.kernels.decode.decoder import Decoder
from gpuconform.kernels.decode.network import PackedNetwork, needed_bytes, require_room
from gpuconform.kernels.decode.switches import ALL_ON
from gpuconform.measure.allocations import track_allocations
from gpuconform.measure.usage import usage_of
from gpuconform.workloads.decode.cases import BATCHES, DecodeCase, checked_cases, full_cases
from gpuconform.workloads.decode.random_model import random_parameters, random_prompt


def metered_cases(device: Device, level: Level) -> list[DecodeCase]:
    """List one short case of each architecture."""
    cases = checked_cases(device, level)
    return list({case.model: case for case in cases if case.switches == ALL_ON}.values())


def largest_cases(device: Device, level: Level) -> list[DecodeCase]:
    return [case for case in full_cases(device, level) if case.batch == max(BATCHES)]


def state_bytes(case: DecodeCase) -> int:
    """Add up the KV cache, the tokens with each sequence's position, and the rotary table."""
    model, capacity = case.model, case.prompt + case.generated
    cache = 2 * model.layers * case.batch * capacity * model.hidden * torch.float16.itemsize
    return cache + case.batch * (capacity + 1) * torch.int64.itemsize + capacity * model.rotary * torch.float32.itemsize


def holds_only_its_state(case: DecodeCase, device: Device) -> list[Finding]:
    """Check that a new decoder holds exactly `state_bytes`, and that its steps add nothing."""
    _require_estimate(case, device)
    with track_allocations(device) as tracker:
        network = PackedNetwork(random_parameters(case.model, device.torch, 0))
        network.layers(case.switches.combined)
        decoder, construction = usage_of(lambda: _decoder(case, network), tracker)
        decoder.start(random_prompt(case.model, case.batch, case.prompt, 0))
        # On a GPU the first step is captured, and the graph keeps its logits.
        decoder.step()
        _, steps = usage_of(lambda: [decoder.step().shape for _ in range(case.generated - 2)], tracker)
    replayed = [steps.peaks_within("replayed steps", 0)] if device.is_cuda else []
    return [construction.keeps("cache and tokens", state_bytes(case)), steps.keeps("steps", 0), *replayed]


def peak_within_estimate(case: DecodeCase, device: Device) -> Finding:
    """Check that the peak, from packing the weights to the last token, is within `needed_bytes`."""

    def generate() -> None:
        decoder = _decoder(case, PackedNetwork(random_parameters(case.model, device.torch, 0)))
        decoder.start(random_prompt(case.model, case.batch, case.prompt, 0))
        for _ in range(case.generated - 1):
            decoder.step()

    estimate_bytes = _require_estimate(case, device)
    with track_allocations(device) as tracker:
        return usage_of(generate, tracker)[1].peaks_within("room", estimate_bytes)


def _decoder(case: DecodeCase, network: PackedNetwork) -> Decoder:
    return Decoder(network, case.batch, case.prompt + case.generated, case.switches)


def _require_estimate(case: DecodeCase, device: Device) -> int:
    """Return the decoder's estimate of its peak. Raise NotApplicable if so much is not free."""
    estimate_bytes = needed_bytes(case.model, 4, 128, case.batch * (case.prompt + case.generated))
    require_room(case.model, estimate_bytes, device.torch)
    return estimate_bytes
