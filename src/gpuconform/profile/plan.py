"""What a workload provides to be profiled: a plan of steps, each of which gives one row."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, Protocol, TypeVar

from gpuconform.core.outcomes import Verdict
from gpuconform.device.discovery import Device
from gpuconform.profile.section import Image, Plot, Raster, ReportSection, Statement, Table, Timeline
from gpuconform.results.formatting import first_few

MAX_LISTED_REASONS, MAX_LISTED_STEPS = 50, 4


class Step(Protocol):
    """A step names one measurement. It can be hashed and pickled, and `str` describes it in messages."""

    @property
    def subject(self) -> str:
        """Return what is timed. If it crashes or hangs, its other steps are not run."""


S = TypeVar("S", bound=Step)
F = TypeVar("F")


@dataclass(frozen=True)
class Row(Generic[F]):
    """A row is the outcome of one step: the figures, or the reason why there are none or they mean nothing."""

    figures: F | None = None
    verdict: Verdict = Verdict.CONFORMS
    reason: str | None = None


@dataclass(frozen=True)
class Profile:
    """A profile is all that the renderer prints and writes.

    `preamble` says what was timed and where. `fields` go into profile.json. `csv` and `images` are keyed by the stems
    of their files.
    """

    title: str
    preamble: list[str]
    tables: list[Table]
    statements: list[Statement]
    fields: Mapping[str, object]
    csv: dict[str, Table] = field(default_factory=dict)
    images: Mapping[str, Image] = field(default_factory=dict)

    @property
    def section(self) -> ReportSection:
        return ReportSection(
            self.title,
            [*(Statement("Setup", line) for line in self.preamble), *self.statements],
            [image for image in self.images.values() if isinstance(image, Plot)],
            [image for image in self.images.values() if isinstance(image, Raster)],
            [image for image in self.images.values() if isinstance(image, Timeline)],
            [table for table in self.tables if table.rows],
        )


class Plan(ABC, Generic[S, F]):
    """A plan lists its steps, measures one, and presents the rows.

    `start` and `measure` run on a copy of the plan in a worker process, which may keep state between steps.
    """

    devices: Sequence[Device]

    limit_s: float | None = None
    """A step that takes longer has hung."""

    fatal_errors: tuple[type[Exception], ...] = (Exception,)
    """On CUDA, these end the worker. The default suits steps that may fail inside a graph capture."""

    peers: Collection[str] = ()
    """A profile in which only these subjects were timed has checked nothing."""

    optional_files: Collection[str] = ()
    """Not every run writes these, so an earlier run's are deleted first."""

    @abstractmethod
    def steps(self, device: Device) -> Sequence[S]:
        """Return the steps for one of the devices, in the order in which they run."""

    def start(self, device: Device) -> None:
        """Prepare a new worker process."""

    @abstractmethod
    def measure(self, step: S, device: Device) -> Row[F]:
        """Time one step. An exception becomes the row's verdict and reason."""

    @abstractmethod
    def present(self, rows: Mapping[S, Row[F]]) -> Profile:
        """Turn a row for each step into tables and images. Any row may lack figures."""

    def progress(self, step: S) -> str:
        """Return the text of the progress line, which is printed when it changes."""
        return str(step)

    def profile(self, rows: Mapping[S, Row[F]]) -> Profile:
        """Present the rows, and end with every step that gave no figure."""
        presented = self.present(rows)
        return replace(presented, statements=[*presented.statements, *_problems(rows)])


def _problems(rows: Mapping[S, Row[F]]) -> Iterator[Statement]:
    """Failures come last, where a terminal leaves them in sight, and are the last to be cut."""
    groups: dict[tuple[str, Verdict, str | None], list[str]] = {}
    for step, row in rows.items():
        if row.verdict is not Verdict.CONFORMS:
            groups.setdefault((step.subject, row.verdict, row.reason), []).append(str(step))
    ordered = sorted(groups, key=lambda key: (key[1] is Verdict.FAILED, key[1].unjudged))
    if cut := ordered[:-MAX_LISTED_REASONS]:
        subjects = ", ".join(dict.fromkeys(subject for subject, *_ in cut))
        yield Statement("No figure", f"steps of {subjects}, for {len(cut)} more reasons than are listed below")
    for subject, verdict, reason in ordered[-MAX_LISTED_REASONS:]:
        steps = first_few(groups[subject, verdict, reason], MAX_LISTED_STEPS, "; ")
        yield Statement(f"No figure ({verdict.replace('-', ' ')})", f"{steps}: {reason}")
