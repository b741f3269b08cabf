"""`gpuconform profile spiking`, on the CPU, on software Vulkan and on a fake GPU."""

import json
import time
from dataclasses import replace

import pytest
import torch
from system_programs import require

from gpuconform.cli import profile as profile_cli
from gpuconform.core.outcomes import ExitCode, FatalError
from gpuconform.device.discovery import Device, Hardware, find_devices
from gpuconform.device.processes import ProcessCrashed
from gpuconform.device.vulkan import NoVulkan
from gpuconform.profile import runner
from gpuconform.profile.plan import Row
from gpuconform.profile.spiking import clocks, plan
from gpuconform.profile.spiking.figures import NetworkStep, Trial
from gpuconform.report.html.profiles import read_profiles
from gpuconform.workloads.spiking.backends import engine_on
from gpuconform.workloads.spiking.engines import HostEngine
from gpuconform.workloads.spiking.network import Inhibition, bench
from gpuconform.workloads.spiking.schedule import submissions
from gpuconform.workloads.spiking.simulation import Simulation
from gpuconform.workloads.spiking.translate.cuda import kernel_name


@pytest.fixture
def spiking(profile, in_process):
    return lambda *arguments: profile("spiking", "--trials=2", *arguments)


@pytest.fixture
def beside_a_gpu(fake_gpu, monkeypatch):
    """The GPU's engine is the CPU's, and its trace gives every launch 1 µs."""

    def no_vulkan(device):
        raise NoVulkan("no driver")

    monkeypatch.setattr(profile_cli, "vulkan_device_of", no_vulkan)
    monkeypatch.setattr(clocks, "engine_on", lambda device: HostEngine)
    monkeypatch.setattr(clocks, "CudaEngine", HostEngine)
    monkeypatch.setattr(clocks, "traced", lambda engine, launches, activity: [(launch, 1e-6) for launch in launches])


def test_the_tables_the_summary_and_the_raster_agree(spiking, tmp_path):
    result = spiking("--networks=small")
    assert result.exit_code == 0, result.stdout
    document = result.document
    times_ms = [trial["ms"] for trial in document["back_ends"][0]["runs"]["small"]["trials"]]
    assert document["summary"]["times_real_time"] == {"small": pytest.approx(2 * 200 / sum(times_ms))}
    assert [row["× real time"] for row in result.csv["trials"]] == [f"{2 * 200 / sum(times_ms):.2f}"]
    assert document["summary"]["bytes_a_synapse"] == {"small": 40}
    stages = {row["name"]: row for row in result.csv["stages"]}
    assert (stages["syn_ca_send"]["launches"], stages["dwt"]["launches"]) == ("200", "1")
    assert sum(float(row["share (%)"]) for row in stages.values()) == pytest.approx(100, abs=1)
    batches = [row["a submission"] for row in result.csv["batching"]]
    assert batches == ["1 stage, waited for", "1 cycle", "10 cycles", "200 cycles"]
    assert {path.stem for path in tmp_path.glob("*.png")} == {"speed", "stages", "raster-small"}

    simulation = Simulation(network := bench(25), HostEngine)
    for pattern in network.random_patterns(plan.PATTERNS, seed=0)[: plan.WARM_UP_TRIALS + 2]:
        simulation.trial(pattern)
    rows = [row for band in result.section.rasters[0].bands for row in band.rows]
    assert rows == [column.nonzero()[0].tolist() for column in simulation.spikes().T]

    document["exhibit"]["rasters"][0]["bands"][0]["rows"][0] = [10**400]
    (tmp_path / "profile.json").write_text(json.dumps(document))
    with pytest.raises(FatalError, match="must fit in 200 cycles"):
        read_profiles([tmp_path])


@pytest.mark.parametrize(("inhibition", "flag"), [(Inhibition(gain=100), "silent"), (Inhibition(on=False), "runaway")])
def test_a_silent_or_runaway_network_gives_no_figure(spiking, inhibition, flag, monkeypatch):
    first, hidden, *rest = bench(25).layers
    network = replace(bench(25), layers=(first, replace(hidden, inhibition=inhibition), *rest))
    monkeypatch.setitem(plan.NETWORKS, "medium", lambda: network)
    result = spiking("--networks=medium")
    assert result.exit_code == ExitCode.NOT_JUDGED, result.stdout
    assert f"No figure (inconclusive): medium on cpu: {flag}: Hidden1 fires at" in result.stdout
    assert (result.document["summary"]["times_real_time"], len(result.document["problems"])) == ({}, 1)


def test_a_network_that_fails_loses_no_other(spiking, monkeypatch, tmp_path):
    def too_large():
        raise MemoryError("no room")

    monkeypatch.setitem(plan.NETWORKS, "huge", too_large)
    (stale := tmp_path / "raster-huge.png").touch()
    result = spiking("--networks=huge,small")
    assert (result.exit_code, stale.exists()) == (ExitCode.FAILED, False)
    assert "No figure (failed): huge on cpu: MemoryError: no room" in result.stdout
    assert list(result.document["summary"]["times_real_time"]) == ["small"]


