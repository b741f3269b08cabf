"""`gpuconform compare`, on records built in memory."""

import math
from dataclasses import replace

import pytest
from commands import run_command
from markdown_it import MarkdownIt

from gpuconform.core.files import write_json
from gpuconform.core.finding import Finding
from gpuconform.core.outcomes import ExitCode, Verdict
from gpuconform.device.discovery import Device, Hardware
from gpuconform.fleet.summary import summarize
from gpuconform.health.memory_errors import ecc
from gpuconform.health.recording import Recording
from gpuconform.results.record import CheckRecord, HealthFinding, Measurement, RunRecord, exit_code_of

MIB = 2**20
CARD = Device("cuda", Hardware("H100", None, 700), 0, "GPU-a")
SECOND = replace(CARD, index=1, uuid="GPU-b")


def record(name, verdict="conforms", *findings, on="cuda0", **fields):
    return CheckRecord(f"tests/test_toy.py::test_{name}[{on}-m=1]", Verdict(verdict), on, findings=findings, **fields)


def timed(us, verdict="conforms", on="cuda0", **fields):
    measurement = replace(Measurement("toy/latency/m=1", "abc", "us", us, 0.12 * us, (us,) * 3), **fields)
    return record("time", verdict, on=on, measurement=measurement)


def with_memory(size):
    return record("memory", measurement=Measurement("toy/memory/m=1", "abc", "bytes", size, MIB))


def with_error(share, digest=None):
    return record("values", "conforms", Finding("RMS bound", share, digest=digest))


def failing(*checks):
    return record("values", "failed", *(Finding(check, failure="wrong") for check in checks))


def known(*faults):
    return record("values", "known-fault", *(Finding("call", failure="wrong", known_fault=name) for name in faults))


def run(*tests, **fields):
    code = exit_code_of(test.verdict for test in tests)
    return replace(RunRecord("1", "2030", 1.0, "standard", 0, (CARD,), {"driver": "580"}, "", code, tests), **fields)


@pytest.fixture
def compare(tmp_path):
    def invoke(old, new, *options):
        write_json(tmp_path / "old.json", old)
        write_json(tmp_path / "results.json", new)
        return run_command("compare", tmp_path / "old.json", tmp_path, *options)

    return invoke


@pytest.mark.parametrize(
    ("old", "new", "exit_code", "message"),
    [
        (timed(100), timed(111), 0, "0 worse, 0 better"),
        (timed(100), timed(113), 1, "+13.0%, tolerance 12.0%"),
        (timed(100), timed(80), 0, "Times that got better"),
        (timed(100, baseline=100, tolerance=20), timed(118), 0, "0 worse"),
        (timed(50, baseline=100, tolerance=20), timed(62), 1, "tolerance 20.0%"),
        (timed(100), timed(120, samples=(101, 120, 130)), 6, "too noisy"),
        (timed(100), timed(50, case_hash="other"), 6, "the case has changed"),
        (timed(100), timed(math.nan), 1, "not a usable number"),
        (timed(math.nan, "failed"), timed(math.nan, "failed"), 1, "not a usable number"),
        (timed(100), timed(0), 1, "not a usable number"),
        (timed(math.nan), timed(100), 6, "OLD's figure"),
        (timed(100, tolerance=math.nan, baseline=100), timed(900), 6, "OLD's figure"),
        (timed(100), record("time"), 6, "NEW has no measurement"),
        (timed(100, "no-baseline"), timed(101, "no-baseline"), 0, "2 compared"),
        (timed(100, "no-baseline"), timed(130, "no-baseline"), 1, "Times that got worse"),
        (timed(100, "not-applicable"), timed(101, "not-applicable"), 0, "2 compared"),
        (timed(100, "not-applicable"), timed(130, "not-applicable"), 1, "Times that got worse"),
        (timed(100, "no-baseline"), timed(101, "not-applicable"), 0, "2 compared"),
        (timed(100), timed(130, "not-applicable"), 1, "Times that got worse"),
        (timed(100, "failed"), timed(100, "not-applicable"), 6, "Not judged"),
        (timed(100, "not-applicable"), record("time", "not-applicable"), 6, "Not judged"),
        (timed(100, "not-applicable"), None, 6, "absent"),
        (timed(100, "unfit"), timed(100, "no-baseline"), 6, "Not judged"),
        (timed(300, "inconclusive"), timed(100), 0, "0 better, 0 not judged, 1 judged only in NEW"),
        (timed(100), timed(100, "no-baseline"), 6, "Not judged"),
        (timed(100), timed(200, "inconclusive"), 6, "0 worse"),
        (timed(100), timed(200, "unfit"), 7, "0 worse"),
        (timed(130, "failed"), timed(200, "failed"), 1, "Times that got worse"),
        (with_memory(100 * MIB), with_memory(101 * MIB), 0, "0 worse"),
        (with_memory(0), with_memory(2 * MIB), 1, "+2.00 MiB, tolerance 1.00 MiB"),
        (with_memory(100 * MIB), with_memory(90 * MIB), 0, "Memory that got better"),
        (with_error(0.3), with_error(0.5), 0, "0 worse"),
        (with_error(0.0), with_error(0.04), 0, "0 worse"),
        (with_error(0.2), with_error(0.5), 1, "bounds, that got worse"),
        (with_error(0.5), with_error(0.2), 0, "bounds, that got better"),
        (with_error(0.5), with_error(math.nan), 1, "not a number"),
        (with_error(math.inf), with_error(math.inf), 1, "not a number"),
        (*[replace(with_error(math.nan), verdict=Verdict.FAILED)] * 2, 0, "0 worse"),
        (with_error(math.nan), with_error(0.9), 6, "OLD's is not a number"),
        (
            known("a"),
            replace(known("a"), findings=(*known("a").findings, Finding("fixed", known_fault="b"))),
            0,
            "0 worse",
        ),
        (with_error(0.5), failing("RMS bound"), 1, "Verdicts that got worse"),
        (with_error(0.5), known("a"), 1, "Verdicts that got worse"),
        (known("a"), known("a"), 0, "0 worse"),
        (known("a"), known("a", "b"), 1, "Verdicts that got worse"),
        (failing("shape"), with_error(0.5), 0, "Verdicts that got better"),
        (failing("shape"), failing("shape"), 0, "(exit 0); 1 still failing"),
        (failing("shape"), failing("shape", "dtype"), 1, "Verdicts that got worse"),
        (failing("shape"), failing(), 1, "Verdicts that got worse"),
        (failing("shape"), None, 6, "absent"),
        (with_error(0.5), None, 6, "absent"),
        (with_error(0.5), record("values", "not-run"), 6, "not-run"),
        (with_error(0.5), record("values", "not-applicable"), 6, "not-applicable"),
        (record("values", "not-run"), record("values", "not-run"), 6, "not-run"),
        (record("values", "not-applicable"), None, 0, "0 not judged"),
        (None, with_error(0.5), 0, "1 judged only in NEW"),
        (None, failing("shape"), 1, "Verdicts that got worse"),
        (None, timed(100, "no-baseline"), 6, "no-baseline"),
    ],
)
def test_the_exit_code_follows_from_what_became_of_a_test(compare, old, new, exit_code, message):
    result = compare(*(run(record("other"), *filter(None, [test])) for test in (old, new)))
    assert (result.exit_code, message in result.output) == (exit_code, True), result.output


