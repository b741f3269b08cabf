"""A run as metrics in Prometheus' text format, for node-exporter's textfile collector. No label names a test."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import get_args

from gpuconform.core.files import write_bytes
from gpuconform.core.outcomes import SUSPECTS, Verdict, escaped
from gpuconform.results.record import RunRecord, Severity

FILE_NAME = "gpuconform.prom"
STACK_LABELS = ("driver", "cuda", "torch")
MAX_LABEL_LENGTH = 200

Sample = tuple[Mapping[str, str], float]


def write_metrics(folder: Path, run: RunRecord) -> None:
    """Write the file for all to read, whatever the umask: node-exporter runs as a user of its own."""
    write_bytes(folder / FILE_NAME, metrics_text(run).encode(), mode=0o644)


def metrics_text(run: RunRecord) -> str:
    lines = []
    for name, meaning, samples in _gauges(run):
        lines += [f"# HELP gpuconform_{name} {meaning}", f"# TYPE gpuconform_{name} gauge"]
        lines += [f"gpuconform_{name}{_label_text(labels)} {value}" for labels, value in samples]
    return "\n".join(lines) + "\n"


def _gauges(run: RunRecord) -> Iterator[tuple[str, str, Iterable[Sample]]]:
    def counts(label: str, values: Iterable[str], found: Iterable[tuple[str, str]]) -> list[Sample]:
        """Zeros are written too, so that a series does not come and go with its fault."""
        counted = Counter(found)
        pairs = dict.fromkeys([*((device.id, value) for value in values for device in run.devices), *counted])
        return [({"device": device, label: value}, counted[device, value]) for device, value in pairs]

    yield "exit_code", "0 if the run conforms, and 2 until it has finished.", [({}, int(run.exit_code))]
    if started := run.start_time:
        yield "start_time_seconds", "When the run began, in Unix time.", [({}, started.timestamp())]
    yield "duration_seconds", "How long it ran.", [({}, run.duration_s)]
    about = {"version": run.suite_version, "level": run.level, "selection": "part" if run.selection else "all"}
    about |= {name: run.stack[name] for name in STACK_LABELS if name in run.stack}
    yield "run_info", "What was run, and on which stack.", [(about, 1)]
    cards = [{"device": one.id, "uuid": one.uuid or "", "model": str(one.hardware)} for one in run.devices]
    yield "device_info", "Each device that was tested.", [(card, 1) for card in cards]
    verdicts = ((test.device, test.verdict) for test in run.tests)
    yield "tests", "Tests by verdict.", counts("verdict", Verdict, verdicts)
    suspects = ((test.device, test.suspect or "card") for test in run.tests if test.verdict is Verdict.FAILED)
    yield "failed_tests", "Failed tests by what they point to.", counts("suspect", SUSPECTS, suspects)
    severities = ((finding.device, finding.severity) for finding in run.health)
    yield "health_findings", "Findings of the sensors.", counts("severity", get_args(Severity), severities)


def _label_text(labels: Mapping[str, str]) -> str:
    def quoted(value: str) -> str:
        return escaped(value[:MAX_LABEL_LENGTH]).replace("\\", "\\\\").replace('"', '\\"')

    return "{" + ",".join(f'{name}="{quoted(value)}"' for name, value in labels.items()) + "}" if labels else ""
