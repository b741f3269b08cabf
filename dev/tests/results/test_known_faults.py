"""Known faults excuse only what they describe, and their absence fails only where they were recorded."""

import ast
import math
from dataclasses import replace
from fnmatch import fnmatchcase

import pytest
import torch

from gpuconform.core.finding import CRASH, Finding
from gpuconform.core.levels import Level
from gpuconform.core.outcomes import FatalError
from gpuconform.operators.subjects import registered
from gpuconform.results.known_faults.matching import (
    FILE_NAME,
    SubjectFaults,
    describe_run,
    faults_on,
    read_known_faults,
)
from gpuconform.results.record import read_run
from gpuconform.runner.kernels import load_subjects

ENTRY = """
format_version = 1
[fault.odd]
subjects = ["toy/*"]
cases = 'odd length'
shown_by = ["test_shows", "test_fixed"]
hardware = "*"
versions = { torch = ">=2.11" }
reason = "It is odd."
"""
TESTS = """
def test_shows(check): check(Finding("bound", failure="at odd length"))
def test_fixed(check): check(Finding("bound"))
def test_other(check): check([Finding("bound", failure="at odd length"), Finding("bound", failure="at even length")])
"""
STACK = {"cuda": "13.0", "cudnn": "9.19.0", "torch": "2.11.0+cu130", "triton": "3.6.0"}


def faults_in(folder, text, encoding="utf-8"):
    (folder / FILE_NAME).write_text(text, encoding=encoding)
    return read_known_faults([folder])


def test_a_known_fault_is_listed_and_its_absence_or_another_fault_fails(small_suite, tmp_path):
    faults_in(tmp_path, f'recorded_on = [{{ torch = "{torch.__version__}" }}]' + ENTRY)
    result = small_suite(TESTS, "--baselines=.")
    verdicts = [test.verdict for test in read_run(tmp_path / "out" / "results.json").tests]
    assert verdicts == ["conforms", "known-fault", "failed", "failed"]
    assert "the known fault odd no longer shows" in result.stdout

    assert "Known faults   odd" in result.stdout


def test_on_another_stack_a_fix_is_listed_and_fails_nothing(small_suite, tmp_path):
    faults_in(tmp_path, ENTRY + 'recorded_on = [{ torch = "2.11.0+cu130" }]')
    result = small_suite(TESTS, "--baselines=.", "-k", "fixed")
    assert (result.returncode, "Fixed          odd" in result.stdout) == (0, True)


def test_an_entry_that_names_no_real_test_is_refused(tmp_path, root):
    (tmp_path / FILE_NAME).write_text(ENTRY)
    with pytest.raises(FatalError, match="fault > odd > shown_by: there is no test 'test_shows'"):
        read_known_faults([tmp_path], [root / "tests"])


@pytest.mark.parametrize(
    ("limit", "small", "others"),
    [("", 1.5, (1e6, math.inf, math.nan)), ("error_below = 0.002", 0.001, (0.5, math.inf, None))],
)
def test_a_larger_error_or_a_crash_is_another_fault_even_with_no_limit(tmp_path, limit, small, others):
    known = SubjectFaults(faults_in(tmp_path, ENTRY + limit), "toy/a", "test_shows")
    assert known.excuse(Finding("bound", failure="odd length", error=small)).known_fault == "odd"
    for error in others:
        assert not known.excuse(Finding("bound", failure="odd length", error=error)).known_fault
    assert not known.excuse(Finding(CRASH, failure="odd length")).known_fault


def test_a_fault_need_not_show_in_a_subject_that_only_may_reach_it(tmp_path):
    faults = faults_in(tmp_path, ENTRY + 'also_in = ["other/*"]')
    sure, perhaps = (SubjectFaults(faults, subject, "test_shows[a]") for subject in ("toy/a", "other/a"))
    assert (sure.missing_from([]), perhaps.missing_from([])) == (["odd"], [])
    assert perhaps.excuse(Finding("bound", failure="odd length")).known_fault == "odd"


