"""Prints a merged fleet."""

from collections import defaultdict
from collections.abc import Sequence

from gpuconform.core.outcomes import ExitCode, escaped
from gpuconform.fleet.findings import FleetFinding, FleetReport, Topic
from gpuconform.report.terminal.tables import print_table

ROWS_SHOWN, MAX_MESSAGE_LENGTH = 20, 400
HEADLINES = {
    ExitCode.CONFORMS: "CONFORMS",
    ExitCode.FAILED: "FAILED",
    ExitCode.NOTHING_CHECKED: "NO RESULTS WERE READ",
    ExitCode.NOT_JUDGED: "NOT FULLY JUDGED",
    ExitCode.UNFIT: "NODES ARE UNFIT",
}
VERDICTS = {ExitCode.FAILED: "failed", ExitCode.UNFIT: "unfit", ExitCode.NOT_JUDGED: "not judged"}
TITLES: dict[Topic, str] = {
    "missing": "Missing",
    "software": "Failures that point to software, and to no card",
    "run": "Runs that did not conform",
    "health": "Health",
    "gpus": "Too few GPUs",
    "bits": "Outputs whose bits differ",
    "speed": "Speed outliers",
    "stack": "Differing stacks and settings",
    "peers": "Other findings",
}


def print_fleet(fleet: FleetReport, everything: bool) -> None:
    """The verdict comes last, where a terminal leaves it in sight."""
    kinds = [(f"{k.devices:,}", f"{k.outputs:,}", f"{k.times:,}", k.description) for k in fleet.kinds]
    _section("Kinds", ("devices", "outputs compared", "times compared", "kind"), kinds, everything)
    for topic, title in TITLES.items():
        rows = [_row(finding) for finding in fleet.findings if finding.topic == topic]
        _section(title, ("node", "device", "verdict", "finding"), rows, everything)
    reasons: dict[str | None, list[str]] = defaultdict(list)
    for finding in (finding for finding in fleet.findings if finding.drain):
        reasons[finding.node].append(finding.topic + (f" of {finding.device}" if finding.device else ""))
    rows = [(node, ", ".join(dict.fromkeys(reasons[node]))) for node in fleet.drain]
    _section("To drain (nothing has been drained)", ("node", "for"), rows, everything)
    print(f"gpuconform fleet: {HEADLINES[fleet.exit_code]} (exit {fleet.exit_code})", end="")
    print("; no GPU was judged" if fleet.nodes and not fleet.gpus else "")
    print(f"Nodes with results: {len(fleet.nodes):,}. GPUs: {fleet.gpus:,}.", end=" ")
    print(f"Missing: {fleet.missing:,}. To drain: {len(fleet.drain):,}.")
    if fleet.selections:
        print(escaped(f"Runs were narrowed by: {'; '.join(fleet.selections)}"[:MAX_MESSAGE_LENGTH]))


def _row(finding: FleetFinding) -> tuple[str, ...]:
    return finding.node or "-", finding.device or "-", VERDICTS.get(finding.exit_code, "note"), finding.message


def _section(title: str, headings: tuple[str, ...], rows: Sequence[tuple[str, ...]], everything: bool) -> None:
    if not rows:
        return
    print(title)
    shown = rows if everything else [tuple(cell[:MAX_MESSAGE_LENGTH] for cell in row) for row in rows[:ROWS_SHOWN]]
    print_table(headings, shown, left=len(headings))
    print(f"and {len(rows) - len(shown):,} more, which --all shows\n" if len(shown) < len(rows) else "")
