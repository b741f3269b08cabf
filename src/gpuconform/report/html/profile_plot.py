"""Drawing a profile's plot. The same image goes into a file and into the HTML page."""

import io
import math
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from gpuconform.report.html.profile_exhibit import Line, Panel, Plot
from gpuconform.report.wording import printable

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a4fb5", "#8c564b")
PEER_COLOUR, FAINT = "#1b2128", "#59636e"
MARKERS = "os^DvPX*"
SHADES = (0, 0.4, -0.45)
"""How far each line of a group goes from its colour towards white, or below zero towards black."""

COLUMNS, PANEL_INCHES, LEGEND_COLUMNS = 2, (6.2, 3.7), 5
MAX_LABEL_LENGTH, MAX_TITLE_LENGTH, PANEL_CHARACTERS = 32, 130, 78
MAX_LEVEL_TICKS = 8
MIN_DRAWN = 1e-18

Look = dict[str, Any]


def png(plot: Plot) -> bytes:
    return rendered(lambda: _figure(plot))


def rendered(draw: Callable[[], Figure]) -> bytes:
    # Dollar signs in a name are not mathematics, and a glyph that the font lacks is no reason to complain.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        draw().savefig(image := io.BytesIO(), format="png", dpi=100)
    return image.getvalue()


def _figure(plot: Plot) -> Figure:
    looks = _looks([line for panel in plot.panels for line in panel.lines])
    columns, rows = min(len(plot.panels), COLUMNS), math.ceil(len(plot.panels) / COLUMNS)
    legend_rows = math.ceil(len(looks) / LEGEND_COLUMNS)
    figure = Figure(
        (COLUMNS * PANEL_INCHES[0], rows * PANEL_INCHES[1] + 0.6 + 0.25 * legend_rows), layout="constrained"
    )
    figure.suptitle(cut(plot.title, MAX_TITLE_LENGTH))
    for number, panel in enumerate(plot.panels, 1):
        _draw(figure.add_subplot(rows, columns, number), plot, panel, looks)
    if looks:
        figure.legend(
            [Line2D([], [], **look) for look in looks.values()],
            [cut(name, MAX_LABEL_LENGTH) for name in looks],
            loc="outside lower center",
            ncols=math.ceil(len(looks) / legend_rows),
            frameon=False,
            handlelength=3,
            title=_wrapped(plot.note, 2 * PANEL_CHARACTERS) or None,
            title_fontsize="small",
        )
    return figure


def _draw(axes: Axes, plot: Plot, panel: Panel, looks: dict[str, Look]) -> None:
    drawn = []
    for line in panel.lines:
        values = [value if value and value >= MIN_DRAWN else math.nan for value in line.values]
        if finite := [value for value in values if not math.isnan(value)]:
            axes.plot(values, **looks[line.name])
            drawn += finite
    if drawn:
        _log_axis(axes, min(drawn), max(drawn))
    else:
        axes.set_yticks([])
        axes.text(0.5, 0.5, "Nothing to draw", ha="center", color=FAINT, transform=axes.transAxes)
    slanted: Look = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    labels = [cut(tick, MAX_LABEL_LENGTH) for tick in plot.ticks]
    axes.set_xticks(range(len(labels)), labels, **(slanted if len(labels) > MAX_LEVEL_TICKS else {}))
    axes.set_xlim(-0.4, len(labels) - 0.6)
    axes.tick_params(labelsize="small")
    axes.set_title(cut(panel.title, 2 * MAX_LABEL_LENGTH), loc="left", fontsize="medium", fontweight="bold")
    notes = (_wrapped(note, PANEL_CHARACTERS) for note in (plot.x_label, panel.note, _zeros(panel)))
    axes.set_xlabel("\n".join(filter(None, notes)), fontsize="small", color=FAINT)


def _log_axis(axes: Axes, low: float, high: float) -> None:
    """At least a decade, so that a few per cent do not look like a cliff."""
    margin = max(1.25, math.sqrt(10 * low / high))
    axes.set(yscale="log", ylim=(low / margin, high * margin))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1 else f"{value:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)


def _zeros(panel: Panel) -> str:
    names = [line.name + (" in part" if any(line.values) else "") for line in panel.lines if 0 in line.values]
    return f"Zero, so off a log scale: {', '.join(names)}" if names else ""


def _looks(lines: Sequence[Line]) -> dict[str, Look]:
    groups = list(dict.fromkeys(line.group for line in lines if line.group is not None))
    members: Counter[str | None] = Counter()
    looks = {}
    for line in {line.name: line for line in lines}.values():
        colour = PEER_COLOUR if line.group is None else COLOURS[groups.index(line.group) % len(COLOURS)]
        shade = SHADES[members[line.group] % len(SHADES)]
        shaded = tuple(part + shade * (1 - part if shade > 0 else part) for part in to_rgb(colour))
        looks[line.name] = {
            "color": shaded,
            "marker": MARKERS[members[line.group] % len(MARKERS)],
            "markerfacecolor": "white" if line.dashed else shaded,
            "markersize": 4.5,
            "linestyle": "--" if line.dashed else "-",
            "linewidth": 1.3,
        }
        members[line.group] += 1
    # Lines with nothing to draw still take their turn, so that the others look the same in every plot.
    drawn = {line.name for line in lines if any(line.values)}
    return {name: look for name, look in looks.items() if name in drawn}


def cut(text: str, longest: int) -> str:
    return printable(text if len(text) <= longest else f"{text[: longest - 1]}…")


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(cut(text, 4 * width), width, break_on_hyphens=False)
