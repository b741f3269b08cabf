"""Timing whole generations, and the kernels of one step."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from gpuconform.core.outcomes import BusyOrThrottled, NotApplicable
from gpuconform.device import nvml
from gpuconform.device.discovery import Device
from gpuconform.device.errors import is_out_of_memory
from gpuconform.kernels.decode.decoder import Decoder
from gpuconform.kernels.decode.network import Network, needed_bytes, require_room
from gpuconform.kernels.decode.parameters import random_parameters, random_prompt
from gpuconform.kernels.decode.switches import ALL_ON, Switches
from gpuconform.measure.timer import sample_unthrottled, time_calls
from gpuconform.operators.quantized_gemm.models import MODELS
from gpuconform.workloads.decode.cases import GENERATED_TOKENS, PROMPT_TOKENS

CPU_TOKENS = 8
HEADLINE = ("vicuna7b", "auto")


@dataclass(frozen=True)
class Run:
    model: str
    kernel: str
    batch: int
    switches: Switches = ALL_ON

    def __str__(self) -> str:
        without = f", without {' and '.join(self.switches.off)}" if self.switches.off else ""
        return f"{MODELS[self.model].title}, {self.kernel}, batch {self.batch}{without}"


@dataclass(frozen=True)
class KernelTime:
    """One launch's median time, and the launches in a step."""

    name: str
    median_us: float
    count: int

    @property
    def total_us(self) -> float:
        return self.median_us * self.count


@dataclass(frozen=True)
class Row:
    """Rates are those of each sequence. `tokens_per_second` counts the steps alone, and `with_prompt` all the time."""

    run: Run
    prompt_us: float
    step_us: float
    tokens_per_second: float
    with_prompt: float
    kernels: tuple[KernelTime, ...]


@dataclass(frozen=True)
class LeftOut:
    run: Run
    reason: str
    throttled: bool = False


def planned(models: Sequence[str], kernels: Sequence[str], batches: Sequence[int], off: Sequence[str]) -> list[Run]:
    """Every combination, and the first model and kernel without each optimization. Runs that share weights adjoin."""
    first, *others = ((model, kernel) for model in models for kernel in kernels)
    variants = sorted((ALL_ON, *map(Switches.without, off)), key=lambda switches: not switches.combined)
    runs = [Run(*first, batch, switches) for switches in variants for batch in batches]
    return runs + [Run(*pair, batch) for pair in others for batch in batches]


def time_runs(
    runs: Sequence[Run], device: Device, bits: int, group_size: int | None, repeats: int
) -> Iterator[Row | LeftOut]:
    """One result for each run, as it ends. Those of the first model also get times by kernel."""
    network: Network | None = None
    for run in runs:
        model = MODELS[run.model] if device.is_gpu else MODELS[run.model].shrunken()
        try:
            if not (run.switches.graph or device.is_gpu):
                raise NotApplicable("a CPU has no graphs")
            if network is None or (network.model, network.kernel) != (model, run.kernel):
                network = None
                needed = needed_bytes(model, bits, group_size, run.batch * sum(lengths(device)))
                require_room(model, needed, device.torch)
                network = Network(random_parameters(model, device.torch, 0, bits, group_size), run.kernel)
            yield _time(network, run, device, repeats, by_kernel=run.model == runs[0].model and run.switches.graph)
        except (NotApplicable, BusyOrThrottled) as reason:
            yield LeftOut(run, str(reason), throttled=isinstance(reason, BusyOrThrottled))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            yield LeftOut(run, f"{model.title} does not fit in the free memory at this batch")


def headline(rows: Sequence[Row]) -> dict[int, float]:
    """Tokens a second by batch, of Vicuna 7B with the best kernel and all optimizations."""
    return {row.run.batch: row.tokens_per_second for row in rows if row.run == Run(*HEADLINE, row.run.batch)}


def lengths(device: Device) -> tuple[int, int]:
    """The tokens of the prompt, and those generated."""
    return (PROMPT_TOKENS, GENERATED_TOKENS) if device.is_gpu else (CPU_TOKENS, CPU_TOKENS)


def _time(network: Network, run: Run, device: Device, repeats: int, by_kernel: bool) -> Row:
    """Generations are timed on the host's clock, since the cost of launching is part of what is compared."""
    length, generated = lengths(device)
    decoder = Decoder(network, run.batch, length + generated, run.switches)
    prompt, steps = random_prompt(network.model, run.batch, length, seed=0), generated - 1

    def advance(count: int) -> None:
        for _ in range(count):
            decoder.step()

    def prompt_sample_us() -> float:
        return _host_us(lambda: decoder.start(prompt), device)

    def steps_sample_us() -> float:
        decoder.start(prompt)
        return _host_us(lambda: advance(steps), device)

    def slowdown() -> str | None:
        return nvml.slowdown(device.uuid or "") if device.is_gpu else None

    # The first step compiles and captures, and the second is the graph's first launch.
    decoder.generate(prompt, 3)
    prompt_us, steps_us = (
        sample_unthrottled(s, slowdown, repeats).median_us for s in (prompt_sample_us, steps_sample_us)
    )
    kernels = []
    if by_kernel:
        decoder.start(prompt)
        advance(steps // 2)
        # A kernel's launches are timed in rotation over the layers, so each finds its weights and its cache cold.
        for name, calls in decoder.step_in_parts().items():
            kernels.append(KernelTime(name, time_calls(calls, device).median_us, len(calls)))
    return Row(
        run,
        prompt_us=prompt_us,
        step_us=steps_us / steps,
        tokens_per_second=1e6 * steps / steps_us,
        with_prompt=1e6 * generated / (prompt_us + steps_us),
        kernels=tuple(sorted(kernels, key=lambda kernel: -kernel.total_us)),
    )


def _host_us(call: Callable[[], object], device: Device) -> float:
    def now() -> float:
        if device.is_gpu:
            torch.cuda.synchronize(device.torch)
        return time.perf_counter()

    start = now()
    call()
    return (now() - start) * 1e6
