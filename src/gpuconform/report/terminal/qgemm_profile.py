"""The tables and plots of `gpuconform profile qgemm`."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from gpuconform.core.files import write_bytes
from gpuconform.kernels.qgemm.linear import ENTRY_POINT
from gpuconform.profile.qgemm.peers import CUBLAS, HUMMING, TORCH
from gpuconform.profile.qgemm.plan import FLOOR, OVERLAPPED_FLOOR, Row, gemm_wins_from, ratios, totals_us
from gpuconform.report.terminal.tables import print_table, write_csv

PEERS, FLOORS = (CUBLAS, TORCH, HUMMING), (FLOOR, OVERLAPPED_FLOOR)


def print_profile(title: str, rows: Sequence[Row]) -> None:
    totals, (headings, *cells) = totals_us(rows), _table(rows)
    names, over = _names(rows), ratios(totals)
    print(f"{title}\n\nMedian µs")
    print_table(headings, cells)
    print("\nSummed over the projections")
    print_table(("M", *names), ((str(m), *_times(total, names)) for m, total in totals.items()), left=0)
    print(f"\nThe time of {ENTRY_POINT}, the entry point, over that of others")
    print_table(
        ("M", "share of the floor", *(name.replace("_", " ") for name in over)),
        (
            (str(m), f"{total[FLOOR] / total[ENTRY_POINT]:.0%}", *(f"{by_m[m]:.2f}" for by_m in over.values()))
            for m, total in totals.items()
        ),
        left=0,
    )
    first = gemm_wins_from(totals)
    print(f"\nThe GEMV gives way to a GEMM {f'from M = {first} on' if first else 'at none of these M'}.")
    if HUMMING not in names:
        print("Humming was not timed: it needs a GPU, and the package humming-kernels.")


def write_table_and_plots(title: str, rows: Sequence[Row], out: Path) -> None:
    write_csv(out / "qgemm.csv", _table(rows))
    totals, names = totals_us(rows), _names(rows)
    figure = Figure((16, 5), layout="constrained")
    figure.suptitle(f"{title}; summed over four projections")
    time, share, ratio = figure.subplots(1, 3, sharex=True)
    for number, name in enumerate(names):
        timed = {m: total for m, total in totals.items() if name in total}
        style = ":" if name in FLOORS else "--." if name in PEERS else "-o"
        look = {"color": f"C{number}", "label": name, "linewidth": 2.5 if name == ENTRY_POINT else 1.2, "markersize": 4}
        time.plot(list(timed), [total[name] for total in timed.values()], style, **look)
        if name not in FLOORS:
            share.plot(list(timed), [100 * total[FLOOR] / total[name] for total in timed.values()], style, **look)
        if name in PEERS:
            ratio.plot(list(timed), [total[ENTRY_POINT] / total[name] for total in timed.values()], style, **look)
    if first := gemm_wins_from(totals):
        time.axvline(first, color="black", linewidth=0.8, linestyle="-.", label="a GEMM beats the GEMV from here")
    ratio.axhline(1, color="black", linewidth=0.8)
    time.set(yscale="log", title="Time (µs)")
    share.set(title="Share of the read floor (%)", ylim=(0, None))
    ratio.set(title=f"Time of {ENTRY_POINT} over a peer's; lower is better", ylim=(0, None))
    for axes in (time, share, ratio):
        axes.set_xscale("log", base=2)
        axes.set_xticks(list(totals), list(map(str, totals)))
        axes.set_xlabel("M, the rows of activations")
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    figure.savefig(image := io.BytesIO(), format="png")
    write_bytes(out / "qgemm.png", image.getvalue())


def _names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.median_us))


def _table(rows: Sequence[Row]) -> list[list[str]]:
    names = _names(rows)
    cells = [[row.projection, *map(str, (row.m, row.k, row.n)), *_times(row.median_us, names)] for row in rows]
    return [["projection", "M", "K", "N", *names], *cells]


def _times(median_us: Mapping[str, float], names: Sequence[str]) -> list[str]:
    return [f"{median_us[name]:.1f}" if name in median_us else "" for name in names]
