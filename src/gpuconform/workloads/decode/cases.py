"""Which generations each level checks, and running one."""

from dataclasses import dataclass, replace

from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.kernels.decode.decoder import Decoder
from gpuconform.kernels.decode.network import PackedNetwork, needed_bytes, require_room
from gpuconform.kernels.decode.parameters import Parameters
from gpuconform.kernels.decode.switches import ALL_ON, SWITCHES, Switches
from gpuconform.operators.quantized_gemm.models import MODELS, Model
from gpuconform.workloads.decode.judgement import Generation
from gpuconform.workloads.decode.random_model import random_parameters, random_prompt

PROMPT_TOKENS = 128
GENERATED_TOKENS = 128
BATCHES = (1, 16)
SHORT_CASE_LAYERS = 2
REFERENCE_COPIES = 6
"""The reference and the check hold at most this many copies of the widest float64 activations at once."""

STANDARD_BATCHES = {"vicuna7b": BATCHES, "vicuna13b": (1,), "dolly12b": (16,), "gptj6b": (1,), "gpt2xl": (16,)}


@dataclass(frozen=True)
class DecodeCase:
    """A generation on int4 weights in groups of 128. `prompt` and `generated` count tokens."""

    model: Model
    batch: int
    prompt: int
    generated: int
    switches: Switches = ALL_ON

    @property
    def id(self) -> str:
        return f"{self.model.id}-layers={self.model.layers}-batch={self.batch}-{self.switches.id}"

    @property
    def eager(self) -> "DecodeCase":
        return replace(self, switches=replace(self.switches, graph=False))


def checked_cases(device: Device, level: Level) -> list[DecodeCase]:
    """List short cases: every architecture with all optimizations, and Vicuna 7B without each in turn."""
    if level == Level.SMOKE:
        return []
    cases = [_short_case(name, batch, device) for name, batches in STANDARD_BATCHES.items() for batch in batches]
    for name in SWITCHES:
        if device.is_gpu or name != "graph":
            cases.append(_short_case("vicuna7b", 16, device, Switches.without(name)))
    return [*cases, _short_case("gpt2xl", 16, device, Switches.without(*SWITCHES))]


def replayed_cases(device: Device, level: Level) -> list[DecodeCase]:
    return [_short_case("vicuna7b", batch, device) for batch in BATCHES if device.is_gpu and level > Level.SMOKE]


def full_cases(device: Device, level: Level) -> list[DecodeCase]:
    models = MODELS.values() if device.is_gpu and level == Level.DEEP else ()
    return [DecodeCase(model, batch, PROMPT_TOKENS, GENERATED_TOKENS) for model in models for batch in BATCHES]


def generate(case: DecodeCase, device: Device, seed: int) -> tuple[Generation, Parameters]:
    """Run a case on seeded weights. Raise NotApplicable if it does not fit in the device's free memory."""
    model, length = case.model, case.prompt + case.generated
    widest = max(length * model.projections[model.up][1], case.generated * model.vocabulary)
    reference_bytes = REFERENCE_COPIES * 8 * case.batch * widest
    require_room(model, needed_bytes(model, 4, 128, case.batch * length) + reference_bytes, device.torch)
    parameters = random_parameters(model, device.torch, seed)
    decoder = Decoder(PackedNetwork(parameters), case.batch, length, case.switches)
    logits = decoder.generate(random_prompt(model, case.batch, case.prompt, seed), case.generated)
    return Generation(decoder.tokens, logits), parameters


def _short_case(name: str, batch: int, device: Device, switches: Switches = ALL_ON) -> DecodeCase:
    """Build a case of two layers. On a GPU its steps cross position 128, where a tile of the attention kernel ends."""
    if device.is_gpu:
        return DecodeCase(replace(MODELS[name], layers=SHORT_CASE_LAYERS), batch, 120, 16, switches)
    return DecodeCase(MODELS[name].shrunken(), min(batch, 3), 12, 5, switches)
