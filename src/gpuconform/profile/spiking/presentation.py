"""The ratios, tables and images of `gpuconform profile spiking`."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from gpuconform.core.outcomes import Verdict
from gpuconform.device.discovery import Device
from gpuconform.profile.plan import Profile, Row
from gpuconform.profile.section import Band, Image, Line, Panel, Plot, Raster, Statement, Table
from gpuconform.profile.spiking.figures import (
    COPIES,
    SIDE_BY_SIDE,
    SINGLE,
    Breakdown,
    NetworkFigures,
    NetworkStep,
    mean_rates,
)
from gpuconform.workloads.spiking.schedule import TRIAL_CYCLES

SIMULATED_MS = TRIAL_CYCLES
MAX_LISTED_RATES = 6
RATES = "firing (Hz)"
STAGE_HEADINGS = ["name", "launches", "seconds", "share (%)", "each (µs)"]

ByNetwork = Mapping[str, NetworkFigures]
Runs = Sequence[tuple[str, Device, NetworkFigures]]


def profile_of(
    devices: Sequence[Device], networks: list[str], rows: Mapping[NetworkStep, Row[NetworkFigures]], left_out: list[str]
) -> Profile:
    # The figures of a network's second step include those of its first, and replace them.
    timed = {d: {s.network: r.figures for s, r in rows.items() if s.subject == d.id and r.figures} for d in devices}
    healthy = {d: {n: run for n, run in timed[d].items() if not run.firing_problem(run.rates_hz)} for d in devices}
    runs = [(name, device, timed[device][name]) for name in networks for device in devices if name in timed[device]]
    labels = {d: next((run.hardware for run in timed[d].values()), str(d.hardware)) for d in devices}
    speeds = {d: {name: SIMULATED_MS / run.trial_ms for name, run in healthy[d].items()} for d in devices}

    by_kind = {device.kind: healthy[device] for device in devices}
    vulkan_over_cuda = _times_over(by_kind.get("vulkan", {}), by_kind.get("cuda", {}))
    speed_ups = {d.id: by for d in devices if d.kind != "cpu" and (by := _times_over(by_kind["cpu"], healthy[d]))}
    throughputs = {
        device: COPIES * _time_over(own[SINGLE], own[SIDE_BY_SIDE])
        for device, own in healthy.items()
        if SINGLE in own and SIDE_BY_SIDE in own
    }
    statements = [*_fusions(runs), *(Statement("Not timed", reason) for reason in left_out)]
    statements += [Statement(f"Times real time on {device.id}", _listed(by)) for device, by in speeds.items() if by]
    for device, ratio in throughputs.items():
        statements.append(
            Statement(f"Throughput of {COPIES} {SINGLE} networks over one's, on {device.id}", f"{ratio:.2f}")
        )
    statements += [Statement(f"Speed-up of {one} over the threaded CPU", _listed(by)) for one, by in speed_ups.items()]
    statements += [Statement("Vulkan's time over CUDA's", _listed(vulkan_over_cuda))] if vulkan_over_cuda else []

    problems = {s: r for s, r in rows.items() if r.verdict not in (Verdict.CONFORMS, Verdict.NOT_APPLICABLE)}
    fields: dict[str, object] = {
        # These are the first backend's even if it gave none: a peer's figures must not pass for its own.
        "summary": {
            "times_real_time": speeds[devices[0]],
            "throughput_of_16": throughputs.get(devices[0]),
            "speed_up_over_cpu": speed_ups,
            "vulkan_over_cuda": vulkan_over_cuda,
            "bytes_a_synapse": {name: run.memory.bytes_per_synapse for name, _, run in runs},
        },
        "problems": [{"verdict": row.verdict, "reason": f"{step}: {row.reason}"} for step, row in problems.items()],
        "left_out": left_out,
        "back_ends": [
            {
                "device": device,
                "label": labels[device],
                "times_real_time": speeds[device],
                "runs": {name: _stored(run) for name, run in timed[device].items()},
                "failures": {
                    step.what: {"verdict": row.verdict, "reason": row.reason}
                    for step, row in problems.items()
                    if step.subject == device.id and not row.figures
                },
            }
            for device in devices
        ],
    }
    csv = {"memory": _memory(runs), "batching": _batching(runs), "trials": _trials(runs), "stages": _stages_csv(runs)}
    tables = [csv["memory"], *_stage_tables(runs), csv["batching"], csv["trials"]]
    preamble = [f"{device.id}: {label}" for device, label in labels.items()]
    images = {**_plots(networks, {d: own for d, own in healthy.items() if own}, speeds), **_rasters(runs)}
    return Profile("Spiking", preamble, tables, statements, fields, csv, images)


def _stored(run: NetworkFigures) -> dict[str, object]:
    """profile.json holds the spikes in its rasters, and the hardware as the backend's label."""
    return {name: value for name, value in vars(run).items() if name not in ("spikes", "hardware")}


