"""The page, as Chromium shows it. The `show` fixture holds each one to loading nothing."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
from records import MARKUP, checked, gpu, measured, run

from gpuconform.core.finding import Finding
from gpuconform.core.outcomes import ExitCode
from gpuconform.report.wording import HEADLINES

GREEN = "rgb(23, 115, 58)"
BASELINE = Path(__file__).parents[3] / "baselines" / "nvidia-h100-80gb-hbm3-700-w.json"


def text(page, selector):
    return " ".join(page.locator(selector).text_content().split())


def unfold(page):
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")


@pytest.mark.parametrize("exit_code", ExitCode)
def test_the_verdict_comes_first_and_is_green_only_for_exit_0(show, exit_code):
    heading = show(run([checked()], exit_code=exit_code)).locator("h1")
    assert heading.inner_text() == f"{HEADLINES[exit_code]} exit {int(exit_code)}"
    assert heading.bounding_box()["y"] < 100
    assert (heading.evaluate("h1 => getComputedStyle(h1).color") == GREEN) == (exit_code == 0)


def test_each_card_has_its_own_verdict(show):
    tests = [checked(), checked(device="cuda1", verdict="failed", reason="crash: SIGSEGV")]
    page = show(run([*tests, checked(device="cuda2", verdict="unfit", reason="busy")], devices=map(gpu, range(4))))
    states = ["cuda0 no failure", "cuda1 1 failed", "cuda2 1 not judged", "cuda3 nothing checked"]
    assert page.locator(".chips li").all_inner_texts() == states
    assert "cuda1: crash: SIGSEGV" in text(page, "#failures")
    assert "1 test: unfit on cuda2 busy" in text(page, "#unjudged")


def test_a_dot_is_outside_the_band_only_if_its_figure_is(show):
    page = show(run([measured(value, f"case{value}") for value in (109, 80, 111, 91)]))
    places = {}
    for row in page.locator("#baselines .rows").first.locator(".row:not(.heads)").all():
        row.scroll_into_view_if_needed()
        band, dot = (row.locator(part).bounding_box() for part in (".band", "circle"))
        along = (dot["x"] + dot["width"] / 2 - band["x"]) / band["width"]
        places[row.locator(".name").first.text_content()[-3:]] = (
            "below" if along < 0 else "above" if along > 1 else "in"
        )
    assert list(places.items()) == [("111", "above"), ("109", "in"), ("e91", "in"), ("e80", "below")]
    assert "10.0% for the median test" in text(page, "#sensitivity")


def test_a_change_comes_with_what_may_explain_it(show):
    swapped = {"kernels": ("pad", "sgemm"), "baseline_kernels": ("pad", "xmma")}
    retaken = {"earlier": ((128.0,), (129.0,)), "fresh": (129.0, 131.0)}
    slower = measured(130, "slow", dropped=3, first_call_us=2500.0, pinned=True, **swapped, **retaken)
    page = show(run([slower, measured(100, "swapped", **swapped), measured(100, "plain", kernels=("quiet",))]))
    assert page.locator("#baselines .row.bad .notes li").all_text_contents() == [
        "No longer runs: xmma",
        "Runs now: sgemm",
        "Attempts: 3, of which this is the last",
        "In fresh processes: 129.00 µs; 131.00 µs",
        "Samples dropped as throttled: 3",
        "First call: 2,500.00 µs",
        "Baseline: pinned to this card",
    ]
    assert "swapped" in text(page, "#other-kernels + .rows")
    assert "quiet" not in text(page, "body")


def test_the_worst_share_is_shown_and_a_known_fault_apart_from_it(show):
    fault = checked("c", "known-fault", "fft-nan", [Finding("RMS bound", 50.0, "spreads", "fft-nan")])
    page = show(run([checked("a"), checked("b", findings=[Finding("RMS bound", 0.75)]), fault]))
    assert text(page, "#bounds .row b") == "0.75"
    assert "fft-nan in 1 test of direct-fp32" in text(page, "#faults")


def test_names_and_reasons_stay_text(show):
    def night(number):
        findings = [Finding(MARKUP, 2.0, MARKUP), Finding(MARKUP, 2.0, MARKUP, MARKUP)]
        tests = [
            replace(checked(MARKUP + verdict, verdict, MARKUP, findings, subject=MARKUP), workload=MARKUP)
            for verdict in ("failed", "known-fault", "not-applicable", "no-baseline")
        ]
        late = number >= 5
        tests.append(measured(50 if late else 100, MARKUP, kernels=(MARKUP * (1 + late),), baseline_kernels=(MARKUP,)))
        cards = [gpu(0, MARKUP, model=MARKUP), gpu(1, f"{number}{MARKUP}")]
        record = run(tests, number, cards, **{MARKUP: f"{late}{MARKUP}"})
        return replace(record, level=MARKUP, suite_version=MARKUP, refresh_command=MARKUP)

    page = show(*map(night, range(10)))
    unfold(page)
    assert page.locator("#live, script, img").count() == 0
    for part in ("verdict", "failures", "unjudged", "trends", "baselines", "bounds", "faults", "tests", "run"):
        assert MARKUP in text(page, f"#{part}")


@pytest.mark.parametrize("width", [360, 1280])
def test_a_long_name_does_not_widen_the_page(show, width):
    long = "x" * 1500
    page = show(run([checked(long, "failed", long), measured(130, long, kernels=(long,))]))
    page.set_viewport_size({"width": width, "height": 720})
    unfold(page)
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_month_of_full_runs_names_the_night_and_the_cause_of_each_change(show, tmp_path):
    entries, noise = json.loads(BASELINE.read_text())["entries"], random.Random(0)
    slow, creeping = [key for key in entries if "/latency/cudnn" in key][:2]

    def night(number):
        tests = [checked(f"layer{case}") for case in range(3750 if number in (0, 29) else 10)]
        for key, entry in entries.items():
            factor = 1.25 if key == slow and number >= 20 else 1.04 if key == creeping and number >= 12 else 1
            value = entry["value"] * factor * (noise.gauss(1, 0.005) if entry["unit"] == "us" else 1)
            kernels = ("sgemm" if factor > 1.1 else "xmma",)
            tests.append(measured(value, key, baseline=entry["value"], unit=entry["unit"], kernels=kernels))
        return run(tests, number, cudnn="9.20.0" if number >= 20 else "9.19.0")

    page = show(*map(night, range(30)))
    newer, older = (" ".join(event.split()) for event in page.locator(".event").all_text_contents())
    for words in ("2030-01-21 02:00: 1 measurement got worse", "cudnn 9.19.0 → 9.20.0", slow, "Runs now: sgemm"):
        assert words in newer
    for words in ("2030-01-13 02:00: 1 measurement got worse", ": nothing", creeping):
        assert words in older
    assert "Failing since 2030-01-21 02:00; last passed on 2030-01-20" in text(page, "#failures")
    assert "2 measurements got worse and stayed so" in text(page, "#verdict")
    assert page.locator(".tests li").count() == 3750 + len(entries)
    assert (tmp_path / "report.html").stat().st_size < 2 * 2**20