@pytest.mark.parametrize("code", list(ExitCode)[1:])
def test_a_run_that_ended_badly_outside_its_tests_is_no_pass(compare, code):
    expected = ExitCode.NOT_JUDGED if code is ExitCode.NOTHING_CHECKED else code
    assert compare(run(timed(100)), run(timed(100), exit_code=code)).exit_code == expected


def with_ecc(*counts, uuid=CARD.uuid):
    """Make a run with a failed test, whose card had these counts of uncorrectable errors."""
    symptoms = ecc(Recording(uuid=uuid, samples=[{"ecc_uncorrected": count} for count in counts]))
    health = tuple(HealthFinding("cuda0", "ECC", *symptom) for symptom in symptoms)
    return run(failing("shape"), health=health, devices=(replace(CARD, uuid=uuid),))


@pytest.mark.parametrize(
    ("old", "new", "exit_code"),
    [
        (with_ecc(0, 0), with_ecc(0, 1), 7),
        (with_ecc(0, 0), with_ecc(1, 1), 1),
        (with_ecc(1, 1), with_ecc(2, 2), 1),
        (with_ecc(0, 0, uuid="MIG-a"), with_ecc(0, 1, uuid="MIG-a"), 1),
        (with_ecc(1, 1), with_ecc(1, 1), 0),
        (with_ecc(0, 1), with_ecc(1, 1), 0),
        (with_ecc(0, 0), with_ecc(1, 1, uuid="GPU-b"), 0),
    ],
)
def test_a_test_that_fails_in_both_runs_hides_no_new_memory_error(compare, old, new, exit_code):
    assert compare(old, new).exit_code == exit_code


def test_a_selection_is_a_change_of_the_setup_and_a_recorded_architecture_is_none(compare):
    old = run(timed(100), selection=())
    assert "-k 'a or b'" in compare(old, replace(old, selection=("-k", "a or b"))).output
    assert "are the same" in compare(old, replace(old, devices=(replace(CARD, architecture="sm_90"),))).output


def test_a_file_of_the_size_that_17_gpus_leave_is_read_as_a_merge_reads_it(compare, tmp_path):
    compare(run(timed(100)), run(timed(100), started="2030-01-01"))
    with (tmp_path / "results.json").open("ab") as file:
        file.write(b" " * 70 * MIB)
    assert run_command("compare", tmp_path / "old.json", tmp_path).exit_code == 0
    assert summarize(tmp_path / "results.json").header.started == "2030-01-01"


