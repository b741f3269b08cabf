"""The tables of `gpuconform profile spiking`."""

import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path

from gpuconform.profile.spiking.figures import ALONE, COPIES, SIMULATED_MS, BackEnd, Breakdown, Profile, Run, mean_rates
from gpuconform.report.terminal.tables import print_table, write_csv
from gpuconform.report.wording import printable

Table = list[list[str]]
"""The headings, and then the rows."""

MAX_RATES = 6
RATES = "firing (Hz)"
STAGE_HEADINGS = ["name", "launches", "seconds", "share (%)", "each (µs)"]


def print_profile(profile: Profile) -> None:
    for back_end in profile.back_ends:
        print(printable(f"{back_end.device.id}: {back_end.label}"))
    _show("Memory", _memory(profile), left=1)
    for network, back_end, run in profile.runs():
        for breakdown in breakdowns(run):
            title = f"{network} on {back_end.device.id}: {caption(back_end, breakdown)}"
            firing = f"{RATES}: {rates(run, breakdown.rates_hz)}"
            _show(f"{title}; {firing}", [STAGE_HEADINGS, *_stages(breakdown), _total(breakdown)], left=1)
    for name, text in fusions(profile).items():
        print(f"{name} is one launch of {text}.")
    _show("Batched against separate submissions, on the host's clock", _batching(profile), left=3)
    _show(f"A learning trial of {SIMULATED_MS} ms, on the host's clock", _trials(profile), left=2)
    print()
    for heading, text in ratios(profile):
        print(f"{heading}: {text}")
    for reason in profile.left_out:
        print(printable(f"Not timed: {reason}"))
    for problem in profile.problems():
        print(printable(f"No figure for {problem.reason}"))


def write_tables(profile: Profile, out: Path) -> None:
    stages = [["network", "back end", "measure", RATES, *STAGE_HEADINGS, "covers"]]
    for network, back_end, run in profile.runs():
        for one in (*run.kernels, run.apart):
            where = [network, back_end.device.id, caption(back_end, one), rates(run, one.rates_hz)]
            stages += [[*where, *cells, " ".join(one.covers[cells[0]])] for cells in _stages(one)]
    tables = {"trials": _trials(profile), "batching": _batching(profile), "memory": _memory(profile), "stages": stages}
    for name, table in tables.items():
        write_csv(out / f"{name}.csv", table)


def breakdowns(run: Run) -> list[Breakdown]:
    """The best that there is. The last is by stage."""
    return run.kernels if any(not _is_fused(one) for one in run.kernels) else [*run.kernels, run.apart]


def caption(back_end: BackEnd, breakdown: Breakdown) -> str:
    if breakdown.on_device_clock:
        return f"device time of a trial, by {'fused launch' if _is_fused(breakdown) else 'stage, unfused'}"
    return "a trial by stage" + ("" if back_end.device.kind == "cpu" else ", each with its submission and wait")


def fusions(profile: Profile) -> dict[str, str]:
    covers = {name: of for *_, run in profile.runs() for one in run.kernels for name, of in one.covers.items()}
    return {name: ", ".join(stages) for name, stages in covers.items() if len(stages) > 1}


def ratios(profile: Profile) -> Iterator[tuple[str, str]]:
    for back_end in profile.back_ends:
        if throughput := back_end.throughput_of_16:
            heading = f"Throughput of {COPIES} {ALONE} networks over one's, on {back_end.device.id}"
            yield heading, f"{throughput:.2f}"
        if speed_ups := profile.speed_up_over_cpu(back_end):
            yield f"Speed-up of {back_end.device.id} over the threaded CPU", _listed(speed_ups)
    if profile.vulkan_over_cuda:
        yield "Vulkan's time over CUDA's", _listed(profile.vulkan_over_cuda)


def rates(run: Run, rates_hz: dict[str, float]) -> str:
    """Each layer's in order, or the range of many."""
    values = list(rates_hz.values())
    each = " ".join(f"{rate:.1f}" for rate in values)
    text = each if len(values) <= MAX_RATES else f"{min(values):.1f} to {max(values):.1f}"
    return text + (f" ({flag})" if (flag := run.flag_of(rates_hz)) else "")


def _show(title: str, table: Table, left: int) -> None:
    if len(table) > 1:
        print(f"\n{title}")
        print_table(table[0], table[1:], left)


def _trials(profile: Profile) -> Table:
    table = [["network", "back end", "trials", "mean (ms)", "fastest", "slowest", "× real time", RATES]]
    for network, back_end, run in profile.runs():
        times_ms = [trial.ms for trial in run.trials]
        figures = (f"{ms:.2f}" for ms in (run.trial_ms, min(times_ms), max(times_ms)))
        speed = f"{run.times_real_time:.2f}" if run.times_real_time else "-"
        firing = rates(run, mean_rates(run.trials))
        table.append([network, back_end.device.id, str(len(times_ms)), *figures, speed, firing])
    return table


def _batching(profile: Profile) -> Table:
    table = [["network", "back end", "a submission", "trial (ms)", "over a whole trial's", RATES]]
    for network, back_end, run in profile.runs():
        if not run.batched:
            continue
        rows = [("1 stage, waited for", 1e3 * sum(run.apart.seconds.values()), run.apart.rates_hz)]
        for cycles, trials in run.batched.items():
            median_ms = statistics.median(trial.ms for trial in trials)
            rows.append((f"{cycles} cycle{'s' * (cycles > 1)}", median_ms, mean_rates(trials)))
        whole_ms = rows[-1][1]
        for name, ms, rates_hz in rows:
            table.append([network, back_end.device.id, name, f"{ms:.2f}", f"{ms / whole_ms:.2f}", rates(run, rates_hz)])
    return table


def _memory(profile: Profile) -> Table:
    table = [["network", "neurons", "neuron memory (MB)", "synapses", "synapse memory (MB)", "bytes a synapse"]]
    for network, m in {network: run.memory for network, _, run in profile.runs()}.items():
        neurons, synapses = (f"{size / 1e6:.2f}" for size in (m.neuron_bytes, m.synapse_bytes))
        table.append([network, str(m.neurons), neurons, str(m.synapses), synapses, f"{m.bytes_a_synapse:.1f}"])
    return table


def _stages(breakdown: Breakdown) -> Table:
    total, table = sum(breakdown.seconds.values()), []
    for name, count in breakdown.launches.items():
        seconds = breakdown.seconds[name]
        table.append(
            [name, str(count), f"{seconds:.6f}", f"{100 * seconds / total:.1f}", f"{1e6 * seconds / count:.1f}"]
        )
    return table


def _total(breakdown: Breakdown) -> list[str]:
    return ["total", str(sum(breakdown.launches.values())), f"{sum(breakdown.seconds.values()):.6f}", "", ""]


def _is_fused(breakdown: Breakdown) -> bool:
    return any(len(stages) > 1 for stages in breakdown.covers.values())


def _listed(by_network: Mapping[str, float]) -> str:
    return ", ".join(f"{network} {ratio:.2f}" for network, ratio in by_network.items())
