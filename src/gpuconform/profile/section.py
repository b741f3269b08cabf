"""What a profile shows: statements, tables, and images as data. A profile.json stores it under "exhibit"."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

FILE_NAME, FORMAT_VERSION = "profile.json", 1
MAX_PLOTS, MAX_PANELS, MAX_LINES, MAX_POINTS, MAX_STATEMENTS = 12, 6, 48, 64, 100
MAX_RASTERS, MAX_BANDS, MAX_ROWS, MAX_CYCLES = 8, 64, 400, 1000
MAX_TIMELINES, MAX_PHASES, MAX_AREAS, MAX_TIMELINE_POINTS = 4, 16, 8, 2000

Value = Annotated[float, Field(ge=0, le=1e18, allow_inf_nan=False)]


@dataclass(frozen=True)
class Line:
    """A line has a value for each tick, or None for a gap. Lines of one `group` share a colour; a peer has none."""

    name: str
    values: list[Value | None]
    group: str | None = None
    dashed: bool = False


@dataclass(frozen=True)
class Panel:
    """A panel is one pair of axes. Its `note` says what is missing from it."""

    title: str
    lines: Annotated[list[Line], Field(max_length=MAX_LINES)]
    note: str = ""


@dataclass(frozen=True)
class Plot:
    """A plot's panels each have a logarithmic y axis, over the same evenly spaced `ticks`."""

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
    """A band is one layer of a spike raster. Each row lists the cycles in which one neuron fired."""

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
    """A timeline shows memory in MiB, as stacked `areas` under `lines`. Each phase has equally many values."""

    title: str
    phases: Annotated[list[str], Field(min_length=1, max_length=MAX_PHASES)]
    areas: Annotated[list[Line], Field(min_length=1, max_length=MAX_AREAS)]
    lines: Annotated[list[Line], Field(max_length=MAX_AREAS)]

    def __post_init__(self) -> None:
        counts = {len(line.values) for line in (*self.areas, *self.lines)}
        if len(counts) != 1 or not 1 <= min(counts) <= MAX_TIMELINE_POINTS:
            raise ValueError(f"all areas and lines need the same number of values, from 1 to {MAX_TIMELINE_POINTS}")


Image = Plot | Raster | Timeline


@dataclass(frozen=True)
class Table:
    """A table's first `left` columns are labels, which are aligned to the left."""

    title: str
    headings: list[str]
    rows: list[list[str]]
    left: int = 1


@dataclass(frozen=True)
class Statement:
    heading: str
    text: str


@dataclass(frozen=True)
class ReportSection:
    title: str
    statements: Annotated[list[Statement], Field(max_length=MAX_STATEMENTS)]
    plots: Annotated[list[Plot], Field(max_length=MAX_PLOTS)]
    rasters: Annotated[list[Raster], Field(max_length=MAX_RASTERS)] = field(default_factory=list)
    timelines: Annotated[list[Timeline], Field(max_length=MAX_TIMELINES)] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