def test_a_gpu_gets_kernel_times_and_the_cpu_beside_it_stops_early(spiking, beside_a_gpu, monkeypatch):
    monkeypatch.setattr(plan, "PEER_MS", 1e-6)
    result = spiking("--networks=small", "--device=auto")
    assert result.exit_code == 0, result.stdout
    gpu, cpu = (backend["runs"]["small"] for backend in result.document["back_ends"])
    assert (len(gpu["trials"]), len(gpu["kernels"]), len(cpu["trials"]), cpu["batched"]) == (2, 2, 1, {})
    for words in (
        "by fused launch",
        "by stage, unfused",
        "one launch of",
        "Not timed: Vulkan: no driver",
        "of cuda0 over",
    ):
        assert words in result.stdout


def test_a_backend_that_crashes_keeps_its_finished_figures(spiking, beside_a_gpu, monkeypatch, tmp_path):
    call, saved_meanwhile = runner.Worker.call, []

    def crashing(worker, function, step, device, limit_s):
        if step == NetworkStep("medium", "cuda0"):
            raise ProcessCrashed("", -11)
        saved_meanwhile.append((tmp_path / "profile.json").exists())
        return call(worker, function, step, device, limit_s=limit_s)

    monkeypatch.setattr(runner.Worker, "call", crashing)
    result = spiking("--networks=small,medium")
    assert (result.exit_code, saved_meanwhile) == (ExitCode.FAILED, [False, True, True])
    assert "medium on cuda0: crash: the process ended with status -11" in result.stdout
    assert list(result.document["summary"]["times_real_time"]) == ["small"]
    assert set(result.document["back_ends"][1]["times_real_time"]) == {"small", "medium"}


def test_a_gpu_that_is_throttled_gives_no_figure(spiking, beside_a_gpu, monkeypatch):
    monkeypatch.setattr("gpuconform.device.nvml.slowdown", lambda uuid: "too hot")
    result = spiking("--networks=small")
    assert (result.exit_code, result.document["summary"]["times_real_time"]) == (ExitCode.UNFIT, {})


def test_ratios_are_over_the_trials_that_both_ran(h100, cpu):
    devices = [h100, Device("vulkan", Hardware("a GPU"), 0), cpu]
    (small := plan.SpikingPlan(devices, ["small"], 1, [])).start(cpu)
    run = small.measure(NetworkStep("small", "cpu"), cpu).figures

    def taking(*times_ms, rates_hz=run.trials[0].rates_hz):
        return Row(replace(run, trials=[Trial(ms, rates_hz) for ms in times_ms]))

    rows = {
        NetworkStep("medium", "cuda0"): taking(2, 6),
        NetworkStep("medium-x16", "cuda0"): taking(4, 12),
        NetworkStep("huge", "cuda0"): taking(10),
        NetworkStep("medium", "vulkan0"): taking(5, 7),
        NetworkStep("huge", "vulkan0"): taking(1, rates_hz={"Hidden1": 0.0}),
        NetworkStep("medium", "cpu"): taking(40),
    }
    presented = plan.SpikingPlan(devices, ["medium", "medium-x16", "huge"], 1, []).profile(rows)
    assert presented.fields["summary"] | {"bytes_a_synapse": None} == {
        "times_real_time": {"medium": 50, "medium-x16": 25, "huge": 20},
        "throughput_of_16": 8,
        "speed_up_over_cpu": {"cuda0": {"medium": 20}, "vulkan0": {"medium": 8}},
        "vulkan_over_cuda": {"medium": 1.5},
        "bytes_a_synapse": None,
    }
    assert (presented.statements[-1].heading, presented.statements[-1].text) == (
        "Vulkan's time over CUDA's",
        "medium 1.50",
    )


def test_a_trace_gives_each_kernel_to_its_launch_and_is_dropped_if_incomplete(monkeypatch):
    class Annotated(HostEngine):
        def run(self, launch):
            with torch.profiler.record_function(kernel_name(launch)):
                super().run(launch)

    simulation, launches = Simulation(bench(25), Annotated), submissions(learn=True, cycles=1)[0]
    readings = clocks.traced(simulation.engine, launches, torch.profiler.ProfilerActivity.CPU)
    assert [launch for launch, seconds in readings if 0 < seconds < 10] == list(launches)
    monkeypatch.setattr(clocks, "traced", lambda *_: readings)
    monkeypatch.setattr(clocks, "CudaEngine", HostEngine)
    assert clocks.kernel_times(simulation, simulation.network.pattern()) == []


def test_vulkan_s_timestamps_time_a_real_trial_within_the_host_s_time():
    require("Vulkan")
    (device,), network = find_devices("vulkan"), bench(25)
    (pattern,), (launches,) = network.random_patterns(1, seed=0), submissions(learn=True)
    stamped = Simulation(network, clocks.engine_with_a_clock(device))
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


def test_the_help_names_every_network():
    (option,) = (option for option in profile_cli.spiking.params if option.name == "networks")
    assert f"Of {', '.join(plan.NETWORKS)};" in option.help
