"""The memory of a decoder, against its closed form and against the room that it asks for."""

import torch

from gpuconform.core.finding import Finding
from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.kernels.decode.decoder import Decoder
from gpuconform.kernels.decode.network import Network, needed_bytes, require_room
from gpuconform.kernels.decode.parameters import random_parameters, random_prompt
from gpuconform.kernels.decode.switches import ALL_ON
from gpuconform.measure.allocations import track_allocations
from gpuconform.measure.usage import usage_of
from gpuconform.workloads.decode.cases import BATCHES, DecodeCase, checked_cases, full_cases


def metered_cases(device: Device, level: Level) -> list[DecodeCase]:
    """One of each architecture."""
    cases = checked_cases(device, level)
    return list({case.model: case for case in cases if case.switches == ALL_ON}.values())


def largest_cases(device: Device, level: Level) -> list[DecodeCase]:
    return [case for case in full_cases(device, level) if case.batch == max(BATCHES)]


def state_bytes(case: DecodeCase) -> int:
    """Keys and values, tokens with each sequence's position, and the rotary table."""
    model, capacity = case.model, case.prompt + case.generated
    cache = 2 * model.layers * case.batch * capacity * model.hidden * torch.float16.itemsize
    return cache + case.batch * (capacity + 1) * torch.int64.itemsize + capacity * model.rotary * torch.float32.itemsize


def holds_only_its_state(case: DecodeCase, device: Device) -> list[Finding]:
    _room(case, device)
    with track_allocations(device) as tracker:
        network = Network(random_parameters(case.model, device.torch, 0))
        network.layers(case.switches.combined)
        decoder, made = usage_of(lambda: _decoder(case, network), tracker)
        decoder.start(random_prompt(case.model, case.batch, case.prompt, 0))
        # On a GPU the first step is captured, and the graph keeps its logits.
        decoder.step()
        _, stepped = usage_of(lambda: [decoder.step().shape for _ in range(case.generated - 2)], tracker)
    replayed = [stepped.peaks_within("replayed steps", 0)] if device.is_cuda else []
    return [made.keeps("cache and tokens", state_bytes(case)), stepped.keeps("steps", 0), *replayed]


def peak_within_estimate(case: DecodeCase, device: Device) -> Finding:
    """From packing the weights to the last token."""

    def generate() -> None:
        decoder = _decoder(case, Network(random_parameters(case.model, device.torch, 0)))
        decoder.start(random_prompt(case.model, case.batch, case.prompt, 0))
        for _ in range(case.generated - 1):
            decoder.step()

    room_bytes = _room(case, device)
    with track_allocations(device) as tracker:
        return usage_of(generate, tracker)[1].peaks_within("room", room_bytes)


def _decoder(case: DecodeCase, network: Network) -> Decoder:
    return Decoder(network, case.batch, case.prompt + case.generated, case.switches)


def _room(case: DecodeCase, device: Device) -> int:
    room_bytes = needed_bytes(case.model, 4, 128, case.batch * (case.prompt + case.generated))
    require_room(case.model, room_bytes, device.torch)
    return room_bytes
