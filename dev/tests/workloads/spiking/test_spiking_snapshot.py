"""A file that is not this network's snapshot is refused. The conformance suite tests one that is."""

import json
import zipfile

import numpy as np
import pytest

from gpuconform.core.outcomes import FatalError
from gpuconform.workloads.spiking.engines import HostEngine
from gpuconform.workloads.spiking.network import bench
from gpuconform.workloads.spiking.simulation import Simulation
from gpuconform.workloads.spiking.snapshot import HEADER, resume, save

NETWORK = bench(4)


@pytest.fixture
def path(tmp_path):
    save(Simulation(NETWORK, HostEngine), path := tmp_path / "snapshot.zip")
    return path


def refusal(path, network=NETWORK):
    with pytest.raises(FatalError, match="cannot resume from") as error:
        resume(path, network, HostEngine)
    return str(error.value)


def header_with(**fields):
    return lambda content: json.dumps(json.loads(content) | fields)


def test_the_goals_and_the_count_of_trials_come_back(path):
    simulation = Simulation(NETWORK, HostEngine, seed=4)
    simulation.trial(NETWORK.pattern(Input=1))
    save(simulation, path)
    resumed = resume(path, NETWORK, HostEngine)
    assert resumed.learning_trials == 1
    assert (resumed.adaptation.goal == simulation.adaptation.goal).all()
    assert (resumed.adaptation.average == simulation.adaptation.average).all()


def test_a_file_cut_anywhere_or_damaged_is_refused(path):
    content = path.read_bytes()
    for length in np.linspace(0, len(content) - 1, 20, dtype=int):
        path.write_bytes(content[:length])
        assert "cut short" in refusal(path)
    middle = len(content) // 2
    path.write_bytes(content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :])
    assert "CRC" in refusal(path)


def test_a_foreign_or_missing_file_is_refused(path):
    assert "another network than 5x9" in refusal(path, bench(9))
    np.savez(other := path.with_name("other.npz"), w=np.zeros(3))
    assert "no snapshot" in refusal(other)
    assert "a\\nb: No such file" in refusal(path.with_name("a\nb"))


@pytest.mark.parametrize(
    ("member", "change", "problem"),
    [
        (HEADER, header_with(version=2), "format version 2"),
        (HEADER, header_with(learning_trials="7"), "no count"),
        (HEADER, lambda content: b"\xff", "no snapshot"),
        ("w", lambda content: content[4:], "w is too short"),
        ("w", lambda content: content * 2, "longer than"),
        ("neurons", lambda content: b"\x7f" + content[1:], "out of range"),
        ("clock", lambda content: b"\xff" * 4 + content[4:], "out of range"),
    ],
)
def test_an_intact_archive_with_wrong_content_is_refused(path, member, change, problem):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, change(content) if name == member else content)
    assert problem in refusal(path)


def test_a_trial_under_way_is_not_saved(path):
    simulation = Simulation(NETWORK, HostEngine)
    next(step for step in simulation.stepwise(NETWORK.pattern(Input=1)) if step.cycle == 3)
    with pytest.raises(ValueError, match="between two trials"):
        save(simulation, path)
