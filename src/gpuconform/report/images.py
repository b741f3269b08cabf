"""Drawing a profile's plots, rasters and timelines. The same image goes into a file and into the HTML page."""

import io
import math
import textwrap
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from gpuconform.profile.section import Image, Line, Panel, Plot, Raster, Timeline
from gpuconform.report.wording import printable

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a4fb5", "#8c564b")
PEER_COLOUR, FAINT = "#1b2128", "#59636e"
MARKERS = "os^DvPX*"
SHADES = (0, 0.4, -0.45)
"""Each line of a group goes this far from its colour towards white, or below zero towards black."""

WIDTH_INCHES, HEIGHT_INCHES, PANEL_HEIGHT_INCHES = 12.4, 5.5, 3.7
COLUMNS, LEGEND_COLUMNS = 2, 5
MAX_LABEL_LENGTH, MAX_TITLE_LENGTH, PANEL_CHARACTERS = 32, 130, 78
MAX_HORIZONTAL_TICKS = 8
MIN_DRAWN = 1e-18

Style = dict[str, Any]


def png(image: Image) -> bytes:
    # Dollar signs in a name are not mathematics, and a glyph that the font lacks is no reason to complain.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure_of(image).savefig(file := io.BytesIO(), format="png", dpi=100)
    return file.getvalue()


def figure_of(image: Image) -> Figure:
    figure = Figure((WIDTH_INCHES, HEIGHT_INCHES), layout="constrained")
    figure.suptitle(_cut(image.title, MAX_TITLE_LENGTH))
    if isinstance(image, Plot):
        _draw_plot(figure, image)
    elif isinstance(image, Raster):
        _draw_raster(figure.add_subplot(), image)
    else:
        _draw_timeline(figure, image)
    return figure


def _draw_plot(figure: Figure, plot: Plot) -> None:
    styles = _styles([line for panel in plot.panels for line in panel.lines])
    columns, rows = min(len(plot.panels), COLUMNS), math.ceil(len(plot.panels) / COLUMNS)
    legend_rows = math.ceil(len(styles) / LEGEND_COLUMNS)
    figure.set_figheight(rows * PANEL_HEIGHT_INCHES + 0.6 + 0.25 * legend_rows)
    for number, panel in enumerate(plot.panels, 1):
        _draw_panel(figure.add_subplot(rows, columns, number), plot, panel, styles)
    if styles:
        figure.legend(
            [Line2D([], [], **style) for style in styles.values()],
            list(map(_cut, styles)),
            loc="outside lower center",
            ncols=math.ceil(len(styles) / legend_rows),
            frameon=False,
            handlelength=3,
            title=_wrapped(plot.note, 2 * PANEL_CHARACTERS) or None,
            title_fontsize="small",
        )


def _draw_panel(axes: Axes, plot: Plot, panel: Panel, styles: dict[str, Style]) -> None:
    drawn = []
    for line in panel.lines:
        values = [value if value and value >= MIN_DRAWN else math.nan for value in line.values]
        if finite := [value for value in values if not math.isnan(value)]:
            axes.plot(values, **styles[line.name])
            drawn += finite
    if drawn:
        _log_axis(axes, min(drawn), max(drawn))
    else:
        axes.set_yticks([])
        axes.text(0.5, 0.5, "Nothing to draw", ha="center", color=FAINT, transform=axes.transAxes)
    slanted: Style = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    labels = list(map(_cut, plot.ticks))
    axes.set_xticks(range(len(labels)), labels, **(slanted if len(labels) > MAX_HORIZONTAL_TICKS else {}))
    axes.set_xlim(-0.4, len(labels) - 0.6)
    axes.tick_params(labelsize="small")
    axes.set_title(_cut(panel.title, 2 * MAX_LABEL_LENGTH), loc="left", fontsize="medium", fontweight="bold")
    notes = (_wrapped(note, PANEL_CHARACTERS) for note in (plot.x_label, panel.note, _zeros_note(panel)))
    axes.set_xlabel("\n".join(filter(None, notes)), fontsize="small", color=FAINT)


