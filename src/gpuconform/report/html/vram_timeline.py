"""Drawing memory over a job's phases. The same image goes into a file and into the HTML page."""

import math

from matplotlib.figure import Figure

from gpuconform.report.html.profile_exhibit import Timeline
from gpuconform.report.html.profile_plot import (
    COLOURS,
    COLUMNS,
    FAINT,
    MAX_LABEL_LENGTH,
    MAX_TITLE_LENGTH,
    PANEL_INCHES,
    PEER_COLOUR,
    cut,
    rendered,
)

HEIGHT_INCHES = 5.5


def png(timeline: Timeline) -> bytes:
    return rendered(lambda: _figure(timeline))


def _figure(timeline: Timeline) -> Figure:
    """Each phase is one unit wide."""
    figure = Figure((COLUMNS * PANEL_INCHES[0], HEIGHT_INCHES), layout="constrained")
    figure.suptitle(cut(timeline.title, MAX_TITLE_LENGTH))
    axes = figure.add_subplot()
    phases, points = len(timeline.phases), len(timeline.areas[0].values)
    places = [phases * (point + 1) / points for point in range(points)]
    axes.stackplot(
        places,
        [[value or 0 for value in area.values] for area in timeline.areas],
        labels=[cut(area.name, MAX_LABEL_LENGTH) if any(area.values) else "" for area in timeline.areas],
        colors=COLOURS,
        linewidth=0,
    )
    for line in timeline.lines:
        values = [math.nan if value is None else value for value in line.values]
        look = "o" if None in line.values else "--" if line.dashed else "-"
        name = cut(line.name, MAX_LABEL_LENGTH)
        axes.plot(places, values, look, label=name, color=PEER_COLOUR, linewidth=1.2, markerfacecolor="white")
    for boundary in range(1, phases):
        axes.axvline(boundary, color=FAINT, linewidth=0.5)
    axes.set_xticks([phase + 0.5 for phase in range(phases)], [cut(name, MAX_LABEL_LENGTH) for name in timeline.phases])
    axes.tick_params(axis="x", length=0)
    axes.yaxis.set_major_formatter("{x:,.10g}")
    axes.set(xlim=(0, phases + 0.04), ylim=(0, None), ylabel="MiB")
    axes.set_xlabel("Allocations and releases in order, with every phase drawn equally wide", color=FAINT)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside right center", frameon=False, reverse=True)
    return figure
