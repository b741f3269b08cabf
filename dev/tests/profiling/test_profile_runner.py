"""What all profiles share: the runner, the options, and the files of release 0.1.0."""

import csv
import json
from pathlib import Path
from typing import NamedTuple

import pytest

from gpuconform.cli import profile as profile_cli
from gpuconform.core.outcomes import BusyOrThrottled, ExitCode, FatalError, NotApplicable, Verdict
from gpuconform.profile import runner
from gpuconform.profile.plan import MAX_LISTED_REASONS, Plan, Profile, Row
from gpuconform.profile.section import Table

RELEASED = Path(__file__).parents[1] / "golden" / "0.1.0" / "profiles"


class SizeStep(NamedTuple):
    subject: str
    size: int


class ToyPlan(Plan):
    """A whole plan. Its subjects raise what they are given, and its figure is the step's size."""

    peers = ("peer",)

    def __init__(self, device, errors, sizes=(1, 2)):
        self.devices, self.errors, self.sizes = [device], errors, sizes

    def steps(self, device):
        return [SizeStep(subject, size) for size in self.sizes for subject in self.errors]

    def measure(self, step, device):
        if error := self.errors[step.subject]:
            raise error
        return Row(step.size)

    def present(self, rows):
        table = Table("Sizes", ["subject", "size"], [[s.subject, str(r.figures)] for s, r in rows.items() if r.figures])
        return Profile("Toy", ["A toy"], [table], [], {}, {"sizes": table})


def rows_of(plan):
    rows = runner.pending_rows(plan)
    runner.run_steps(plan, plan.devices[0], rows, lambda step: None)
    return rows


def test_a_new_plan_is_printed_and_written(in_process, cpu, tmp_path, capsys):
    profile_cli._run(ToyPlan(cpu, {"a": None, "b": NotApplicable("b: too \x1b[2J old")}), tmp_path)
    assert (tmp_path / "sizes.csv").read_text().split() == ["subject,size", "a,1", "a,2"]
    assert json.loads((tmp_path / "profile.json").read_bytes())["exhibit"]["tables"][0]["rows"] == [
        ["a", "1"],
        ["a", "2"],
    ]
    printed = capsys.readouterr()
    assert printed.out.endswith("size=2): too \\x1b[2J old\n")
    assert "timing 4 of 4" in printed.err


@pytest.mark.parametrize(
    ("errors", "code"),
    [
        ({"a": None, "b": ValueError(), "c": BusyOrThrottled()}, ExitCode.FAILED),
        ({"a": None, "b": FatalError("too large")}, ExitCode.FAILED),
        ({"a": None, "b": BusyOrThrottled()}, ExitCode.UNFIT),
        ({"a": None, "b": FatalError("lost", ExitCode.UNFIT)}, ExitCode.UNFIT),
        ({"peer": None, "a": NotApplicable()}, ExitCode.NOTHING_CHECKED),
    ],
)
def test_the_exit_code_is_that_of_the_worst_row(in_process, cpu, errors, code):
    plan = ToyPlan(cpu, errors)
    with pytest.raises(FatalError) as ended:
        runner.require_complete(plan, rows_of(plan))
    assert ended.value.exit_code == code


@pytest.mark.parametrize(
    ("fatal", "lost", "second"),
    [((Exception,), False, Verdict.NOT_RUN), ((), True, Verdict.NOT_RUN), ((), False, Verdict.FAILED)],
)
def test_a_subject_that_spoils_a_cuda_process_is_dropped(fake_gpu, monkeypatch, fatal, lost, second):
    monkeypatch.setattr(runner, "context_is_lost", lambda: lost)
    plan = ToyPlan(fake_gpu, {"bad": RuntimeError("illegal address"), "good": None})
    plan.fatal_errors = fatal
    assert [row.verdict for row in rows_of(plan).values()] == [
        Verdict.FAILED,
        Verdict.CONFORMS,
        second,
        Verdict.CONFORMS,
    ]


def test_a_subject_that_hangs_is_dropped(in_process, cpu, monkeypatch):
    def hang(worker, function, step, device, limit_s):
        raise runner.ProcessHung(f"no answer in {limit_s} s")

    monkeypatch.setattr(runner.Worker, "call", hang)
    plan = ToyPlan(cpu, {"a": None})
    plan.limit_s = 7
    first, second = rows_of(plan).values()
    assert (first.verdict, first.reason, second.verdict) == (Verdict.FAILED, "hang: no answer in 7 s", Verdict.NOT_RUN)


def test_failures_are_listed_last_and_a_cut_is_said(cpu):
    rows = {SizeStep("a", 0): Row(None, Verdict.FAILED, "wrong")}
    rows |= {
        SizeStep("b", size): Row(None, Verdict.NOT_APPLICABLE, str(size)) for size in range(MAX_LISTED_REASONS + 2)
    }
    first, *_, last = ToyPlan(cpu, {}).profile(rows).statements
    assert ("of b, for 3 more reasons" in first.text, last.heading) == (True, "No figure (failed)")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("conv --nets=resnet", "--nets: 'resnet' is not one of vgg19, alexnet"),
        ("conv --algorithms=cudnn", "--algorithms: 'cudnn' is not one of direct"),
        ("conv --batches=1,33", "--batches: 33 is not in the range"),
        ("conv --runs=0", "0 is not in the range"),
        ("conv --kernels=absent.py", "no such Python file"),
        ("decode --models=vicuna7b,llama", "--models: 'llama' is not one of vicuna7b, vicuna13b"),
        ("decode --kernels=", "--kernels: '' is not one of auto"),
        ("decode --switches=graphs", "--switches: 'graphs' is not one of combined, graph"),
        ("decode --batches=1,0", "--batches: 0 is not in the range"),
        ("decode --batches=many", "--batches: 'many' is not a valid integer"),
        ("spiking --networks=huge,tiny", "--networks: 'tiny' is not one of small, medium"),
        ("spiking --trials=0", "1<=x<=1000"),
    ],
)
def test_bad_usage_says_what_was_wrong(profile, arguments, message):
    result = profile(*arguments.split())
    assert (result.exit_code, message in result.stderr) == (ExitCode.BAD_INPUT, True), result.stderr


def field_paths(value, at=()):
    """The path of every field, with the items of a list merged."""
    if isinstance(value, list):
        return {path for item in value for path in field_paths(item, at)}
    return {at}.union(*(field_paths(value[key], (*at, key)) for key in value)) if isinstance(value, dict) else {at}


@pytest.mark.parametrize(
    "arguments",
    [
        "conv --nets=alexnet --batches=1 --algorithms=im2col-fp32,winograd-fp32",
        "qgemm --rows=1,16",
        "decode --models=gpt2xl,vicuna7b --kernels=auto --batches=1 --switches=graph,direct-cache --repeats=1",
        "spiking --networks=small --trials=2",
    ],
)
def test_the_command_that_made_a_released_file_still_writes_its_fields_and_columns(profile, in_process, arguments):
    result, released = profile(*arguments.split()), RELEASED / arguments.split()[0]
    assert result.exit_code == 0, result.stdout
    document = json.loads((released / "profile.json").read_bytes()) | {"stack": {}}
    assert field_paths(document) <= field_paths(result.document)
    assert set(result.csv) == {path.stem for path in released.glob("*.csv")}
    for stem, rows in result.csv.items():
        headings, *old_rows = csv.reader((released / f"{stem}.csv").read_text("utf-8").splitlines())
        assert (list(rows[0])[: len(headings)], len(rows)) == (headings, len(old_rows))
    assert result.section.tables
