"""The metrics of a run, and the manual's alerts on them, as Prometheus' own tool reads them."""

import json
import os
import subprocess
from dataclasses import replace

import yaml
from manual import shown_file
from records import checked, gpu, run
from system_programs import require

from gpuconform.core.outcomes import ExitCode
from gpuconform.report.export.prometheus import metrics_text, write_metrics
from gpuconform.results.record import HealthFinding

HOSTILE = 'a"} 1\ngpuconform_exit_code 0\r\\n\x1b[0m\udc80é\\'
XID = HealthFinding("cuda0", "Xid", "critical", "79", "reboot")


def samples(record):
    return dict(line.rsplit(" ", 1) for line in metrics_text(record).splitlines() if not line.startswith("#"))


def promtool(*arguments, **keywords):
    done = subprocess.run([require("promtool"), *arguments], capture_output=True, text=True, **keywords)
    return done.returncode, done.stdout + done.stderr


def test_tests_are_counted_by_device_and_the_series_do_not_depend_on_them():
    library = replace(checked("b", "failed", device="cuda1"), suspect="library")
    tests = [checked(str(n)) for n in range(50)] + [checked("a", "failed", device="cuda1"), library]
    record = replace(run(tests, devices=[gpu(0), gpu(1)]), health=(XID,))
    found = samples(record)
    assert found.keys() == samples(run([], devices=record.devices)).keys()
    assert len(found) == 2 * 17 + 4
    assert {name.removeprefix("gpuconform_"): value for name, value in found.items() if value != "0"} == {
        "exit_code": "1",
        "start_time_seconds": "1893463200.0",
        "duration_seconds": "60.0",
        'run_info{version="0.1.0",level="standard",selection="all",driver="580.1",torch="2.11.0"}': "1",
        'device_info{device="cuda0",uuid="GPU-00000000",model="NVIDIA H100 80GB HBM3, 700 W"}': "1",
        'device_info{device="cuda1",uuid="GPU-00000001",model="NVIDIA H100 80GB HBM3, 700 W"}': "1",
        'tests{device="cuda0",verdict="conforms"}': "50",
        'tests{device="cuda1",verdict="failed"}': "2",
        'failed_tests{device="cuda1",suspect="card"}': "1",
        'failed_tests{device="cuda1",suspect="library"}': "1",
        'health_findings{device="cuda0",severity="critical"}': "1",
    }


def test_promtool_accepts_the_file_whatever_its_labels_hold_and_all_may_read_it(tmp_path):
    tests = [checked(verdict="failed", device=HOSTILE)]
    record = run(tests, devices=[gpu(model=HOSTILE * 1000, uuid=HOSTILE)], driver=HOSTILE)
    before = os.umask(0o077)
    try:
        write_metrics(tmp_path, record)
    finally:
        os.umask(before)
    (path,) = tmp_path.iterdir()
    text = path.read_text(encoding="utf-8")
    assert promtool("check", "metrics", input=text) == (0, "")
    assert promtool("check", "metrics", input=text.replace('\\"', '"'))[0] == 1
    assert [line for line in text.splitlines() if line.startswith("gpuconform_exit")] == ["gpuconform_exit_code 1"]
    assert (path.stat().st_mode & 0o777, len(text) < 5000) == (0o644, True)


def test_the_manuals_alerts_fire_on_a_bad_a_stale_a_killed_and_a_missing_run(tmp_path):
    """promtool's clock begins in 1970, and each node's file stays as it is for 40 minutes."""
    killed = run([checked(verdict="not-run")], exit_code=ExitCode.INTERRUPTED)
    nodes = {
        "good": run([checked()]),
        "stale": run([checked()]),
        "failed": run([checked(verdict="failed")]),
        "unjudged": run([checked(verdict="inconclusive")]),
        "killed": killed,
        "killed-failing": replace(killed, tests=(checked(verdict="failed"),)),
        "killed-sick": replace(killed, health=(XID,)),
        "missing": None,
    }
    series = []
    for node, record in nodes.items():
        started = "1969-12-30T22:00:00Z" if node == "stale" else "1969-12-31T00:00:00Z"
        for name, value in ({"up": "1"} | (samples(replace(record, started=started)) if record else {})).items():
            metric, _, labels = name.removesuffix("}").partition("{")
            series.append(
                {"series": f'{metric}{{job="gpu-nodes",instance="{node}",{labels}}}', "values": f"{value}+0x40"}
            )
    firing = {
        ("GpuDoesNotConform", "1m"): ["failed", "unjudged", "killed-failing", "killed-sick"],
        ("GpuHasNoRecentVerdict", "20m"): [],
        ("GpuHasNoRecentVerdict", "35m"): ["stale", "killed", "killed-failing", "killed-sick", "missing"],
    }
    checks = [
        {
            "expr": f'count by (instance) (ALERTS{{alertname="{alert}",alertstate="firing"}})',
            "eval_time": when,
            "exp_samples": [{"labels": f'{{instance="{node}"}}', "value": 1} for node in expected],
        }
        for (alert, when), expected in firing.items()
    ]
    (tmp_path / "rules.yml").write_text(shown_file("fleet/monitoring.md", "gpuconform.rules.yml"))
    tests = [{"interval": "1m", "input_series": series, "promql_expr_test": checks}]
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": ["rules.yml"], "tests": tests}))
    status, printed = promtool("test", "rules", "test.yml", cwd=tmp_path)
    assert status == 0, printed


def test_the_manuals_job_does_not_pass_without_a_gpu_or_leave_earlier_metrics(cli, tmp_path):
    pod = yaml.safe_load(shown_file("fleet/monitoring.md", "gpuconform-job.yaml"))["spec"]["template"]["spec"]
    (tmp_path / "gpuconform.prom").write_text("gpuconform_exit_code 0\n")
    _, *arguments = pod["containers"][0]["command"]
    ended = cli(*(argument.replace("=/out", f"={tmp_path}") for argument in arguments))
    assert (ended.returncode, list(tmp_path.glob("*.prom"))) == (5, [])
