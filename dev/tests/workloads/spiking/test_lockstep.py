"""Judging the whole model in lockstep: what WGSL allows passes, and small faults are named."""

import ctypes
import functools
import platform
import re
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from system_programs import software_adapter

from gpuconform.mutants.spiking_vulkan import VARIANTS, with_body
from gpuconform.workloads.spiking.engines import HostEngine
from gpuconform.workloads.spiking.intervals.cases import submission_equals_its_launches
from gpuconform.workloads.spiking.intervals.lockstep import LockstepChecker, check_in_lockstep, sampled_launches
from gpuconform.workloads.spiking.intervals.memory import BufferField
from gpuconform.workloads.spiking.network import bench, pooled
from gpuconform.workloads.spiking.simulation import Simulation
from gpuconform.workloads.spiking.vulkan import VulkanEngine

UPWARD, DOWNWARD = {"x86_64": (0x800, 0x400), "aarch64": (0x400000, 0x800000)}[platform.machine()]


@pytest.fixture(scope="module")
def judged():
    simulation = Simulation(pooled(72), HostEngine)
    samples = list(sampled_launches(simulation, seed=0, every=61))

    def checker_after(subject, *launches):
        checker = LockstepChecker(subject, simulation.engine, samples[0][1])
        for sample in (sample for sample in samples if sample[0] in launches or not launches):
            checker.launch(*sample)
        return checker

    return checker_after


def mesa(*arguments):
    return VulkanEngine(*arguments, software_adapter())


def host_wrapped_in(context):
    class Engine(HostEngine):
        def run(self, launch):
            self.threads = 1
            with context(self):
                super().run(launch)

    return Engine


def host_then_edit(buffer, edit):
    """Make a CPU engine that calls `edit(values, before)` on a buffer after each launch."""

    @contextmanager
    def editing(engine):
        before = engine.read(buffer)
        yield
        edit(values := engine.read(buffer), before)
        engine.write(buffer, values)

    return host_wrapped_in(editing)


@contextmanager
def arithmetic(rounding, flush, engine):
    library = ctypes.CDLL("libm.so.6")
    try:
        assert (library.fesetround(rounding), torch.set_flush_denormal(flush)) == (0, True)
        yield
    finally:
        library.fesetround(0), torch.set_flush_denormal(False)


@pytest.mark.parametrize(("rounding", "flush"), [(UPWARD, False), (DOWNWARD, True)], ids=["up", "down-and-flushed"])
def test_directed_rounding_and_flushing_conform(judged, rounding, flush):
    checker = judged(host_wrapped_in(functools.partial(arithmetic, rounding, flush)))
    finding = checker.finding()
    assert (finding.failure, 0 < finding.share <= 1) == (None, True)
    assert [finding.failure for finding in checker.tightness()] == [None, None]


def test_fused_and_reordered_arithmetic_conforms(judged):
    with with_body(*VARIANTS["fused-and-reordered"][1:]):
        finding = judged(mesa, "list_spikes", "inhibiting", "syn_ca_send", "dwt").finding()
    assert (finding.failure, finding.share > 0) == (None, True)


@pytest.mark.parametrize(
    ("launch", "change", "field"),
    [
        ("list_spikes", VARIANTS["half-precision-intermediate"][1:], "neurons.act_int"),
        ("new_state", ("fade", "return p_x - (p_rate + 2e-6f) * p_x;"), "neurons."),
    ],
    ids=["half-precision", "wrong-constant"],
)
def test_a_fault_in_the_shader_is_caught(judged, launch, change, field):
    with with_body(*change):
        assert f"stage {launch}: field {field}" in judged(mesa, launch).finding().failure


def test_a_failure_names_its_place_and_range_and_the_range_is_the_limit(judged):
    def with_v(value):
        def edit(neurons, before):
            neurons["v"][80] = value

        return re.search(named, judged(host_then_edit("neurons", edit), "cycle").finding().failure)

    named = (
        r"cycle (\d+) \(trial 0\), stage cycle: field neurons.v, index 80: got \S+ \(0x\w{8}\), allowed \[(.*), (.*)\]"
    )
    cycle, low, high = map(np.float32, with_v(np.nan).groups())
    assert cycle == 0
    assert high.view(np.int32) - low.view(np.int32) < 64
    for end, beyond in ((low, np.nextafter(low, -1)), (high, np.nextafter(high, 1))):
        assert (with_v(end)[1], with_v(beyond)[1]) == ("61", "0")


