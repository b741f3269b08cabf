"""Baseline files: one for each kind of hardware, and for each pinned card, with one entry for each measuring test."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import pydantic

from gpuconform.core.files import locked, make_folder, write_bytes, write_json
from gpuconform.core.outcomes import FatalError
from gpuconform.core.reading import read_versioned
from gpuconform.device.discovery import Device, Hardware
from gpuconform.results.record import Unit

FORMAT_VERSION = 1
PREVIOUS_FOLDER = "previous"

Finite = Annotated[float, pydantic.Field(allow_inf_nan=False)]
NonNegative = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class Entry:
    """The expected time or memory of one test. All figures are in `unit`.

    `spread` is the standard deviation between processes, and `provenance` is a key of the file's table. Where several
    cards are pooled, `cards` holds the value of each by its UUID. A `host_dependent` time, such as that of a transfer,
    applies only to the cards that it was measured on.
    """

    value: Finite
    spread: NonNegative
    tolerance: NonNegative
    unit: Unit
    case_hash: str
    provenance: str
    cards: dict[str, Finite] = field(default_factory=dict)
    kernels: tuple[str, ...] = ()
    first_call_us: NonNegative | None = None
    host_dependent: bool = False


@dataclass(frozen=True)
class Provenance:
    """Where some entries came from: a refresh or an accepted run, with any `reason` that the user gave.

    `built_in_only` says that no subject of a user's can be among them. `shipped` entries come with gpuconform, and all
    others are the user's: in a checkout, one file may hold both.
    """

    suite_version: str
    processes: Annotated[int, pydantic.Field(ge=1)]
    cards: tuple[str, ...]
    stack: dict[str, str]
    reason: str | None = None
    built_in_only: bool = False
    shipped: bool = False


@pydantic.with_config(pydantic.ConfigDict(strict=True, extra="forbid"))
@dataclass(frozen=True)
class Baseline:
    """The content of one baseline file. `card` is the UUID that it is pinned to, if any."""

    hardware: Hardware
    entries: dict[str, Entry]
    provenance: dict[str, Provenance]
    card: str | None = None
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True)
class Expected:
    """The entry that a test is compared with, along with its provenance and whether it is pinned to the card."""

    entry: Entry
    source: Provenance
    pinned: bool = False

    def for_card(self, device: Device) -> "Expected | None":
        """Narrow a time that depends on the host to this card's own value. Return None if the user measured none."""
        if device.uuid and (self.source.shipped or device.uuid not in (self.entry.cards or self.source.cards)):
            return None
        value = self.entry.cards.get(device.uuid or "", self.entry.value)
        scale = value / self.entry.value
        own = replace(self.entry, value=value, spread=self.entry.spread * scale, tolerance=self.entry.tolerance * scale)
        return replace(self, entry=own)


def file_name(hardware: Hardware, card: str | None = None) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", f"{hardware} {card or ''}".lower())) + ".json"


def read_baseline(path: Path) -> Baseline:
    baseline = read_versioned(path, Baseline, FORMAT_VERSION)
    for key, entry in baseline.entries.items():
        if entry.provenance not in baseline.provenance:
            raise FatalError(
                f"{path}: field entries > {key} > provenance: {entry.provenance!r} is not in the file's table"
            )
        if entry.unit == "us" and min((entry.value, *entry.cards.values())) <= 0:
            raise FatalError(f"{path}: field entries > {key} > value: a time must be greater than 0")
    return baseline


def stored_entries(folders: Sequence[Path], hardware: Hardware, card: str | None = None) -> dict[str, Entry]:
    """Read the entries of this hardware, or those pinned to one card of it. A later folder takes precedence."""
    return {key: entry for folder in folders for key, entry in stored_baseline(folder, hardware, card).entries.items()}


def expected_entries(folders: Sequence[Path], device: Device) -> dict[str, Expected]:
    """Read all entries that apply to a device. One that is pinned to the card takes precedence over its model's."""
    expected = {}
    for card in dict.fromkeys((None, device.uuid)):
        for stored in (stored_baseline(folder, device.hardware, card) for folder in folders):
            for key, entry in stored.entries.items():
                expected[key] = Expected(entry, stored.provenance[entry.provenance], pinned=bool(card))
    return expected


def merge_into(
    folder: Path,
    new: Baseline,
    prune: Mapping[str, Entry] | None = None,
    revise: Callable[[Baseline], Baseline] | None = None,
) -> Path:
    """Replace and add entries, and keep all others. A file that does not read is never overwritten.

    If a stored entry changes, the file as it was is kept in PREVIOUS_FOLDER.

    An entry of `prune` is removed, unless another process has recorded it anew meanwhile. `revise` is for new entries
    that depend on the stored ones: it is called under the file's lock, and its result takes their place.
    """
    path = folder / file_name(new.hardware, new.card)
    with locked(path):
        old = stored_baseline(folder, new.hardware, new.card)
        new = _with_unique_provenance(revise(new) if revise else new, old.provenance)
        entries = {key: e for key, e in old.entries.items() if e != (prune or {}).get(key)} | new.entries
        used = {entry.provenance for entry in entries.values()}
        provenance = {key: value for key, value in (old.provenance | new.provenance).items() if key in used}
        if any(entries.get(key) != entry for key, entry in old.entries.items()):
            back_up(path)
        write_json(path, replace(new, entries=entries, provenance=provenance))
    return path


def stored_baseline(folder: Path, hardware: Hardware, card: str | None = None) -> Baseline:
    """Read a folder's baseline of this hardware or card, or return an empty one if there is no such file."""
    path = folder / file_name(hardware, card)
    if not path.exists() and not path.is_symlink():
        return Baseline(hardware, {}, {}, card)
    baseline = read_baseline(path)
    if baseline.hardware != hardware:
        raise FatalError(f"{path}: field hardware says {baseline.hardware}, but the file's name is that of {hardware}")
    if baseline.card != card:
        raise FatalError(
            f"{path}: field card says {baseline.card!r}, but the file's name is that of {card or 'no one card'}"
        )
    return baseline


def back_up(path: Path) -> None:
    """Copy a file to a new folder in PREVIOUS_FOLDER. It keeps its name, so that the folder works as `--baselines`."""
    folder = path.parent / PREVIOUS_FOLDER / datetime.now(UTC).strftime("%Y-%m-%dT%H%M%S.%fZ")
    make_folder(folder)
    write_bytes(folder / path.name, path.read_bytes())


def _with_unique_provenance(new: Baseline, taken: Mapping[str, Provenance]) -> Baseline:
    """Rename provenance keys that are taken. One run may be accepted twice, and each time keeps its own reason."""
    keys = {}
    for key, source in new.provenance.items():
        candidates = (key, *(f"{key} #{number}" for number in range(2, len(taken) + 2)))
        keys[key] = next(candidate for candidate in candidates if taken.get(candidate, source) == source)
    entries = {name: replace(entry, provenance=keys[entry.provenance]) for name, entry in new.entries.items()}
    return replace(new, entries=entries, provenance={keys[key]: source for key, source in new.provenance.items()})
