"""The errors of our prediction, of torch's MemTracker and of the notebook's formula.

See docs/reference/workloads/vram.md.
"""

import gzip
import json
from concurrent.futures import Future
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from vram_tracker import tracked

from gpuconform.core.levels import Level
from gpuconform.device.discovery import find_devices
from gpuconform.device.processes import pool_without_gpus
from gpuconform.workloads.vram.command.formula_comparison import LAYER
from gpuconform.workloads.vram.command.formulas import notebook_activation_bytes
from gpuconform.workloads.vram.job import Job
from gpuconform.workloads.vram.measurement import JobMeasurement, measure_all
from gpuconform.workloads.vram.prediction.allocator import by_address, reserved_by_phase
from gpuconform.workloads.vram.prediction.predict import predict
from gpuconform.workloads.vram.prediction.target_gpu import target_gpu_of
from gpuconform.workloads.vram.prediction.trace import Allocation, Event, Release
from gpuconform.workloads.vram.program import FORWARD, LIBRARIES, LOAD
from gpuconform.workloads.vram.validation import judgement
from gpuconform.workloads.vram.validation.differences import by_phase, first_mismatches, signed_bytes
from gpuconform.workloads.vram.validation.jobs import jobs
from gpuconform.workloads.vram.validation.judgement import MemoryPair

COLUMNS = {
    "peak_mib": ("Peak, MiB", ",.0f"),
    "boundary_bytes": ("Ours: boundaries, bytes", "+,"),
    "peak": ("Ours: peak", "+.3%"),
    "reserved": ("Ours: reserved", "+.2%"),
    "tracker_boundary_bytes": ("MemTracker: boundaries, bytes", "+,"),
    "tracker_peak": ("MemTracker: peak", "+.2%"),
    "notebook": ("Formula: activations", "+.0%"),
}
"""An error is the estimate minus the measurement. That of the boundaries is the largest, without the workspaces."""


@click.command()
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
@click.option("--device", "kind", type=click.Choice(["cuda", "cpu"]), default="cuda", help="cpu only tries it out.")
@click.option("-k", "keyword", default="", help="Only jobs with this in their id.")
def main(out: Path, kind: str, keyword: str) -> None:
    """OUT gets errors.jsonl, errors.md, and the traces of each job whose prediction is not exact."""
    (device,) = find_devices(kind)
    if not (chosen := [job for job in jobs(device, Level.DEEP) if keyword in job.id and not job.techniques]):
        raise click.UsageError(f"no job has {keyword!r} in its id")
    out.mkdir(parents=True, exist_ok=True)
    rows = []
    with pool_without_gpus(2 * len(chosen)) as pool, (out / "errors.jsonl").open("w") as lines:
        predictions = [pool.submit(predict, job, target_gpu_of(device.torch)) for job in chosen]
        trackings = [pool.submit(tracked, job) for job in chosen]
        for job, *results in zip(chosen, measure_all(chosen, device), predictions, trackings, strict=True):
            rows.append({"job": job.id, "hardware": str(device.hardware)} | row_of(job, *results, device.is_gpu, out))
            print(json.dumps(rows[-1]), file=lines, flush=True)
    (out / "errors.md").write_text(table := table_of(rows))
    misses = [f"{row['job']}: {miss}" for row in rows for miss in row["misses"]]
    click.echo("\n".join([table, *misses]))
    raise SystemExit(1 if misses else 0)


