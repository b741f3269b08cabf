"""Files that release 0.1.0 wrote open whole.

run/ and baselines/ are of a real run on a CPU, which judged a sound convolution, "mine", and a wrong one, "off".
known-faults.toml is the one that it shipped. Its own code wrote made-up/ from invented records that set every field.
"""

import base64
import json
import shutil
import tomllib
import zlib
from dataclasses import asdict
from pathlib import Path

import pytest
from commands import run_command

from gpuconform.core.files import write_json
from gpuconform.core.levels import Level
from gpuconform.fleet import summary
from gpuconform.measure.readings import Timing
from gpuconform.operators.conv2d.layers import timed_cases
from gpuconform.results.baselines.gate import Gate
from gpuconform.results.baselines.lookup import DeviceBaselines
from gpuconform.results.baselines.storage import read_baseline
from gpuconform.results.known_faults.matching import FILE_NAME, FORMER_TESTS, SubjectFaults, read_known_faults
from gpuconform.results.record import read_run, read_run_in_bulk

RELEASED = Path(__file__).parents[1] / "golden" / "0.1.0"
(PINNED,) = Path(__file__).parents[3].glob("dev/benchmarks/gate-h100/*.json")
RUNS = ("run", "made-up")


def leaves(value, path=()):
    """Map the path of each plain value in a document to that value."""
    if not isinstance(value, dict | list | tuple):
        return {path: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {where: leaf for key, part in parts for where, leaf in leaves(part, (*path, key)).items()}


@pytest.mark.parametrize(
    ("read", "path"),
    [
        *((read, RELEASED / run / "results.json") for read in (read_run, read_run_in_bulk) for run in RUNS),
        (read_baseline, RELEASED / "baselines" / "amd-epyc-1-threads.json"),
        (read_baseline, RELEASED / "made-up" / "baseline.json"),
        (read_baseline, PINNED),
    ],
)
def test_every_value_is_kept(tmp_path, read, path):
    write_json(copy := tmp_path / "copy.json", read(path))
    assert leaves(json.loads(path.read_bytes())).items() <= leaves(json.loads(copy.read_bytes())).items()


def test_every_known_fault_is_kept_and_still_holds(root, h100):
    stored = tomllib.loads((RELEASED / "baselines" / FILE_NAME).read_text())["fault"]
    faults = read_known_faults([RELEASED / "baselines"], [root / "tests"])
    assert len(stored) == 20
    assert leaves(stored).items() <= leaves({name: asdict(fault) for name, fault in faults.items()}).items()
    stack = {"cuda": "13.0", "cudnn": "9.19.0", "torch": "2.11.0+cu130", "triton": "3.6.0"}
    assert all(fault.holds_on(h100, stack) for fault in faults.values())


def test_a_known_fault_may_name_tests_that_have_been_renamed_or_removed(root, tmp_path):
    entry = f"subjects = ['conv/*']\ncases = 'RMS'\nversions = {{}}\nreason = ''\nshown_by = {list(FORMER_TESTS)}"
    (tmp_path / FILE_NAME).write_text(f"format_version = 1\n[fault.mine]\n{entry}")
    faults, renamed = read_known_faults([tmp_path], [root / "tests"]), "test_every_layer_is_within_its_bounds"
    assert f"def {renamed}(" in (root / "tests/test_conv_networks.py").read_text()
    assert SubjectFaults(faults, "conv/mine-fp32", f"{renamed}[mine-fp32-vgg19]").missing_from([]) == ["mine"]


@pytest.mark.parametrize("run", RUNS)
def test_a_summary_is_rebuilt_from_its_results_with_all_that_it_held(run):
    """It lacks the names of the tests. The release never read one without its results.json either."""
    path = RELEASED / run / "results.json"
    assert summary.stored_summary(path) is None
    stored, rebuilt = json.loads(path.with_name(summary.FILE_NAME).read_bytes())["run"], summary.summarize(path)
    assert stored.pop("elsewhere") == asdict(rebuilt.without_device)
    for old, new in zip(stored.pop("devices"), rebuilt.devices, strict=True):
        assert leaves(old.pop("device")).items() <= leaves(asdict(new.device)).items()
        assert old.pop("tally") == asdict(new.verdicts)
        for field, packed in old.items():
            names, values = (base64.b64decode(packed[part]) for part in ("names", "values"))
            assert json.loads(zlib.decompress(names)) == summary.unpack_names(getattr(new, field).names)
            assert values == getattr(new, field).values
    assert leaves(stored).items() <= leaves(asdict(rebuilt.header)).items()


@pytest.mark.parametrize(("us", "passes"), [(165.0, True), (330.0, False)])
def test_its_baseline_still_gates(us, passes):
    (device,) = read_run(RELEASED / "run").devices
    (case,) = (case for case in timed_cases(device, Level.SMOKE) if case.name == "alexnet.conv1")
    expected = DeviceBaselines([RELEASED / "baselines"], device, {"torch": "another"}).expected
    gate = Gate("conv", f"mine-fp32-{case.id}", device, expected, "", recording=False)
    assert (gate.latency(case, lambda: Timing((us,) * 7)).failure is None) == passes


@pytest.mark.parametrize(
    ("command", "exit_code", "message"),
    [
        ("report run --out=page.html", 0, "page.html"),
        ("report made-up run --out=page.html", 0, "page.html"),
        ("fleet merge run", 1, "off-fp32"),
        ("fleet merge made-up", 1, "node02"),
        ("compare run run", 0, "5 compared"),
        ("baseline show --baselines=baselines", 0, "162.90 µs"),
        ("baseline accept run -k mine --reason=meant --baselines=baselines", 0, "1 entries accepted"),
    ],
)
def test_commands_take_them(tmp_path, monkeypatch, command, exit_code, message):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))
    result = run_command(*command.split())
    assert (result.exit_code, message in result.output) == (exit_code, True), result.output
