"""`gpuconform selftest` can fail. tox runs the real one."""

from dataclasses import replace

import pytest
from commands import run_command

from gpuconform import operators
from gpuconform.mutants import running
from gpuconform.mutants.catalogue import MUTANTS
from gpuconform.mutants.mutant import Kind

MISLABELLED = """
from dataclasses import replace
from gpuconform.device.discovery import cpu_device
from gpuconform.mutants.running import run_mutant
from gpuconform.mutants import conv
from gpuconform.mutants.catalogue import MUTANTS
from gpuconform.mutants.mutant import Kind

@conv.mutant(Kind.TAIL)
def raises(inputs):
    raise IndexError

for mutant, kind, keyword in (
    (MUTANTS["conv/float64-inside"], Kind.TAIL, "typical"),
    (MUTANTS["conv/output-truncated"], Kind.SOUND, "typical"),
    (conv.MUTANTS[-1], Kind.TAIL, "typical"),
    (MUTANTS["conv/float64-inside"], Kind.SOUND, "absent"),
):
    MUTANTS[mutant.id] = replace(mutant, kind=kind, keyword=keyword)
    print(run_mutant(mutant.id, cpu_device(), 0).outcome)
"""


def test_the_cpu_alone_has_50_faults_over_all_workloads_and_each_kind_has_one():
    faults = [mutant for mutant in MUTANTS.values() if mutant.kind is not Kind.SOUND and mutant.backend != "cuda"]
    assert len(faults) >= 50
    workloads = {"conv", "qgemm", "attention", "spiking", "vram", "soak", "collectives", *operators.__all__}
    assert {mutant.workload for mutant in faults} == workloads
    assert {mutant.kind for mutant in MUTANTS.values()} == set(Kind)


def test_a_survivor_a_false_alarm_and_a_mutant_that_proves_nothing_are_told_apart(python):
    assert python("-c", MISLABELLED).stdout.splitlines() == ["SURVIVED", "FALSE ALARM", "BROKEN", "BROKEN"]


@pytest.mark.parametrize(("outcome", "exit_code"), [("caught", 0), ("SURVIVED", 1), ("FALSE ALARM", 1), ("BROKEN", 1)])
def test_the_exit_code_follows_the_outcomes(monkeypatch, outcome, exit_code):
    monkeypatch.setattr(running, "run_mutants", lambda mutants, *_: [running.MutantResult(mutants[0].id, outcome, "")])
    assert run_command("selftest", "--device=cpu").exit_code == exit_code


def test_a_keyword_that_matches_nothing_is_no_pass():
    assert run_command("selftest", "--device=cpu", "-k", "absent").exit_code == 5


def test_a_small_card_gets_fewer_processes(cpu, h100):
    cards = [replace(h100, memory_bytes=gib * 2**30) for gib in (8, 24, 140)]
    assert [running.processes_for(device, 16) for device in (*cards, cpu)] == [1, 2, 8, 8]