def test_something_worse_comes_before_everything_else(compare):
    new = run(timed(200), record("values", "unfit"), exit_code=ExitCode.INTERRUPTED)
    assert compare(run(timed(100), with_error(0.5), with_memory(0)), new).exit_code == 1


@pytest.mark.parametrize(
    "new", [run(), run(record("other")), run(timed(100, on="cpu"), devices=(Device("cpu", CARD.hardware),))]
)
def test_runs_with_nothing_in_common_are_no_pass(compare, new):
    assert compare(run(timed(100)), new).exit_code == 5


def test_another_card_at_another_index_pairs_up_and_is_named(compare):
    result = compare(run(timed(100)), run(timed(130, on="cuda1"), devices=(SECOND,), stack={"driver": "590"}))
    rows = [" ".join(line.split()) for line in result.output.splitlines()]
    assert result.exit_code == 1
    assert {"driver 580 590", "device cuda0, H100, 700 W, GPU-a cuda1, H100, 700 W, GPU-b"} <= set(rows)
    assert "1 compared, 1 worse, 0 better, 0 not judged" in result.output


def test_cards_pair_by_uuid_and_a_lost_one_is_no_pass(compare):
    old = run(timed(100), timed(200, on="cuda1"), devices=(CARD, SECOND))
    swapped = (replace(SECOND, index=0), replace(CARD, index=1))
    assert compare(old, run(timed(200), timed(100, on="cuda1"), devices=swapped)).exit_code == 0
    assert compare(old, run(timed(200), devices=swapped[:1])).exit_code == 6


def test_a_crash_that_names_no_device_meets_its_test(compare):
    crashed = replace(record("values", "failed", on="cuda1"), device="unknown")
    assert "1 compared, 1 worse" in compare(run(with_error(0.5)), run(crashed, devices=(SECOND,))).output


def test_changed_bits_are_listed_and_need_equal_seeds(compare):
    old, new = run(with_error(0.5, "aaaa")), run(with_error(0.5, "bbbb"))
    result = compare(old, new)
    assert (result.exit_code, "bbbb" in result.output, "changed in 1 of 1" in result.output) == (0, True, True)
    assert "changed in 0 of 1" in compare(old, old).output
    reseeded = compare(old, replace(new, seed=1)).output
    assert ("bbbb" in reseeded, "the seeds differ" in reseeded) == (False, True)


@pytest.mark.parametrize("other", [{"seed": 1}, {"level": "deep"}])
def test_errors_on_other_inputs_are_shown_and_raise_no_alarm(compare, other):
    result = compare(run(with_error(0.2)), run(with_error(0.5), **other))
    assert (result.exit_code, "differ on other inputs" in result.output) == (0, True)


def test_sections_come_in_order_and_a_long_one_keeps_its_rare_rows(compare):
    many = [record(f"gone{number}") for number in range(30)]
    old = run(*many, timed(100), with_memory(0), with_error(0.2, "aaaa"), record("a"), record("rare", "known-fault"))
    new = run(timed(200), with_memory(9 * MIB), with_error(0.9, "bbbb"), record("a", "failed"), stack={})
    output = compare(old, new).output
    words = ("Stack", "Verdicts", "Errors", "Memory", "Times", "Not judged (31)", "test_rare", "11 more", "Outputs")
    assert list(map(output.index, words)) == sorted(map(output.index, words))
    assert compare(old, new, "--all").output.count("test_gone") == 30


@pytest.mark.parametrize(
    "text",
    ["[bold red]x[/] :smile:", "a | b \\| c \\", "<img src=x> &amp; *a* _b_", "`` ` [a](b) @all", "www.example.org"],
)
def test_a_users_words_stay_text(compare, text):
    old, new = (
        run(with_error(0.5)),
        run(record("values", "failed", reason=f"{text}\n# next\x1b[2J"), stack={text: text}),
    )
    shown = f"{text} # next\\x1b[2J"
    assert shown in compare(old, new).output

    tokens = MarkdownIt("commonmark").enable("table").parse(compare(old, new, "--markdown").output)
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "code_inline"}
    assert {text, shown} <= {child.content for child in inline if child.type == "code_inline"}


def test_bad_input_names_its_cause(compare, tmp_path):
    twice = compare(run(timed(100)), run(timed(900), timed(100)))
    assert (twice.exit_code, "appears twice" in twice.output) == (4, True)
    (tmp_path / "old.json").write_text("{")
    for name, message in (("old.json", "corrupt or truncated"), ("absent", "cannot be read")):
        result = run_command("compare", tmp_path / name, tmp_path)
        assert (result.exit_code, f"{name}: {message}" in result.output) == (4, True)
