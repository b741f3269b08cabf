"""From the results of many nodes to findings, a list to drain and an exit code."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from gpuconform.core.outcomes import ABORTED, ExitCode, Verdict
from gpuconform.fleet import coverage, failures, peers
from gpuconform.fleet.bits import digest_outliers
from gpuconform.fleet.device_results import DeviceResult
from gpuconform.fleet.findings import MAX_AGE_DAYS, FleetFinding, FleetReport, Kind
from gpuconform.fleet.gathering import gather
from gpuconform.fleet.hostlist import PLAIN_NAME, NodeNames
from gpuconform.fleet.speed import speed_outliers
from gpuconform.fleet.summary import RunSummary, VerdictCounts, names_of_links
from gpuconform.results.record import FILE_NAME, exit_code_of

# The first of these that any finding has is the merge's exit code.
PRECEDENCE = (ExitCode.FAILED, ExitCode.UNFIT, ExitCode.NOT_JUDGED, ExitCode.CONFORMS)
DRAINING = (ExitCode.FAILED, ExitCode.UNFIT)


def merge(
    sources: Sequence[Path],
    expected: Sequence[str] = (),
    *,
    by_folder: bool = False,
    max_age_days: int = MAX_AGE_DAYS,
    gpus: Mapping[str, int] = {},
    exit_codes: Mapping[str, int] = {},
    job_findings: Sequence[FleetFinding] = (),
) -> FleetReport:
    """Merge the results under `sources`. The last three arguments are what Slurm knows of each node and its job."""
    wanted = NodeNames(expected)
    findings = list(job_findings)
    results: list[DeviceResult] = []
    unreadable: list[tuple[str, Path, str]] = []
    for path, run in gather(sources).items():
        host = None if isinstance(run, str) or by_folder else run.header.host
        node = wanted.spelling_of(host or (path.absolute().parent.name if path.name == FILE_NAME else path.stem))
        if isinstance(run, str):
            unreadable.append((node, path, run))
            continue
        results += (DeviceResult(node, path, run.header, summary) for summary in run.devices)
        findings += _run_findings(node, path, run)
        if (code := exit_codes.get(node)) and code != run.header.exit_code:
            message = f"its job ended with exit code {code}, but its results say {run.header.exit_code}; see its log"
            findings.append(FleetFinding("run", ExitCode.NOT_JUDGED, node, message, path=str(path)))
    nodes = {result.node for result in results}

    absent = _absent(expected, wanted, nodes)
    for node, path, why in unreadable:
        drained = node in absent and not absent[node]
        findings.append(FleetFinding("missing", ExitCode.NOT_JUDGED, node, why, drained, path=str(path)))
    explained = {finding.node for finding in findings}
    for node in (node for node in absent if node not in explained):
        message = f"no results were found{absent[node]}"
        findings.append(FleetFinding("missing", ExitCode.NOT_JUDGED, node, message, not absent[node]))
    for node in sorted(nodes.difference(expected)) if expected else ():
        findings.append(FleetFinding("peers", ExitCode.CONFORMS, node, "was not expected; its results are merged"))

    findings += peers.resolve_duplicates(results)
    findings += peers.too_few_gpus(results, gpus)
    findings += coverage.stale_runs(results, max_age_days)
    kinds = _compare(results, findings)

    drain = sorted({finding.node for finding in findings if finding.drain and finding.node is not None})
    for node in (node for node in drain if not PLAIN_NAME.fullmatch(node)):
        message = "should be drained, but is left off the list: a shell or scontrol could misread its name"
        findings.append(FleetFinding("peers", ExitCode.NOT_JUDGED, node, message))
    findings.sort(key=lambda finding: (PRECEDENCE.index(finding.exit_code), finding.node or "", finding.device or ""))
    worst = findings[0].exit_code if findings else ExitCode.CONFORMS
    return FleetReport(
        exit_code=worst if results or worst in DRAINING else ExitCode.NOTHING_CHECKED,
        nodes=tuple(sorted(nodes)),
        gpus=sum(result.votes and result.summary.device.is_gpu for result in results),
        missing=len(absent) + sum(node not in absent for node, _, _ in unreadable),
        drain=tuple(filter(PLAIN_NAME.fullmatch, drain)),
        kinds=tuple(kinds),
        findings=tuple(findings),
        selections=tuple(sorted({shlex.join(result.run.selection) for result in results if result.run.selection})),
    )


def _absent(expected: Sequence[str], wanted: NodeNames, nodes: set[str]) -> dict[str, str]:
    """Map each expected node that has no results to the doubt that keeps it from being drained, if any."""
    present = {alias for node in nodes for alias in wanted.aliases(node)}
    numbered = all(any(map(str.isdecimal, node)) for node in present)

    def doubt(node: str) -> str:
        if not present:
            return "; no expected node has any, so the list, its file's name or the folders may be wrong"
        if numbered and not any(map(str.isdecimal, node)):
            return "; unlike the other names it has no number, so it may be no node's"
        return ""

    return {node: doubt(node) for node in expected if node not in present}


def _compare(results: Sequence[DeviceResult], findings: list[FleetFinding]) -> list[Kind]:
    """Compare the devices of each kind with each other, add to `findings`, and return the kinds."""
    models, kinds = peers.group_by_kind(results), []
    findings += peers.setup_outliers(models)
    selections = len({result.run.selection or () for result in results})
    for model, setups in models.items():
        for setup, same_kind in setups.items():
            description = f"{model}: {', '.join(f'{name} {value}' for name, value in setup)}"
            bit_findings, outputs = digest_outliers(same_kind)
            speed_findings, times = speed_outliers(same_kind, len(results))
            findings += [*bit_findings, *speed_findings, *failures.software_failures(same_kind, description)]
            findings += [*failures.known_fault_outliers(same_kind), *coverage.missing_tests(same_kind)]
            findings += [*coverage.missing_links(same_kind), *coverage.other_links(same_kind)]
            findings += coverage.narrowed_kind(same_kind, description, selections)
            doubted = {finding.path for finding in findings if finding.exit_code}
            findings += coverage.missing_values([result for result in same_kind if str(result.path) not in doubted])
            if (voters := peers.voters(same_kind)) < 2:
                message = "has no other of its kind, so its bits and its speed were not compared"
                findings.append(same_kind[0].finding("peers", ExitCode.NOT_JUDGED, message))
            kinds.append(Kind(description, voters, outputs, times))
    return kinds


def _run_findings(node: str, path: Path, summarized: RunSummary) -> Iterator[FleetFinding]:
    """Report what one run shows by itself: its verdicts, its exit code and its health."""
    run, devices = summarized.header, summarized.devices
    uuids: dict[str | None, str | None] = {summary.device.id: summary.device.uuid for summary in devices}
    problems: list[tuple[str | None, ExitCode, str]] = []
    problems += ((None, *found) for found in _bad_verdicts(summarized.without_device))
    # A run of the links alone has judged every device, though all its records are the first one's.
    linked = any(names_of_links(one.passed) or names_of_links(one.other_tests) for one in devices)
    for summary in devices:
        problems += ((summary.device.id, *found) for found in _bad_verdicts(summary.verdicts))
        judged = linked or summary.software_failures
        if exit_code_of(summary.verdicts.counts) is ExitCode.NOTHING_CHECKED and not judged:
            problems.append((summary.device.id, ExitCode.NOT_JUDGED, "no test was judged"))
    critical = any(health.severity == "critical" for health in run.health)
    shown = {exit_code for _, exit_code, _ in problems} | ({ExitCode.UNFIT} if critical else set())
    if any(summary.software_failures for summary in devices):
        shown.add(ExitCode.FAILED)
    if run.exit_code in ABORTED:
        problems.append((None, ExitCode.NOT_JUDGED, f"the run was cut short, with exit code {run.exit_code}"))
    elif run.exit_code and (ending := run.exit_code if run.exit_code in DRAINING else ExitCode.NOT_JUDGED) not in shown:
        problems.append((None, ending, f"the run ended with exit code {run.exit_code}, and no test says why"))
    for device, exit_code, message in problems:
        yield FleetFinding("run", exit_code, node, message, exit_code in DRAINING, device, uuids.get(device), str(path))
    for health in run.health:
        if health.severity in ("critical", "warning"):
            exit_code = ExitCode.UNFIT if health.severity == "critical" else ExitCode.CONFORMS
            message = f"{health.severity}: {health.topic}: {health.message} Next: {health.next_step}"
            where = (health.device, uuids.get(health.device), str(path))
            yield FleetFinding("health", exit_code, node, message, exit_code in DRAINING, *where)


def _bad_verdicts(verdicts: VerdictCounts) -> Iterator[tuple[ExitCode, str]]:
    for verdict, count in verdicts.counts.items():
        if verdict.unjudged or verdict is Verdict.FAILED:
            share = f"{count:,} of {sum(verdicts.counts.values()):,} tests"
            yield exit_code_of([verdict]), f"{verdict}: {share}, as {verdicts.examples.get(verdict, '')}"
