"""`gpuconform profile spiking`, on the CPU and on software Vulkan."""

import csv
import json
import time
from dataclasses import replace

import pytest
import torch
from click.testing import CliRunner
from system_programs import require

from gpuconform.cli import profile_spiking
from gpuconform.cli.main import main
from gpuconform.core.outcomes import ExitCode, FatalError
from gpuconform.device.discovery import Device, Hardware, find_devices
from gpuconform.profile.spiking import plan as profile
from gpuconform.profile.spiking import process as profile_process
from gpuconform.profile.spiking import stages as profile_stages
from gpuconform.profile.spiking.figures import BackEnd, Profile, Trial
from gpuconform.report.html import profile_plot, profile_raster
from gpuconform.report.html.profiles import image_address, read_profiles
from gpuconform.report.terminal import spiking_profile
from gpuconform.workloads.spiking.backends import engine_on
from gpuconform.workloads.spiking.engines import HostEngine
from gpuconform.workloads.spiking.network import Inhibition, bench
from gpuconform.workloads.spiking.schedule import submissions
from gpuconform.workloads.spiking.simulation import Simulation
from gpuconform.workloads.spiking.translate.cuda import kernel_name


def spiking(*arguments):
    return CliRunner().invoke(main, ["profile", "spiking", "--device=cpu", "--trials=2", *arguments])


def saved(folder):
    return json.loads((folder / "profile.json").read_text())


