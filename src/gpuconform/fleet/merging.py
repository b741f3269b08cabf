"""From the results of many nodes to findings, a list to drain and an exit code."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpuconform.core.outcomes import ABORTED, ExitCode, Verdict
from gpuconform.fleet import coverage, failures, peers
from gpuconform.fleet.bits import odd_bits
from gpuconform.fleet.findings import MAX_AGE_DAYS, Fleet, FleetFinding, Kind
from gpuconform.fleet.gathering import gather
from gpuconform.fleet.hostlist import PLAIN_NAME
from gpuconform.fleet.members import Member
from gpuconform.fleet.names import NodeNames
from gpuconform.fleet.speed import odd_speeds
from gpuconform.fleet.summary import RunSummary, VerdictCounts
from gpuconform.results.record import FILE_NAME, exit_code_of

PRECEDENCE = (ExitCode.FAILED, ExitCode.UNFIT, ExitCode.NOT_JUDGED, ExitCode.CONFORMS)
DRAINING = (ExitCode.FAILED, ExitCode.UNFIT)


@dataclass(frozen=True)
class Expectation:
    """`gpus`, `endings` and `exit_codes` are what a scheduler knows: how many a node has, and how its job ended."""

    nodes: Sequence[str] = ()
    by_folder: bool = False
    gpus: Mapping[str, int] = field(default_factory=dict)
    endings: Sequence[FleetFinding] = ()
    exit_codes: Mapping[str, int] = field(default_factory=dict)
    max_age_days: int = MAX_AGE_DAYS


def merge(sources: Sequence[Path], expected: Expectation) -> Fleet:
    wanted = NodeNames(expected.nodes)
    findings = list(expected.endings)
    members: list[Member] = []
    unread: list[tuple[str, Path, str]] = []
    for path, run in gather(sources).items():
        place = path.absolute().parent.name if path.name == FILE_NAME else path.stem
        node = wanted.spelling_of(place if isinstance(run, str) or expected.by_folder else run.header.host or place)
        if isinstance(run, str):
            unread.append((node, path, run))
            continue
        members += (Member(node, path, run.header, summary) for summary in run.devices)
        findings += _of_run(node, path, run)
        if (code := expected.exit_codes.get(node)) and code != run.header.exit_code:
            message = f"its job ended with exit code {code}, but its results say {run.header.exit_code}; see its log"
            findings.append(FleetFinding("run", ExitCode.NOT_JUDGED, node, message, path=str(path)))
    nodes = {member.node for member in members}

    absent = _absent(expected.nodes, wanted, nodes)
    for node, path, why in unread:
        drained = node in absent and not absent[node]
        findings.append(FleetFinding("missing", ExitCode.NOT_JUDGED, node, why, drained, path=str(path)))
    explained = {finding.node for finding in findings}
    for node in (node for node in absent if node not in explained):
        message = f"no results were found{absent[node]}"
        findings.append(FleetFinding("missing", ExitCode.NOT_JUDGED, node, message, not absent[node]))
    for node in sorted(nodes.difference(expected.nodes)) if expected.nodes else ():
        findings.append(FleetFinding("peers", ExitCode.CONFORMS, node, "was not expected; its results are merged"))

    findings += peers.settle_duplicates(members)
    findings += peers.too_few_gpus(members, expected.gpus)
    findings += coverage.stale_runs(members, expected.max_age_days)
    kinds = _compare(members, findings)

    drain = sorted({finding.node for finding in findings if finding.drain and finding.node is not None})
    for node in (node for node in drain if not PLAIN_NAME.fullmatch(node)):
        message = "should be drained, but is left off the list: a shell or scontrol could misread its name"
        findings.append(FleetFinding("peers", ExitCode.NOT_JUDGED, node, message))
    findings.sort(key=lambda finding: (PRECEDENCE.index(finding.exit_code), finding.node or "", finding.device or ""))
    worst = findings[0].exit_code if findings else ExitCode.CONFORMS
    return Fleet(
        exit_code=worst if members or worst in DRAINING else ExitCode.NOTHING_CHECKED,
        nodes=tuple(sorted(nodes)),
        gpus=sum(member.votes and member.summary.device.is_gpu for member in members),
        missing=len(absent) + sum(node not in absent for node, _, _ in unread),
        drain=tuple(filter(PLAIN_NAME.fullmatch, drain)),
        kinds=tuple(kinds),
        findings=tuple(findings),
        selections=tuple(sorted({shlex.join(member.run.selection) for member in members if member.run.selection})),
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


def _compare(members: Sequence[Member], findings: list[FleetFinding]) -> list[Kind]:
    models, kinds = peers.by_kind(members), []
    findings += peers.odd_setups(models)
    selections = len({member.run.selection or () for member in members})
    for model, setups in models.items():
        for setup, alike in setups.items():
            description = f"{model}: {', '.join(f'{name} {value}' for name, value in setup)}"
            (of_bits, outputs), (of_speed, times) = odd_bits(alike), odd_speeds(alike, len(members))
            findings += [*of_bits, *of_speed, *failures.software_failures(alike, description)]
            findings += [*failures.odd_known_faults(alike), *coverage.missing_tests(alike)]
            findings += coverage.narrowed_kind(alike, description, selections)
            doubted = {finding.path for finding in findings if finding.exit_code}
            findings += coverage.missing_figures([member for member in alike if str(member.path) not in doubted])
            if (voters := peers.voters(alike)) < 2:
                message = "has no other of its kind, so its bits and its speed were not compared"
                findings.append(alike[0].finding("peers", ExitCode.NOT_JUDGED, message))
            kinds.append(Kind(description, voters, outputs, times))
    return kinds


def _of_run(node: str, path: Path, summarized: RunSummary) -> Iterator[FleetFinding]:
    run, devices = summarized.header, summarized.devices
    uuids: dict[str | None, str | None] = {summary.device.id: summary.device.uuid for summary in devices}
    everywhere: list[tuple[str | None, ExitCode, str]] = [
        (None, *found) for found in _of_tests(summarized.without_device)
    ]
    for summary in devices:
        everywhere += ((summary.device.id, *found) for found in _of_tests(summary.verdicts))
        if exit_code_of(summary.verdicts.counts) is ExitCode.NOTHING_CHECKED and not summary.software_failures:
            everywhere.append((summary.device.id, ExitCode.NOT_JUDGED, "no test was judged"))
    critical = any(health.severity == "critical" for health in run.health)
    shown = {exit_code for _, exit_code, _ in everywhere} | ({ExitCode.UNFIT} if critical else set())
    if any(summary.software_failures for summary in devices):
        shown.add(ExitCode.FAILED)
    if run.exit_code in ABORTED:
        everywhere.append((None, ExitCode.NOT_JUDGED, f"the run was cut short, with exit code {run.exit_code}"))
    elif run.exit_code and (ending := run.exit_code if run.exit_code in DRAINING else ExitCode.NOT_JUDGED) not in shown:
        everywhere.append((None, ending, f"the run ended with exit code {run.exit_code}, and no test says why"))
    for device, exit_code, message in everywhere:
        yield FleetFinding("run", exit_code, node, message, exit_code in DRAINING, device, uuids.get(device), str(path))
    for health in run.health:
        if health.severity in ("critical", "warning"):
            exit_code = ExitCode.UNFIT if health.severity == "critical" else ExitCode.CONFORMS
            message = f"{health.severity}: {health.topic}: {health.message} Next: {health.next_step}"
            where = (health.device, uuids.get(health.device), str(path))
            yield FleetFinding("health", exit_code, node, message, exit_code in DRAINING, *where)


def _of_tests(verdicts: VerdictCounts) -> Iterator[tuple[ExitCode, str]]:
    for verdict, count in verdicts.counts.items():
        if verdict.unjudged or verdict is Verdict.FAILED:
            example = verdicts.examples.get(verdict, "")
            yield (
                exit_code_of([verdict]),
                f"{verdict}: {count:,} of {sum(verdicts.counts.values()):,} tests, as {example}",
            )
