"""Files that release 0.1.0 wrote open whole. Its run judged a sound convolution, "mine", and a wrong one, "off"."""

import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from gpuconform.cli.main import main
from gpuconform.core.files import write_json
from gpuconform.core.levels import Level
from gpuconform.measure.readings import Timing
from gpuconform.operators.conv2d.layers import timed_cases
from gpuconform.results.baselines.gate import Gate
from gpuconform.results.baselines.lookup import DeviceBaselines
from gpuconform.results.baselines.storage import read_baseline
from gpuconform.results.record import read_run

RELEASED = Path(__file__).parents[1] / "golden" / "0.1.0"
(PINNED,) = Path(__file__).parents[3].glob("dev/benchmarks/gate-h100/*.json")


def leaves(value, at=()):
    if not isinstance(value, dict | list):
        return {at: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {place: leaf for key, part in parts for place, leaf in leaves(part, (*at, key)).items()}


@pytest.mark.parametrize(
    ("read", "path"),
    [
        (read_run, RELEASED / "run" / "results.json"),
        (read_baseline, RELEASED / "baselines" / "amd-epyc-1-threads.json"),
        (read_baseline, PINNED),
    ],
)
def test_every_value_is_kept(tmp_path, read, path):
    write_json(copy := tmp_path / "copy.json", read(path))
    assert leaves(json.loads(path.read_bytes())).items() <= leaves(json.loads(copy.read_bytes())).items()


@pytest.mark.parametrize(("us", "passes"), [(165.0, True), (330.0, False)])
def test_its_baseline_still_gates(us, passes):
    (device,) = read_run(RELEASED / "run").devices
    (case,) = (case for case in timed_cases(device, Level.SMOKE) if case.name == "alexnet.conv1")
    expected = DeviceBaselines([RELEASED / "baselines"], device, {"torch": "another"}).expected
    gate = Gate("conv", f"mine-fp32-{case.id}", device, expected, "", recording=False)
    assert (gate.latency(case, lambda: Timing((us,) * 7)).failure is None) == passes


@pytest.mark.parametrize(
    ("command", "exit_code", "said"),
    [
        ("report run --out=page.html", 0, "page.html"),
        ("compare run run", 0, "5 compared"),
        ("baseline show --baselines=baselines", 0, "162.90 µs"),
        ("baseline accept run -k mine --reason=meant --baselines=baselines", 0, "1 entries accepted"),
    ],
)
def test_commands_take_them(tmp_path, monkeypatch, command, exit_code, said):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert (result.exit_code, said in result.output) == (exit_code, True), result.output


def test_a_merge_says_the_same_with_its_summary_as_without(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))
    with_summary = CliRunner().invoke(main, ["fleet", "merge", "run"], catch_exceptions=False)
    Path("run/results.summary.json").unlink()
    without = CliRunner().invoke(main, ["fleet", "merge", "run"], catch_exceptions=False)
    assert (with_summary.exit_code, with_summary.output) == (1, without.output)
    assert "node01" in without.output
    assert "off-fp32" in without.output
