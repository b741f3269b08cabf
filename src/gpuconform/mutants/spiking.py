"""Faults of the spiking engine under test. Each does something before, after or in place of a stage."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from gpuconform.device.discovery import Device
from gpuconform.mutants.mutant import Kind, Mutant, name_of
from gpuconform.workloads.spiking.engines import Buffer, CudaEngine, Engine, HostEngine

Run = Callable[[str], None]
Body = Callable[[Engine, str, Run], None]

MUTANTS: list[Mutant] = []

SMALL_NETWORK = "bit_identical and pooled"
"""A difference is located by a replay stage by stage, which takes the CPU long on a large network."""


def mutant(kind: Kind, cpu_sample: str | None = None) -> Callable[[Body], Body]:
    def add(body: Body) -> Body:
        applied = functools.partial(_around_stages, body)
        MUTANTS.append(Mutant("spiking", name_of(body), kind, applied, cpu_sample=cpu_sample))
        return body

    return add


@contextmanager
def _around_stages(body: Body, device: Device) -> Iterator[None]:
    """The engine that is the reference stays sound: the CPU's beside a GPU, or else the one with a single thread."""
    under_test = CudaEngine if device.is_gpu else HostEngine
    sound: Callable[..., None] = under_test.run

    def run(engine: Engine, launch: str) -> None:
        if isinstance(engine, HostEngine) and engine.threads == 1:
            return sound(engine, launch)
        for stage in engine.program.launches[launch].stages:
            body(engine, stage, functools.partial(sound, engine))
        return None

    # A graph would hold the launches, but not what a fault does on the host.
    with patch.object(under_test, "run", run), patch.object(under_test, "submit", Engine.submit):
        yield


@contextmanager
def _editing(engine: Engine, buffer: str) -> Iterator[Buffer]:
    values = engine.read(buffer)
    yield values
    engine.write(buffer, values)


@mutant(Kind.ORDER)
def spikes_sent_a_cycle_late(engine: Engine, stage: str, run: Run) -> None:
    if stage == "clear_volley":
        with _editing(engine, "volley") as volley:
            volley["t"] = engine.read("clock")["t"]
        run("send_spike")
    if stage != "send_spike":
        run(stage)


@mutant(Kind.ORDER)
def long_delays_cut_short(engine: Engine, stage: str, run: Run) -> None:
    if stage == "apply_exts":
        with _editing(engine, "projections") as projections:
            projections["slots"] = np.minimum(projections["slots"], 4)
    run(stage)


@mutant(Kind.ORDER)
def weights_from_a_stale_clock(engine: Engine, stage: str, run: Run) -> None:
    """axon's own GPU code has this fault."""
    if stage != "dwt":
        return run(stage)
    clock = engine.read("clock")
    with _editing(engine, "clock") as stale:
        stale["t"] -= 1
    run(stage)
    return engine.write("clock", clock)


@mutant(Kind.OVERFLOW, "volley")
def pool_total_wraps_at_65536(engine: Engine, stage: str, run: Run) -> None:
    run(stage)
    if stage == "gather_spikes":
        with _editing(engine, "pools") as pools:
            pools["sum_e_raw"] = pools["sum_e_raw"].astype(np.int64) % (2**40 // pools["size"].astype(np.int64))


@mutant(Kind.OVERFLOW, "volley")
def pool_total_wraps_at_512(engine: Engine, stage: str, run: Run) -> None:
    """axon's own GPU code has this fault: it sums in units of 2⁻²² at any pool size. Smaller totals stay exact here."""
    run(stage)
    if stage == "gather_spikes":
        with _editing(engine, "pools") as pools:
            period = 1024 * 2**24 // pools["size"].astype(np.int64)
            pools["sum_e_raw"] = (pools["sum_e_raw"] + period // 2) % period - period // 2


@mutant(Kind.ROUNDING, SMALL_NETWORK)
def one_multiply_add_contracted(engine: Engine, stage: str, run: Run) -> None:
    if stage != "cycle":
        return run(stage)
    before = engine.read("neurons")["ca_syn"]
    run(stage)
    with _editing(engine, "neurons") as neurons:
        # float64 holds the product of two float32 exactly.
        neurons["ca_syn"] = before + np.float64(np.float32(1 / 30)) * (8 * neurons["s"] - before).astype(np.float64)
    return None


@mutant(Kind.LAYOUT, SMALL_NETWORK)
def two_fields_swapped(engine: Engine, stage: str, run: Run) -> None:
    run(stage)
    if stage == "plus_phase":
        with _editing(engine, "neurons") as neurons:
            neurons["act_m"], neurons["act_p"] = neurons["act_p"].copy(), neurons["act_m"].copy()


@mutant(Kind.RACE, "bit_identical")
def one_update_lost_in_a_large_network(engine: Engine, stage: str, run: Run) -> None:
    if stage != "send_spike" or engine.counts["rings"] < 5000 or engine.read("clock")["t"][0] != 260:
        return run(stage)
    before = engine.read("rings")
    run(stage)
    with _editing(engine, "rings") as rings:
        last = np.flatnonzero(rings != before)[-1:]
        rings[last] = before[last]
    return None


@mutant(Kind.PRECISION, SMALL_NETWORK)
def subnormals_flushed(engine: Engine, stage: str, run: Run) -> None:
    run(stage)
    if stage == "cycle":
        with _editing(engine, "neurons") as neurons:
            for field in ("act", "cm", "s_m", "l_m"):
                neurons[field][np.abs(neurons[field]) < np.finfo(np.float32).smallest_normal] = 0