def lose_one(values, before):
    last = np.flatnonzero(values != before)[-1:]
    values[last] = before[last]


def count_one_more(pools, before):
    pools["spikes"][0] += 1


def flip_a_pad(neurons, before):
    neurons["pad0"][5] ^= 1


def negate_a_zero(tr, before):
    tr[3] = -0.0


def list_one_twice(spiking, before):
    spiking[1] = spiking[0]


@pytest.mark.parametrize(
    ("launch", "buffer", "edit", "named"),
    [
        ("send_spike", "rings", lose_one, "stage send_spike: field rings, index"),
        ("learning_and_gathering", "calcium", lose_one, "syn_ca_recv, gather_spikes): field calcium."),
        ("inhibiting", "pools", lose_one, "fusion inhibiting (lay_gi"),
        ("gather_spikes", "pools", count_one_more, "field pools.spikes, index 0: got 1 (0x00000001), allowed [0, 0]"),
        ("apply_exts", "neurons", flip_a_pad, "field neurons.pad0, index 5: got 1 (0x00000001), but nothing may"),
        ("tick", "tr", negate_a_zero, "field tr, index 3: got -0.0 (0x80000000), but nothing may"),
        ("list_spikes", "spiking", list_one_twice, "in any order: lacks"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_wrong_buffer_is_named(judged, launch, buffer, edit, named):
    assert named in judged(host_then_edit(buffer, edit), launch).finding().failure


def test_a_delay_off_by_one_is_caught(judged):
    @contextmanager
    def late(engine):
        volley = engine.read("volley")
        later = volley.copy()
        later["t"] += 1
        engine.write("volley", later)
        yield
        engine.write("volley", volley)

    assert "stage send_spike: field rings" in judged(host_wrapped_in(late), "send_spike").finding().failure


def test_spikes_may_be_listed_in_any_order(judged):
    reversals = []

    @contextmanager
    def reversing(engine):
        yield
        spiking, (count,) = engine.read("spiking"), engine.read("volley")["spikes"]
        spiking[:count] = spiking[:count][::-1].copy()
        reversals.append(count > 1)
        engine.write("spiking", spiking)

    assert (judged(host_wrapped_in(reversing), "list_spikes").finding().failure, any(reversals)) == (None, True)


def test_a_judgement_that_proves_little_fails(judged):
    checker = judged(HostEngine, "tick")
    assert checker.finding().failure is None
    assert all(finding.failure for finding in checker.tightness())
    checker = judged(HostEngine, "plus_phase")
    assert not any(finding.failure for finding in (checker.finding(), *checker.tightness()))
    checker.statistics.undecided = checker.statistics.thresholds // 50
    rl = BufferField("neurons", "rl")
    checker.statistics.loose[rl] = checker.statistics.reals[rl]
    undecided, loose = checker.tightness()
    assert ("either way" in undecided.failure, "100% of the values of neurons.rl" in loose.failure) == (True, True)


def test_a_silent_network_fails():
    network = bench(9)
    silent = replace(network, projections=tuple(replace(one, absolute=0) for one in network.projections))
    findings = check_in_lockstep(silent, HostEngine, seed=0, every=200)
    assert (findings[0].failure, "silent" in findings[-1].failure) == (None, True)


def test_a_submission_that_is_not_its_launches_fails():
    class DropsALaunch(HostEngine):
        def submit(self, launches):
            super().submit(launches[:-1])

    assert "field" in submission_equals_its_launches(bench(9), DropsALaunch, seed=0).failure


def test_sampling_needs_a_cycle_of_each_trial():
    with pytest.raises(ValueError, match="not one of 0"):
        check_in_lockstep(bench(9), HostEngine, seed=0, every=0)
