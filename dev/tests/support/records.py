"""Made-up runs for the tests of the HTML page and of Allure. No figure in them was measured."""

from datetime import UTC, datetime, timedelta

from gpuconform.core.files import write_json
from gpuconform.core.finding import Finding
from gpuconform.core.outcomes import Verdict
from gpuconform.device.discovery import Device, Hardware
from gpuconform.results.record import CheckRecord, Measurement, RunRecord, exit_code_of

FIRST_NIGHT = datetime(2030, 1, 1, 2, tzinfo=UTC)
MARKUP = """<b id="live">b</b><img id="live" src="x"></pre></style><script>alert(1)</script>&amp;{{ 7 * 7 }}"'"""


def gpu(index=0, uuid=None, watts=700, model="NVIDIA H100 80GB HBM3"):
    return Device("cuda", Hardware(model, None, watts), index, uuid or f"GPU-{index:08}")


def checked(case="layer", verdict="conforms", reason=None, findings=None, device="cuda0", subject="direct-fp32"):
    return CheckRecord(
        f"tests/test_conv.py::test_error_is_within_the_derived_bound[{device}-{subject}-{case}]",
        Verdict(verdict),
        device,
        "conv",
        {"subject": subject, "case": case},
        reason,
        findings=(Finding("RMS bound", 0.25),) if findings is None else tuple(findings),
    )


def measured(value, case="layer", device="cuda0", baseline=100.0, verdict=None, case_hash="a", unit="us", **more):
    """Judged against a tolerance of a tenth of the baseline."""
    tolerance = baseline / 10
    better, worse = ("faster", "slower") if unit == "us" else ("smaller", "larger")
    comparison = better if value < baseline - tolerance else "same" if value <= baseline + tolerance else worse
    key = f"conv/{'latency' if unit == 'us' else 'memory'}/{case}"
    return CheckRecord(
        f"tests/test_conv.py::test_figure_is_within_the_baseline[{device}-{case}]",
        Verdict(verdict or ("failed" if comparison == worse else "conforms")),
        device,
        "conv",
        reason=f"baseline: {worse}: {value:.2f} against a baseline of {baseline:.2f}" if comparison == worse else None,
        measurement=Measurement(
            key, case_hash, unit, value, 2**20, baseline=baseline, tolerance=tolerance, comparison=comparison, **more
        ),
    )


def run(tests, night=0, devices=None, exit_code=None, **stack):
    tests = tuple(tests)
    return RunRecord(
        suite_version="0.1.0",
        started=(FIRST_NIGHT + timedelta(days=night)).isoformat(),
        duration_s=60.0,
        level="standard",
        seed=0,
        devices=tuple(devices or [gpu()]),
        stack={"driver": "580.1", "cudnn": "9.19.0", "torch": "2.11.0"} | stack,
        refresh_command="gpuconform baseline refresh",
        exit_code=exit_code_of(test.verdict for test in tests) if exit_code is None else exit_code,
        tests=tests,
    )


def saved(folder, runs):
    """The folders of these runs."""
    paths = []
    for number, record in enumerate(runs):
        paths.append(folder / f"run{number}")
        paths[-1].mkdir(parents=True)
        write_json(paths[-1] / "results.json", record)
    return paths