def row_of(
    job: Job, measured: JobMeasurement | Exception, prediction: Future, tracking: Future, on_gpu: bool, out: Path
) -> dict[str, Any]:
    if isinstance(measured, Exception) or prediction.exception():
        error = measured if isinstance(measured, Exception) else prediction.exception()
        return {"misses": [repr(error)], "notes": getattr(error, "__notes__", [])}
    pair = MemoryPair(measured, prediction.result(), exact=not on_gpu)
    findings = [judgement.boundaries_as_predicted(pair), judgement.peak_as_predicted(pair)]
    errors = {
        "boundary_bytes": -max(pair.boundary_errors().values(), key=abs),
        "peak": pair.predicted.peak.requested_bytes / measured.peak_bytes - 1,
    }
    if on_gpu:
        findings.append(judgement.reserved_as_predicted(pair))
        errors["reserved"] = pair.predicted.reserved_bytes / measured.reserved_bytes - 1
    if any(errors.values()) or any(finding.failure for finding in findings):
        (out / f"{job.id}.json.gz").write_bytes(gzip.compress(json.dumps(evidence_of(pair)).encode()))
    return {
        "peak_mib": measured.peak_bytes / 2**20,
        **errors,
        **tracker_errors(measured, tracking),
        **({"notebook": notebook_activation_bytes(job) / layers_bytes(pair) - 1} if job.trains else {}),
        "context_bytes": measured.context_bytes,
        "measured": {name: asdict(phase) for name, phase in measured.phases.items()},
        "predicted": {
            name: {"requested_bytes": one.requested_bytes, "peak_bytes": one.peak_bytes}
            | {"reserved_bytes": one.reserved_bytes}
            for name, one in pair.predicted.phases.items()
        },
        "misses": [f"{finding.check}: {finding.failure}" for finding in findings if finding.failure],
    }


def tracker_errors(measured: JobMeasurement, tracking: Future) -> dict[str, Any]:
    if error := tracking.exception():
        return {"tracker_raised": repr(error)}
    (ends, peak_bytes), workspaces = tracking.result(), measured.phases[LIBRARIES].requested_bytes
    errors = (size + workspaces - measured.phases[name].requested_bytes for name, size in ends.items())
    return {"tracker_boundary_bytes": max(errors, key=abs), "tracker_peak": peak_bytes / measured.peak_bytes - 1}


def layers_bytes(pair: MemoryPair) -> int:
    """What the first forward pass kept, less what the formula is not about: copies of weights, the head, the loss."""
    phase, measured, predicted = f"{FORWARD} 1", pair.measured.phases, pair.predicted.phases
    made = set(predicted[phase].held) - set(predicted[LOAD].held)
    others = sum(one.size_bytes for one in made if one.of_weights or not LAYER.match(one.module))
    return measured[phase].requested_bytes - measured[LOAD].requested_bytes - others


def evidence_of(pair: MemoryPair) -> dict[str, Any]:
    """`reserved_by_our_rules` is from the measured trace, and so tells a wrong rule from a wrong trace."""
    measured, predicted = pair.measured.events, pair.predicted.events
    reserved = reserved_by_phase(measured, by_address(pair.measured.segments))
    return {
        "first_mismatches": first_mismatches(measured, predicted),
        "at_the_end": {phase: pair.difference(phase) for phase in reserved},
        "at_the_peak": {phase: pair.difference(phase, at_peak=True) for phase in reserved},
        "reserved_by_our_rules": reserved,
        "measured": trace_of(measured),
        "predicted": trace_of(predicted),
    }


def trace_of(events: tuple[Event, ...]) -> dict[str, list[tuple[int, int, str]]]:
    """Lists each phase's events as the allocation's number, its bytes (negative for a release) and its origin."""
    numbers = {one: number for number, one in enumerate(event for event in events if isinstance(event, Allocation))}

    def entry(change: Allocation | Release) -> tuple[int, int, str]:
        allocation = change if isinstance(change, Allocation) else change.allocation
        return numbers[allocation], signed_bytes(change), str(allocation)

    return {phase: list(map(entry, changes)) for phase, changes in by_phase(events).items()}


def table_of(rows: list[dict[str, Any]]) -> str:
    lines = [["Job", *(title for title, _ in COLUMNS.values())], ["---"] * (1 + len(COLUMNS))]
    for row in rows:
        lines.append([row["job"], *(format(row[key], how) if key in row else "" for key, (_, how) in COLUMNS.items())])
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


if __name__ == "__main__":
    main()