@pytest.mark.parametrize(
    ("hardware", "stack", "holds"),
    [
        ("NVIDIA H100*", {"torch": "2.11.0+cu130"}, True),
        ("NVIDIA H100*", {"torch": "2.11.0a0+nightly"}, True),
        ("NVIDIA A100*", {"torch": "2.11.0"}, False),
        ("*", {"torch": "2.10.1"}, False),
        ("*", {"torch": "unknown"}, False),
    ],
)
def test_an_entry_holds_only_on_its_hardware_and_versions(tmp_path, h100, hardware, stack, holds):
    faults = faults_in(tmp_path, ENTRY.replace('hardware = "*"', f'hardware = "{hardware}"'))
    assert faults["odd"].holds_on(h100, stack) == holds


def test_only_a_crash_of_this_subject_is_left_out(tmp_path):
    plain, crashing = faults_in(tmp_path, ENTRY), faults_in(tmp_path, ENTRY + "crashes = true")
    asked = ((plain, "toy/a", "odd"), (crashing, "toy/a", "odd"), (crashing, "toy/a", "even"), (crashing, "b", "odd"))
    avoided = [SubjectFaults(faults, subject, "").avoid(f"{length} length") for faults, subject, length in asked]
    assert avoided == [None, "odd", None, None]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("'odd length'", "'.*'", "fault > odd: .*matches every failure"),
        ("'odd length'", "'('", "fault > odd: .*no regular expression"),
        ('["test_shows", "test_fixed"]', "[]", "shown_by must name a test"),
        ('["toy/*"]', '"toy/*"', "fault > odd > subjects"),
        ("reason", "raeson", "fault > odd > r"),
        (">=2.11", "2.11", "fault > odd: .*2.11"),
        ("torch =", "pytorch =", "fault > odd: .*pytorch"),
        ("= 1", "= 2", "format_version is 2"),
        ("[fault.odd]", "[fault.odd", "not TOML"),
    ],
)
def test_a_bad_entry_is_named(tmp_path, old, new, message):
    with pytest.raises(FatalError, match=f"{FILE_NAME}: .*{message}"):
        faults_in(tmp_path, ENTRY.replace(old, new))


def test_a_file_from_windows_reads_the_same(tmp_path):
    assert faults_in(tmp_path, ENTRY.replace("\n", "\r\n"), "utf-8-sig") == faults_in(tmp_path, ENTRY)


@pytest.mark.parametrize(("model", "architecture"), [("Tesla T4", "sm_75"), ("NVIDIA H200", "sm_90")])
def test_shipped_entries_hold_on_any_card_and_on_cuda_12(root, h100, model, architecture):
    faults = read_known_faults([root / "baselines"])
    card = replace(h100, hardware=replace(h100.hardware, model=model), architecture=architecture)
    held = faults_on(faults, card, describe_run(card, STACK | {"cuda": "12.6", "cudnn": "9.10.2"}, "standard", 0))
    assert held.keys() == {name for name, f in faults.items() if architecture in (f.architectures or [architecture])}
    assert not any(fault.recorded_on for fault in held.values())
    failure = "[a; batch=1 heads=65537 keys=2] sdpa raised AcceleratorError: CUDA error: invalid configuration argument"
    known = SubjectFaults(held, "attention/sdpa.efficient-bf16", "")
    assert known.excuse(Finding("call", failure=failure)).known_fault == "attention-grid-limit"


def test_each_shipped_entry_is_of_a_vendor_names_real_tests_and_is_documented(root, cpu):
    load_subjects((), cpu, Level.STANDARD)
    subjects = [f"{subject.operator}/{subject.id}" for subject in registered(None, "cuda")]
    vendors = [f"{subject.operator}/{subject.id}" for subject in registered(None, "cuda") if subject.vendor]
    tests = {getattr(node, "name", "") for node in ast.parse((root / "tests" / "test_probes.py").read_text()).body}
    for name, fault in read_known_faults([root / "baselines"]).items():
        for pattern in fault.subjects + fault.also_in:
            matched = {one for one in subjects if fnmatchcase(one, pattern.replace("checkpoint/", "scaled_gemm/"))}
            assert matched <= set(vendors)
            assert matched or pattern.startswith("conv/inductor.")
        assert set(fault.shown_by) <= tests
        assert f"`{name}`" in (root / "docs/reference/known-faults.md").read_text()
