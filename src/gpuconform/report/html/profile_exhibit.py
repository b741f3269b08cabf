"""What a profile.json holds for the HTML page, under "exhibit": statements, and images as data.

See docs/fleet/reports.md.
"""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

FORMAT_VERSION = 1
"""Of every profile.json."""

FILE_NAME = "profile.json"
MAX_PLOTS, MAX_PANELS, MAX_LINES, MAX_POINTS, MAX_STATEMENTS = 12, 6, 48, 64, 100
MAX_RASTERS, MAX_BANDS, MAX_ROWS, MAX_CYCLES = 8, 64, 400, 1000
MAX_TIMELINES, MAX_PHASES, MAX_AREAS, MAX_MOMENTS = 4, 16, 8, 2000

Value = Annotated[float, Field(ge=0, le=1e18, allow_inf_nan=False)]


@dataclass(frozen=True)
class Line:
    """A value for each of a plot's ticks, or None for a gap. Lines of one `group` share a colour; a peer has none."""

    name: str
    values: list[Value | None]
    group: str | None = None
    dashed: bool = False


@dataclass(frozen=True)
class Panel:
    """The `note` says what is missing from it."""

    title: str
    lines: Annotated[list[Line], Field(max_length=MAX_LINES)]
    note: str = ""


@dataclass(frozen=True)
class Plot:
    """Panels with a logarithmic y axis each, over the same evenly spaced `ticks`."""

    title: str
    x_label: str
    ticks: Annotated[list[str], Field(min_length=1, max_length=MAX_POINTS)]
    panels: Annotated[list[Panel], Field(min_length=1, max_length=MAX_PANELS)]
    note: str = ""

    def __post_init__(self) -> None:
        if any(len(line.values) != len(self.ticks) for panel in self.panels for line in panel.lines):
            raise ValueError("every line needs one value for each tick")


@dataclass(frozen=True)
class Band:
    """A row for each neuron, with the cycles in which it fired."""

    name: str
    rows: Annotated[list[list[Annotated[int, Field(ge=0)]]], Field(max_length=MAX_ROWS)]


@dataclass(frozen=True)
class Raster:
    title: str
    cycles: Annotated[int, Field(ge=1, le=MAX_CYCLES)]
    bands: Annotated[list[Band], Field(min_length=1, max_length=MAX_BANDS)]

    def __post_init__(self) -> None:
        rows = [row for band in self.bands for row in band.rows]
        if len(rows) > MAX_ROWS:
            raise ValueError(f"a raster holds up to {MAX_ROWS} rows")
        if any(len(row) > self.cycles or max(row, default=0) >= self.cycles for row in rows):
            raise ValueError(f"a neuron's spikes must fit in {self.cycles} cycles")


@dataclass(frozen=True)
class Timeline:
    """Memory in MiB, as stacked `areas` under `lines`. Each phase has an equal share of their values."""

    title: str
    phases: Annotated[list[str], Field(min_length=1, max_length=MAX_PHASES)]
    areas: Annotated[list[Line], Field(min_length=1, max_length=MAX_AREAS)]
    lines: Annotated[list[Line], Field(max_length=MAX_AREAS)]

    def __post_init__(self) -> None:
        counts = {len(line.values) for line in (*self.areas, *self.lines)}
        if len(counts) != 1 or not 1 <= min(counts) <= MAX_MOMENTS:
            raise ValueError(f"all areas and lines need the same number of values, from 1 to {MAX_MOMENTS}")


@dataclass(frozen=True)
class Statement:
    heading: str
    text: str


@dataclass(frozen=True)
class Exhibit:
    title: str
    statements: Annotated[list[Statement], Field(max_length=MAX_STATEMENTS)]
    plots: Annotated[list[Plot], Field(max_length=MAX_PLOTS)]
    rasters: Annotated[list[Raster], Field(max_length=MAX_RASTERS)] = field(default_factory=list)
    timelines: Annotated[list[Timeline], Field(max_length=MAX_TIMELINES)] = field(default_factory=list)
