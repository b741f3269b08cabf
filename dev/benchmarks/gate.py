"""How often the latency gate raises an alarm on one card, with and without a slowdown. See docs/methods/timing.md."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import click

from gpuconform.core.outcomes import Verdict
from gpuconform.results.baselines.storage import read_baseline
from gpuconform.results.record import Measurement, RunRecord, read_run

SELECTION = (
    "--level=smoke",
    f"--kernels={Path(__file__).with_name('delayed.py')}",
    "-k",
    "latency and (conv or qgemm)",
)


def gpuconform(delays_us: Mapping[str, float], *arguments: str) -> subprocess.CompletedProcess[str]:
    environment = os.environ | {"DELAYS_US": json.dumps(delays_us)}
    command = [sys.executable, "-m", "gpuconform", *arguments, *SELECTION]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def timed(out: Path, name: str, delays_us: Mapping[str, float]) -> RunRecord:
    files = ("tests/test_conv.py", "tests/test_qgemm.py")
    ended = gpuconform(delays_us, "run", *files, "-q", f"--baselines={out / 'baselines'}", f"--out={out / name}")
    click.echo(f"{name}: exit {ended.returncode}")
    return read_run(out / name)


def measurements(run: RunRecord, subject: str = "") -> list[Measurement]:
    return [test.measurement for test in run.tests if test.measurement and f"/{subject}" in test.measurement.key]


def samples_line(kind: str, run: RunRecord) -> str:
    """Make a line of samples.jsonl: each time's samples, in the order in which the gate took them."""
    taken = {m.key: [[round(us, 3) for us in each] for each in (*m.earlier, m.samples)] for m in measurements(run)}
    line = {"kind": kind, "started": run.started, "exit_code": run.exit_code, "tests": len(run.tests), "us": taken}
    return json.dumps(line, separators=(",", ":")) + "\n"


@click.command()
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--processes", default=8, show_default=True, help="Of the pinned baseline.")
@click.option("--unchanged", default=20, show_default=True, help="Runs with no delay.")
@click.option("--planted", default=10, show_default=True, help="Runs with all the delays.")
@click.option("--percent", type=float, multiple=True, default=(5, 3, 2.5, 2), show_default=True, help="Of one delay.")
def main(out: Path, processes: int, unchanged: int, planted: int, percent: tuple[float, ...]) -> None:
    """Pin a baseline to the first GPU and run against it. OUT gets the baseline, the runs and samples.jsonl."""
    shares = {f"delayed{each:g}": each / 100 for each in percent}
    none = dict.fromkeys(shares, 0.0)
    pinning = gpuconform(
        none, "baseline", "refresh", "--pin", f"--processes={processes}", f"--baselines={out}/baselines"
    )
    if pinning.returncode:
        raise click.ClickException(pinning.stdout)
    (path,) = (out / "baselines").glob("*.json")
    entries = read_baseline(path).entries
    delays_us = {name: shares[name] * e.value for name in shares for key, e in entries.items() if f"/{name}-" in key}

    quiet = [timed(out, f"unchanged{number}", none) for number in range(unchanged)]
    slowed = [timed(out, f"planted{number}", delays_us) for number in range(planted)]
    lines = [samples_line(kind, run) for kind, runs in (("unchanged", quiet), ("planted", slowed)) for run in runs]
    (out / "samples.jsonl").write_text("".join(lines))

    alarms = sum(bool(run.exit_code) for run in quiet)
    again = sum(bool(m.earlier) for run in quiet for m in measurements(run))
    click.echo(f"{len(entries)} times; alarms in {alarms} of {unchanged} unchanged runs; {again} were taken again")
    for name in shares:
        seen = [m for run in slowed for m in measurements(run, f"{name}-")]
        change = statistics.median(m.value / entries[m.key].value - 1 for m in seen)
        click.echo(f"{name}: {change:+.1%}, caught in {sum(m.comparison == 'slower' for m in seen)} of {planted} runs")
    red = [test for run in slowed for test in run.tests if test.verdict is Verdict.FAILED or test.verdict.unjudged]
    click.echo(f"Alarms on other tests of those runs: {sum('delayed' not in test.id for test in red)}")


if __name__ == "__main__":
    main()