def _time_over(run: NetworkFigures, other: NetworkFigures) -> float:
    """Compare the trials that both ran, since the work changes from one trial to the next."""
    shared = list(zip(run.trials, other.trials, strict=False))
    return sum(trial.ms for trial, _ in shared) / sum(trial.ms for _, trial in shared)


def _times_over(runs: ByNetwork, others: ByNetwork) -> dict[str, float]:
    return {name: _time_over(run, others[name]) for name, run in runs.items() if name in others}


def _fusions(runs: Runs) -> list[Statement]:
    covers = {name: stages for *_, run in runs for one in run.kernels for name, stages in one.covers.items()}
    return [Statement(name, f"one launch of {', '.join(stages)}") for name, stages in covers.items() if len(stages) > 1]


def _trials(runs: Runs) -> Table:
    rows = []
    for network, device, run in runs:
        times_ms = [trial.ms for trial in run.trials]
        figures = (f"{ms:.2f}" for ms in (run.trial_ms, min(times_ms), max(times_ms)))
        speed = "-" if run.firing_problem(run.rates_hz) else f"{SIMULATED_MS / run.trial_ms:.2f}"
        rows.append([network, device.id, str(len(times_ms)), *figures, speed, _rates(run, run.rates_hz)])
    headings = ["network", "back end", "trials", "mean (ms)", "fastest", "slowest", "× real time", RATES]
    return Table(f"A learning trial of {SIMULATED_MS} ms, on the host's clock", headings, rows, left=2)


def _batching(runs: Runs) -> Table:
    rows = []
    for network, device, run in runs:
        sizes = [("1 stage, waited for", 1e3 * sum(run.apart.seconds.values()), run.apart.rates_hz)]
        for cycles, trials in run.batched.items():
            median_ms = statistics.median(trial.ms for trial in trials)
            sizes.append((f"{cycles} cycle{'s' * (cycles > 1)}", median_ms, mean_rates(trials)))
        for size, ms, rates_hz in sizes if run.batched else ():
            rows.append([network, device.id, size, f"{ms:.2f}", f"{ms / sizes[-1][1]:.2f}", _rates(run, rates_hz)])
    headings = ["network", "back end", "a submission", "trial (ms)", "over a whole trial's", RATES]
    return Table("Batched against separate submissions, on the host's clock", headings, rows, left=3)


def _memory(runs: Runs) -> Table:
    rows = []
    for network, m in {network: run.memory for network, _, run in runs}.items():
        neuron_mb, synapse_mb = (f"{size / 1e6:.2f}" for size in (m.neuron_bytes, m.synapse_bytes))
        rows.append([network, str(m.neurons), neuron_mb, str(m.synapses), synapse_mb, f"{m.bytes_per_synapse:.1f}"])
    headings = ["network", "neurons", "neuron memory (MB)", "synapses", "synapse memory (MB)", "bytes a synapse"]
    return Table("Memory", headings, rows)


