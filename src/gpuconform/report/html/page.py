"""The HTML page. It holds no script, and its policy lets the browser load nothing. See docs/fleet/reports.md."""

import base64
import functools
import hashlib
import math
from collections.abc import Iterable, Sequence
from datetime import datetime
from importlib import resources
from pathlib import Path

import jinja2

from gpuconform.core.files import make_folder, write_atomically
from gpuconform.core.outcomes import ExitCode, FatalError, Verdict
from gpuconform.report.html import chart, figures, verdicts
from gpuconform.report.html.history import HistoryEntry, read_history, results_files
from gpuconform.report.html.profiles import ProfileFile, image_address, read_profiles
from gpuconform.report.html.trend import MIN_TIME_STEP, Trends
from gpuconform.report.html.trend_steps import MIN_PLATEAU_RUNS
from gpuconform.report.wording import HEADLINES, headline, merged_by_device, selection_text, what_a_baseline_adds
from gpuconform.results.baselines.latency import sensitivities
from gpuconform.results.formatting import format_value
from gpuconform.results.record import RunRecord, Unit, by_severity, critical, short_id

MAX_TEXT_LENGTH = 2000
UNJUDGED = sorted((verdict for verdict in Verdict if verdict.unjudged), key=lambda v: v is not Verdict.UNFIT)
MEANINGS = {
    ExitCode.CONFORMS: "Every selected check that applies was judged and conforms.",
    ExitCode.FAILED: "A check failed.",
    ExitCode.INTERRUPTED: "The run was interrupted, so its results are partial.",
    ExitCode.INTERNAL_ERROR: "The run ended in an error of the suite or of pytest. See its log.",
    ExitCode.BAD_INPUT: "The run was stopped by bad usage or a bad input file. See its log.",
    ExitCode.NOTHING_CHECKED: "No test was judged, so this run says nothing about the hardware.",
    ExitCode.NOT_JUDGED: "Nothing failed, but something could not be judged.",
    ExitCode.UNFIT: "A GPU was busy, throttled, faulty or out of reach, so this run does not clear it.",
}


def write_page(runs: Sequence[Path], out: Path, profiles: Sequence[Path] = ()) -> RunRecord:
    """Returns the newest run, whose verdict the page opens with."""
    sizes, shown = results_files(runs), read_profiles(profiles)
    try:
        _require_usable(out, [*sizes, *shown])
        run, history = read_history(sizes)
        page = render(run, history, list(shown.values())).encode(errors="replace")
        make_folder(out.parent)
        write_atomically(out, page)
    except OSError as error:
        raise FatalError(f"{out}: cannot be written: {error.strerror}") from error
    return run


def render(run: RunRecord, history: Sequence[HistoryEntry], profiles: Sequence[ProfileFile]) -> str:
    style = (resources.files(__package__) / "templates" / "page.css").read_text(encoding="utf-8")
    template = _environment().get_template("page.html")
    return template.render(
        style=style,
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        run=run,
        title=headline(run),
        selection=selection_text(run),
        uncompared=what_a_baseline_adds(run),
        night=history[-1],
        trends=Trends(history),
        tally=verdicts.tally(run.tests),
        devices=verdicts.by_device(run),
        failures=verdicts.failures(run),
        unjudged=verdicts.by_reason(run, UNJUDGED),
        inapplicable=verdicts.by_reason(run, [Verdict.NOT_APPLICABLE]),
        faults=verdicts.known_faults(run),
        health=merged_by_device(by_severity(run.health)),
        unhealthy=list(dict.fromkeys(finding.device for finding in critical(run.health))),
        gauges=figures.gauges(run),
        sensitivities=[part for part, _ in sensitivities(run)],
        shares=figures.shares(run),
        rows=figures.rows(run),
        profiles=profiles,
        image_address=image_address,
    )


def _require_usable(out: Path, inputs: Iterable[Path]) -> None:
    if out.exists() and any(out.samefile(path) for path in inputs):
        raise FatalError(f"--out={out}: that is one of the runs, which would be lost; name another file")
    if out.suffix.lower() not in (".html", ".htm") or (out.exists() and not out.is_file()):
        raise FatalError(f"--out={out}: expected a file whose name ends in .html")


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shortened,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(chart=chart, change=_change, HEADLINES=HEADLINES, MEANINGS=MEANINGS)
    environment.globals.update(MIN_TIME_STEP=MIN_TIME_STEP, MIN_PLATEAU_RUNS=MIN_PLATEAU_RUNS)
    environment.filters.update(figure=_figure, share=_share, counted=_counted, when=_when, tone=_tone, short=short_id)
    return environment


def _shortened(value: object) -> object:
    """Cuts long plain text. Markup and SVG paths are subclasses of str, and stay whole."""
    return f"{value[:MAX_TEXT_LENGTH]}…" if type(value) is str and len(value) > MAX_TEXT_LENGTH else value


def _figure(value: float, unit: Unit) -> str:
    return format_value(value, unit) if math.isfinite(value) else _share(value)


def _share(share: float) -> str:
    if math.isfinite(share):
        return f"{share:.2f}" if abs(share) < 1000 else f"{share:.1e}"
    return "NaN" if math.isnan(share) else "∞" if share > 0 else "−∞"


def _change(before: float, after: float, unit: Unit) -> str:
    if not math.isfinite(after - before):
        return ""
    if unit == "us" and before > 0:
        return f"{after / before - 1:+.1%}"
    return ("+" if after >= before else "") + format_value(after - before, unit)


def _counted(count: int, noun: str = "") -> str:
    return f"{count:,} {noun}{'s' if noun and count != 1 else ''}".rstrip()


def _when(started: datetime) -> str:
    return f"{started:%Y-%m-%d %H:%M}"


def _tone(outcome: ExitCode | Verdict) -> str:
    """Returns the CSS class of an outcome. Only a pass is green."""
    if outcome in (ExitCode.CONFORMS, Verdict.CONFORMS):
        return "good"
    if outcome in (Verdict.KNOWN_FAULT, Verdict.NOT_APPLICABLE):
        return "plain"
    return "bad" if outcome in (ExitCode.FAILED, Verdict.FAILED) else "warning"