def table(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


@pytest.fixture
def no_images(monkeypatch):
    for module in (profile_plot, profile_raster):
        monkeypatch.setattr(module, "png", lambda _: b"")


@pytest.fixture(scope="module")
def small(cpu, tmp_path_factory):
    out = tmp_path_factory.mktemp("profile")
    result = spiking("--networks=small", f"--out={out}")
    assert result.exit_code == 0, result.output
    return out


@pytest.fixture(scope="module")
def run(cpu):
    return profile.time_back_end(cpu, profile.Plan(["small"], 1, peer=True), print).runs["small"]


def test_the_tables_and_the_summary_agree(small):
    document = saved(small)
    times_ms = [trial["ms"] for trial in document["back_ends"][0]["runs"]["small"]["trials"]]
    assert document["summary"]["times_real_time"] == {"small": pytest.approx(2 * 200 / sum(times_ms))}
    assert [row["× real time"] for row in table(small / "trials.csv")] == [f"{2 * 200 / sum(times_ms):.2f}"]
    assert document["summary"]["bytes_a_synapse"] == {"small": 40}
    stages = {row["name"]: row for row in table(small / "stages.csv")}
    assert (stages["syn_ca_send"]["launches"], stages["dwt"]["launches"]) == ("200", "1")
    assert sum(float(row["share (%)"]) for row in stages.values()) == pytest.approx(100, abs=1)
    batches = [row["a submission"] for row in table(small / "batching.csv")]
    assert batches == ["1 stage, waited for", "1 cycle", "10 cycles", "200 cycles"]


def test_the_page_draws_the_spikes_of_the_last_timed_trial(small):
    simulation = Simulation(network := bench(25), HostEngine)
    for pattern in network.random_patterns(profile.PATTERNS, seed=0)[: profile.WARM_UP_TRIALS + 2]:
        simulation.trial(pattern)
    ((raster,),) = (one.exhibit.rasters for one in read_profiles([small]).values())
    rows = [row for band in raster.bands for row in band.rows]
    assert rows == [column.nonzero()[0].tolist() for column in simulation.spikes().T]
    assert image_address(raster).startswith("data:image/png;base64,iVBOR")
    assert (small / "raster-small.png").read_bytes().startswith(b"\x89PNG")


def test_a_spike_outside_its_raster_is_bad_input(small, tmp_path):
    document = saved(small)
    document["exhibit"]["rasters"][0]["bands"][0]["rows"][0] = [10**400]
    (tmp_path / "profile.json").write_text(json.dumps(document))
    with pytest.raises(FatalError, match="must fit in 200 cycles"):
        read_profiles([tmp_path])


@pytest.mark.parametrize(("inhibition", "flag"), [(Inhibition(gain=100), "silent"), (Inhibition(on=False), "runaway")])
def test_a_silent_or_runaway_network_gives_no_figure(inhibition, flag, monkeypatch, no_images, tmp_path):
    first, hidden, *rest = bench(25).layers
    network = replace(bench(25), layers=(first, replace(hidden, inhibition=inhibition), *rest))
    monkeypatch.setitem(profile.NETWORKS, "medium", lambda: network)
    result = spiking("--networks=medium", f"--out={tmp_path}")
    assert result.exit_code == ExitCode.NOT_JUDGED, result.output
    assert f"No figure for medium on cpu: {flag}: Hidden1 fires at" in result.stdout
    assert saved(tmp_path)["summary"]["times_real_time"] == {}


def test_a_network_that_fails_loses_no_other(monkeypatch, no_images, tmp_path):
    def too_large():
        raise MemoryError("no room")

    monkeypatch.setitem(profile.NETWORKS, "huge", too_large)
    (stale := tmp_path / "raster-huge.png").touch()
    result = spiking("--networks=huge,small", f"--out={tmp_path}")
    assert not stale.exists()
    assert result.exit_code == ExitCode.FAILED
    assert "No figure for huge on cpu: MemoryError: no room" in result.stdout
    assert list(saved(tmp_path)["summary"]["times_real_time"]) == ["small"]


def test_a_back_end_that_crashes_keeps_its_finished_figures(h100, cpu, run, monkeypatch, no_images, tmp_path):
    def crash(function, device, plan, announce, keep):
        keep(BackEnd(device, "", {"small": run}))
        raise RuntimeError("the process died")

    monkeypatch.setattr(profile_spiking, "_back_ends", lambda *_: ([h100, cpu], ["Vulkan: no driver"]))
    monkeypatch.setattr(profile_process, "in_fresh_process", crash)
    monkeypatch.setattr(profile_process, "start_spares", lambda *_: None)
    result = spiking("--networks=small,medium", f"--out={tmp_path}")
    assert result.exit_code == ExitCode.FAILED
    assert "Not timed: Vulkan: no driver\nNo figure for medium on cuda0: RuntimeError: the process" in result.stdout
    document = saved(tmp_path)
    assert document["summary"]["times_real_time"] == {"small": run.times_real_time}
    assert set(document["back_ends"][1]["times_real_time"]) == {"small", "medium"}


def test_ratios_are_over_the_trials_that_both_ran(h100, cpu, run):
    def taking(*times_ms, rates_hz=run.trials[0].rates_hz):
        return replace(run, trials=[Trial(ms, rates_hz) for ms in times_ms])

    silent = taking(1, rates_hz={"Hidden1": 0.0})
    back_ends = [
        BackEnd(h100, "", {"medium": taking(2, 6), "medium-x16": taking(4, 12), "huge": taking(10)}),
        BackEnd(Device("vulkan", Hardware("a GPU"), 0), "", {"medium": taking(5, 7), "huge": silent}),
        BackEnd(cpu, "", {"medium": taking(40)}),
    ]
    whole = Profile(["medium", "medium-x16", "huge"], back_ends)
    assert whole.summary() | {"bytes_a_synapse": None} == {
        "times_real_time": {"medium": 50, "medium-x16": 25, "huge": 20},
        "throughput_of_16": 8,
        "speed_up_over_cpu": {"cuda0": {"medium": 20}, "vulkan0": {"medium": 8}},
        "vulkan_over_cuda": {"medium": 1.5},
        "bytes_a_synapse": None,
    }
    assert ("Vulkan's time over CUDA's", "medium 1.50") in spiking_profile.ratios(whole)


def test_a_slow_peer_stops_early(cpu, monkeypatch):
    monkeypatch.setattr(profile, "PEER_MS", 1e-6)
    peer = profile.time_back_end(cpu, profile.Plan(["small"], 5, peer=True), print).runs["small"]
    assert (len(peer.trials), peer.batched) == (1, {})


def test_a_trace_gives_each_kernel_to_its_launch_and_is_dropped_if_incomplete(monkeypatch):
    class Annotated(HostEngine):
        def run(self, launch):
            with torch.profiler.record_function(kernel_name(launch)):
                super().run(launch)

    simulation, launches = Simulation(bench(25), Annotated), submissions(learn=True, cycles=1)[0]
    readings = profile_stages.traced(simulation.engine, launches, torch.profiler.ProfilerActivity.CPU)
    assert [launch for launch, seconds in readings if 0 < seconds < 10] == list(launches)
    monkeypatch.setattr(profile_stages, "traced", lambda *_: readings)
    assert profile_stages.kernel_times(simulation, simulation.network.pattern()) == []


def test_vulkan_s_timestamps_time_a_real_trial_within_the_host_s_time():
    require("Vulkan")
    (device,), network = find_devices("vulkan"), bench(25)
    (pattern,), (launches,) = network.random_patterns(1, seed=0), submissions(learn=True)
    stamped = Simulation(network, profile_stages.engine_with_a_clock(device))
    plain = Simulation(network, engine_on(device))
    plain.trial(pattern)
    stamped.engine.write("pattern", pattern)
    start = time.perf_counter()
    seconds = stamped.engine.seconds_of(launches)
    assert sum(seconds) < time.perf_counter() - start
    assert len(seconds) == len(launches)
    assert min(seconds) > 1e-7
    assert plain.spikes().any()
    assert (stamped.spikes() == plain.spikes()).all()


@pytest.mark.parametrize(
    ("argument", "message"),
    [("--networks=huge,tiny", "'tiny' is not one of small, medium"), ("--trials=0", "1<=x<=1000")],
)
def test_bad_input_is_named(argument, message):
    result = spiking(argument)
    assert result.exit_code == ExitCode.BAD_INPUT
    assert message in result.stderr


def test_the_help_names_every_network():
    (option,) = (option for option in profile_spiking.spiking.params if option.name == "networks")
    assert f"Of {', '.join(profile.NETWORKS)};" in option.help
