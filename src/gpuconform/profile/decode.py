"""The plan of `gpuconform profile decode`: whole generations, and the kernels of one step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from gpuconform.core.outcomes import NotApplicable, Verdict
from gpuconform.device import nvml
from gpuconform.device.discovery import Device
from gpuconform.device.errors import is_out_of_memory
from gpuconform.kernels.decode.decoder import Decoder
from gpuconform.kernels.decode.network import PackedNetwork, needed_bytes, require_room
from gpuconform.kernels.decode.switches import ALL_ON, Switches
from gpuconform.measure.timer import sample_unthrottled, time_calls
from gpuconform.operators.quantized_gemm.models import MODELS
from gpuconform.profile.host_clock import host_us
from gpuconform.profile.plan import Plan, Profile, Row
from gpuconform.profile.section import Table
from gpuconform.workloads.decode.cases import GENERATED_TOKENS, PROMPT_TOKENS
from gpuconform.workloads.decode.random_model import random_parameters, random_prompt

CPU_TOKENS = 8
HEADLINE = ("vicuna7b", "auto")
KERNEL_HEADINGS = ["name", "time (µs)", "count", "total (µs)", "share (%)"]


@dataclass(frozen=True)
class Setting:
    model: str
    kernel: str
    batch: int
    switches: Switches = ALL_ON

    @property
    def subject(self) -> str:
        return self.kernel

    def __str__(self) -> str:
        without = f", without {' and '.join(self.switches.off)}" if self.switches.off else ""
        return f"{MODELS[self.model].title}, {self.kernel}, batch {self.batch}{without}"


@dataclass(frozen=True)
class KernelTime:
    """A kernel is launched `count` times in a step, and one launch takes `median_us`."""

    name: str
    median_us: float
    count: int

    @property
    def total_us(self) -> float:
        return self.median_us * self.count


@dataclass(frozen=True)
class Generation:
    """Rates are those of each sequence. `tokens_per_second` counts the steps alone, and `with_prompt` all the time."""

    run: Setting
    prompt_us: float
    step_us: float
    tokens_per_second: float
    with_prompt: float
    kernels: list[KernelTime]


@dataclass(frozen=True)
class UntimedSetting:
    run: Setting
    reason: str | None
    throttled: bool


def settings(
    models: Sequence[str], kernels: Sequence[str], batches: Sequence[int], off: Sequence[str]
) -> list[Setting]:
    """List every combination, and the first model and kernel without each optimization in `off`."""
    first, *others = ((model, kernel) for model in models for kernel in kernels)
    # Settings that share packed weights come one after another.
    variants = sorted((ALL_ON, *map(Switches.without, off)), key=lambda switches: not switches.combined)
    of_first = [Setting(*first, batch, switches) for switches in variants for batch in batches]
    return of_first + [Setting(*pair, batch) for pair in others for batch in batches]


class DecodePlan(Plan[Setting, Generation]):
    def __init__(self, device: Device, chosen: Sequence[Setting], bits: int, group: int | None, repeats: int) -> None:
        self.devices, self._settings, self._bits, self._group, self._repeats = [device], chosen, bits, group, repeats
        self._prompt, self._generated = (PROMPT_TOKENS, GENERATED_TOKENS) if device.is_gpu else (CPU_TOKENS,) * 2
        self._network: PackedNetwork | None = None

    def steps(self, device: Device) -> Sequence[Setting]:
        return self._settings

    def measure(self, step: Setting, device: Device) -> Row[Generation]:
        if not (step.switches.graph or device.is_gpu):
            raise NotApplicable("a CPU has no graphs")
        model = MODELS[step.model] if device.is_gpu else MODELS[step.model].shrunken()
        try:
            if self._network is None or (self._network.model, self._network.kernel) != (model, step.kernel):
                # The last network's memory is freed before the next is made.
                self._network = None
                tokens = step.batch * (self._prompt + self._generated)
                require_room(model, needed_bytes(model, self._bits, self._group, tokens), device.torch)
                self._network = PackedNetwork(
                    random_parameters(model, device.torch, 0, self._bits, self._group), step.kernel
                )
            return Row(self._generate(self._network, step, device))
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise NotApplicable(f"{model.title} does not fit in the free memory at this batch") from None
            raise

    def _generate(self, network: PackedNetwork, setting: Setting, device: Device) -> Generation:
        """Time generations on the host's clock, since the cost of launching is part of what is compared."""
        decoder = Decoder(network, setting.batch, self._prompt + self._generated, setting.switches)
        prompt, steps = random_prompt(network.model, setting.batch, self._prompt, seed=0), self._generated - 1

        def advance(count: int) -> None:
            for _ in range(count):
                decoder.step()

        def steps_sample_us() -> float:
            decoder.start(prompt)
            return host_us(partial(advance, steps), device)

        def slowdown() -> str | None:
            return nvml.slowdown(device.uuid or "") if device.is_gpu else None

        # The first step compiles and captures, and the second is the graph's first launch.
        decoder.generate(prompt, 3)
        samplers = partial(host_us, partial(decoder.start, prompt), device), steps_sample_us
        prompt_us, steps_us = (
            sample_unthrottled(sample_us, slowdown, self._repeats).median_us for sample_us in samplers
        )
        kernels = []
        if setting.model == self._settings[0].model and setting.switches.graph:
            decoder.start(prompt)
            advance(steps // 2)
            # A kernel's launches are timed in rotation over the layers, so each finds its weights and its cache cold.
            for name, calls in decoder.step_in_parts().items():
                kernels.append(KernelTime(name, time_calls(calls, device).median_us, len(calls)))
        kernels.sort(key=lambda kernel: -kernel.total_us)
        with_prompt = 1e6 * self._generated / (prompt_us + steps_us)
        return Generation(setting, prompt_us, steps_us / steps, 1e6 * steps / steps_us, with_prompt, kernels)

    def present(self, rows: Mapping[Setting, Row[Generation]]) -> Profile:
        (device,), timed = self.devices, {setting: row.figures for setting, row in rows.items() if row.figures}
        headings = ["model", "kernel", "batch", "decoding", "with prompt", "prompt (ms)", "step (µs)"]
        rates = Table("Tokens a second, of each sequence", headings, [], left=2)
        headings = ["model", "kernel", "optimization", "batch", "tokens/s with", "without", "speed-up"]
        switches = Table("What each optimization is worth", headings, [], left=3)
        kernels, by_kernel = Table("", ["model", "kernel", "batch", "without", *KERNEL_HEADINGS], []), []
        for setting, one in timed.items():
            names, batch, off = [setting.model, setting.kernel], str(setting.batch), setting.switches.off
            if not off:
                figures = one.tokens_per_second, one.with_prompt, one.prompt_us / 1e3, one.step_us
                rates.rows.append([*names, batch, *(f"{figure:.1f}" for figure in figures)])
            elif all_on := timed.get(Setting(setting.model, setting.kernel, setting.batch)):
                on, without = all_on.tokens_per_second, one.tokens_per_second
                switches.rows.append([*names, *off, batch, f"{on:.1f}", f"{without:.1f}", f"{on / without:.2f}"])
            by_kernel.append(_kernel_table(one))
            kernels.rows.extend([*names, batch, "+".join(off), *cells] for cells in by_kernel[-1].rows)

        scales = f"groups of {self._group}" if self._group else "one scale a row"
        tokens = f"{self._prompt} prompt tokens, {self._generated} generated"
        preamble = [f"{device.id}: {device.hardware}; int{self._bits}, {scales}; {tokens}"]
        if not device.is_gpu:
            preamble.append("On the CPU the models are shrunken, so these figures say nothing about the real ones.")
        untimed = [
            UntimedSetting(s, row.reason, row.verdict is Verdict.UNFIT) for s, row in rows.items() if s not in timed
        ]
        headline = {s.batch: one.tokens_per_second for s, one in timed.items() if s == Setting(*HEADLINE, s.batch)}
        fields: dict[str, object] = {
            "bits": self._bits,
            "group_size": str(self._group or "row"),
            "prompt": self._prompt,
            "generated": self._generated,
            "shrunken": not device.is_gpu,
            "rows": list(timed.values()),
            "left_out": untimed,
            "summary": {"tokens_per_second": headline},
        }
        csv = {"tokens": rates, "switches": switches, "kernels": kernels}
        return Profile("Decoding", preamble, [rates, switches, *by_kernel], [], fields, csv)


def _kernel_table(generation: Generation) -> Table:
    total_us = sum(kernel.total_us for kernel in generation.kernels)
    rows = [
        [k.name, f"{k.median_us:.2f}", str(k.count), f"{k.total_us:.1f}", f"{100 * k.total_us / total_us:.1f}"]
        for k in generation.kernels
    ]
    title = f"{generation.run}: the kernels take {total_us:.0f} µs apart, and a step {generation.step_us:.0f} µs"
    return Table(title, KERNEL_HEADINGS, rows)
