"""How a measurement is worded, in the gate's messages and in every report."""

from collections.abc import Sequence

from gpuconform.results.record import Unit

MAX_KERNELS_NAMED = 3


def format_value(value: float, unit: Unit) -> str:
    return f"{value:,.2f} µs" if unit == "us" else f"{value / 2**20:,.2f} MiB"


def kernel_diff(before: Sequence[str], now: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the kernels that were added and those that were removed. An empty list means that none were recorded."""
    if not (before and now):
        return [], []
    return [n for n in dict.fromkeys(now) if n not in before], [n for n in dict.fromkeys(before) if n not in now]


def changed_kernels(before: Sequence[str], now: Sequence[str]) -> str | None:
    """Say how the kernels differ, if both lists are known and they do."""
    added, removed = kernel_diff(before, now)
    changes = (("now", added), ("no longer", removed))
    parts = [f"{label} {first_few(names, MAX_KERNELS_NAMED)}" for label, names in changes if names]
    return f"other kernels ran: {'; '.join(parts)}" if parts else None


def first_few(names: Sequence[str], most: int, separator: str = ", ") -> str:
    return separator.join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
