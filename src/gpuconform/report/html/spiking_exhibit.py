"""The plots, rasters and statements of `gpuconform profile spiking`."""

from collections.abc import Iterator

from gpuconform.profile.spiking.figures import SIMULATED_MS, TOGETHER, BackEnd, Profile, mean_rates
from gpuconform.report.html.profile_exhibit import MAX_PANELS, Band, Exhibit, Line, Panel, Plot, Raster, Statement
from gpuconform.report.terminal import spiking_profile as tables


def exhibit(profile: Profile) -> Exhibit:
    return Exhibit(
        "Spiking", list(_statements(profile)), list(plots(profile).values()), list(rasters(profile).values())
    )


def plots(profile: Profile) -> dict[str, Plot]:
    """By the stem of a file's name. A flagged network is a gap."""
    timed = [back_end for back_end in profile.back_ends if back_end.sound]
    if not timed:
        return {}
    lines = [
        Line(one.device.id, [one.times_real_time.get(network) for network in profile.networks], one.device.id)
        for one in timed
    ]
    title = f"Learning trials of {SIMULATED_MS} ms, on the host's clock"
    stages = list(next(iter(timed[0].sound.values())).apart.launches)
    panels = [_stage_panel(back_end, stages) for back_end in timed[:MAX_PANELS]]
    firing = {name: mean_rates(run.trials).values() for one in reversed(timed) for name, run in one.sound.items()}
    note = "Layers fire at (Hz): " + ", ".join(f"{name} {min(hz):.1f} to {max(hz):.1f}" for name, hz in firing.items())
    return {
        "speed": Plot(title, "network", profile.networks, [Panel("Times real time", lines)], note),
        "stages": Plot("One learning trial by stage, unfused", "", stages, panels, note),
    }


def rasters(profile: Profile) -> dict[str, Raster]:
    """By the stem of a file's name. Each is from the first back end that ran the network."""
    found: dict[str, Raster] = {}
    for network, back_end, run in profile.runs():
        if network != TOGETHER:
            rates_hz = run.trials[-1].rates_hz
            bands = [Band(f"{layer}, {rates_hz[layer]:.1f} Hz", rows) for layer, rows in run.spikes.items()]
            title = f"{network} on {back_end.device.id}: the last timed trial, evenly spaced neurons of each layer"
            found.setdefault(f"raster-{network}", Raster(title, SIMULATED_MS, bands))
    return found


def _statements(profile: Profile) -> Iterator[Statement]:
    yield Statement("Back ends", "; ".join(f"{one.device.id}: {one.label}" for one in profile.back_ends))
    yield from (Statement("Not timed", reason) for reason in profile.left_out)
    for problem in profile.problems():
        yield Statement("No figure", problem.reason)
    for network, back_end, run in profile.runs():
        if run.times_real_time:
            speed = f"{run.trial_ms:.2f} ms a trial, {run.times_real_time:.2f} × real time"
            firing = f"layers fire at {tables.rates(run, mean_rates(run.trials))} Hz"
            size = f"{run.memory.synapses:,} synapses of {run.memory.bytes_a_synapse:.1f} bytes"
            yield Statement(f"{network} on {back_end.device.id}", f"{speed}; {firing}; {size}")
    yield from (Statement(heading, text) for heading, text in tables.ratios(profile))


def _stage_panel(back_end: BackEnd, stages: list[str]) -> Panel:
    by_network = {network: tables.breakdowns(run)[-1] for network, run in back_end.sound.items()}
    lines = [Line(name, [1e3 * one.seconds[stage] for stage in stages], name) for name, one in by_network.items()]
    captions = dict.fromkeys(tables.caption(back_end, one) for one in by_network.values())
    return Panel(f"{back_end.device.id} (ms)", lines, "; ".join(captions))