def _stage_tables(runs: Runs) -> Iterator[Table]:
    for network, device, run in runs:
        for one in run.breakdowns:
            total = ["total", str(sum(one.launches.values())), f"{sum(one.seconds.values()):.6f}", "", ""]
            title = f"{network} on {device.id}: {_caption(device, one)}; {RATES}: {_rates(run, one.rates_hz)}"
            yield Table(title, STAGE_HEADINGS, [*_stage_rows(one), total])


def _stages_csv(runs: Runs) -> Table:
    rows = [
        [network, device.id, _caption(device, one), _rates(run, one.rates_hz), *cells, " ".join(one.covers[cells[0]])]
        for network, device, run in runs
        for one in (*run.kernels, run.apart)
        for cells in _stage_rows(one)
    ]
    return Table("", ["network", "back end", "measure", RATES, *STAGE_HEADINGS, "covers"], rows)


def _stage_rows(breakdown: Breakdown) -> Iterator[list[str]]:
    total = sum(breakdown.seconds.values())
    for name, count in breakdown.launches.items():
        seconds = breakdown.seconds[name]
        yield [name, str(count), f"{seconds:.6f}", f"{100 * seconds / total:.1f}", f"{1e6 * seconds / count:.1f}"]


def _plots(
    networks: list[str], healthy: Mapping[Device, ByNetwork], speeds: Mapping[Device, Mapping[str, float]]
) -> dict[str, Image]:
    """A silent or runaway network is a gap."""
    if not healthy:
        return {}
    runs = {name: run for own in reversed(list(healthy.values())) for name, run in own.items()}
    firing = {name: run.rates_hz.values() for name, run in runs.items()}
    note = "Layers fire at (Hz): " + ", ".join(f"{name} {min(hz):.1f} to {max(hz):.1f}" for name, hz in firing.items())
    stages, panels = list(next(iter(runs.values())).apart.launches), []
    for device, own in healthy.items():
        by_stage = {name: run.breakdowns[-1] for name, run in own.items()}
        lines = [Line(name, [1e3 * one.seconds[stage] for stage in stages], name) for name, one in by_stage.items()]
        captions = dict.fromkeys(_caption(device, one) for one in by_stage.values())
        panels.append(Panel(f"{device.id} (ms)", lines, "; ".join(captions)))
    speed = Panel("Times real time", [Line(d.id, [*map(speeds[d].get, networks)], d.id) for d in healthy])
    return {
        "speed": Plot(f"Learning trials of {SIMULATED_MS} ms, on the host's clock", "network", networks, [speed], note),
        "stages": Plot("One learning trial by stage, unfused", "", stages, panels, note),
    }


def _rasters(runs: Runs) -> dict[str, Image]:
    """Each raster is from the first backend that ran the network."""
    found: dict[str, Image] = {}
    for network, device, run in runs:
        if network != SIDE_BY_SIDE:
            bands = [Band(f"{layer}, {hz:.1f} Hz", run.spikes[layer]) for layer, hz in run.trials[-1].rates_hz.items()]
            title = f"{network} on {device.id}: the last timed trial, evenly spaced neurons of each layer"
            found.setdefault(f"raster-{network}", Raster(title, SIMULATED_MS, bands))
    return found


def _caption(device: Device, breakdown: Breakdown) -> str:
    if breakdown.on_device_clock:
        return f"device time of a trial, by {'fused launch' if breakdown.is_fused else 'stage, unfused'}"
    return "a trial by stage" + ("" if device.kind == "cpu" else ", each with its submission and wait")


def _rates(run: NetworkFigures, rates_hz: Mapping[str, float]) -> str:
    """List each layer's rate in order, or the range of many."""
    values = list(rates_hz.values())
    each = " ".join(f"{rate:.1f}" for rate in values)
    text = each if len(values) <= MAX_LISTED_RATES else f"{min(values):.1f} to {max(values):.1f}"
    return text + (f" ({problem})" if (problem := run.firing_problem(rates_hz)) else "")


def _listed(by_network: Mapping[str, float]) -> str:
    return ", ".join(f"{network} {ratio:.2f}" for network, ratio in by_network.items())