def _log_axis(axes: Axes, low: float, high: float) -> None:
    """Span at least a decade, so that a few per cent do not look like a cliff."""
    margin = max(1.25, math.sqrt(10 * low / high))
    axes.set(yscale="log", ylim=(low / margin, high * margin))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1 else f"{value:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)


def _zeros_note(panel: Panel) -> str:
    names = [line.name + (" in part" if any(line.values) else "") for line in panel.lines if 0 in line.values]
    return f"Zero, so off a log scale: {', '.join(names)}" if names else ""


def _styles(lines: Sequence[Line]) -> dict[str, Style]:
    groups = list(dict.fromkeys(line.group for line in lines if line.group is not None))
    members: Counter[str | None] = Counter()
    styles = {}
    for line in {line.name: line for line in lines}.values():
        colour = PEER_COLOUR if line.group is None else COLOURS[groups.index(line.group) % len(COLOURS)]
        shade = SHADES[members[line.group] % len(SHADES)]
        shaded = tuple(part + shade * (1 - part if shade > 0 else part) for part in to_rgb(colour))
        styles[line.name] = {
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
    return {name: style for name, style in styles.items() if name in drawn}


def _draw_raster(axes: Axes, raster: Raster) -> None:
    """Each band is one unit high, and the first is at the bottom."""
    for number, band in enumerate(raster.bands):
        cycles = [cycle for row in band.rows for cycle in row]
        heights = [number + (place + 0.5) / len(band.rows) for place, row in enumerate(band.rows) for _ in row]
        axes.plot(cycles, heights, "|", markersize=3, color=COLOURS[number % len(COLOURS)])
        axes.axhline(number, color="black", linewidth=0.4, alpha=0.4)
    names = [_cut(band.name) for band in raster.bands]
    axes.set_yticks([number + 0.5 for number in range(len(names))], names)
    axes.tick_params(labelsize="small")
    axes.tick_params(axis="y", length=0)
    axes.set(xlim=(-1, raster.cycles), ylim=(0, len(names)), xlabel="cycle (ms)")


def _draw_timeline(figure: Figure, timeline: Timeline) -> None:
    """Each phase is one unit wide."""
    axes, phases, points = figure.add_subplot(), len(timeline.phases), len(timeline.areas[0].values)
    places = [phases * (point + 1) / points for point in range(points)]
    areas = [[value or 0 for value in area.values] for area in timeline.areas]
    labels = [_cut(area.name) if any(area.values) else "" for area in timeline.areas]
    axes.stackplot(places, areas, labels=labels, colors=COLOURS, linewidth=0)
    for line in timeline.lines:
        values = [math.nan if value is None else value for value in line.values]
        fmt = "o" if None in line.values else "--" if line.dashed else "-"
        axes.plot(places, values, fmt, label=_cut(line.name), color=PEER_COLOUR, linewidth=1.2, markerfacecolor="white")
    for boundary in range(1, phases):
        axes.axvline(boundary, color=FAINT, linewidth=0.5)
    axes.set_xticks([phase + 0.5 for phase in range(phases)], list(map(_cut, timeline.phases)))
    axes.tick_params(axis="x", length=0)
    axes.yaxis.set_major_formatter("{x:,.10g}")
    axes.set(xlim=(0, phases + 0.04), ylim=(0, None), ylabel="MiB")
    axes.set_xlabel("Allocations and releases in order, with every phase drawn equally wide", color=FAINT)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside right center", frameon=False, reverse=True)


def _cut(text: str, longest: int = MAX_LABEL_LENGTH) -> str:
    return printable(text if len(text) <= longest else f"{text[: longest - 1]}…")


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(_cut(text, 4 * width), width, break_on_hyphens=False)
