"""Drawing a spike raster. The same image goes into a file and into the HTML page."""

from matplotlib.figure import Figure

from gpuconform.report.html.profile_exhibit import Raster
from gpuconform.report.html.profile_plot import (
    COLOURS,
    COLUMNS,
    MAX_LABEL_LENGTH,
    MAX_TITLE_LENGTH,
    PANEL_INCHES,
    cut,
    rendered,
)

HEIGHT_INCHES, MARK_POINTS = 5.5, 3


def png(raster: Raster) -> bytes:
    return rendered(lambda: _figure(raster))


def _figure(raster: Raster) -> Figure:
    """Each band is one unit high, and the first is at the bottom."""
    figure = Figure((COLUMNS * PANEL_INCHES[0], HEIGHT_INCHES), layout="constrained")
    figure.suptitle(cut(raster.title, MAX_TITLE_LENGTH))
    axes = figure.add_subplot()
    for number, band in enumerate(raster.bands):
        cycles = [cycle for row in band.rows for cycle in row]
        heights = [number + (place + 0.5) / len(band.rows) for place, row in enumerate(band.rows) for _ in row]
        axes.plot(cycles, heights, "|", markersize=MARK_POINTS, color=COLOURS[number % len(COLOURS)])
        axes.axhline(number, color="black", linewidth=0.4, alpha=0.4)
    names = [cut(band.name, MAX_LABEL_LENGTH) for band in raster.bands]
    axes.set_yticks([number + 0.5 for number in range(len(names))], names)
    axes.tick_params(labelsize="small")
    axes.tick_params(axis="y", length=0)
    axes.set(xlim=(-1, raster.cycles), ylim=(0, len(names)), xlabel="cycle (ms)")
    return figure
