"""The plots of one test, as SVG files. A run has thousands, so no plotting library draws them."""

import math
from collections.abc import Iterator, Sequence
from xml.etree import ElementTree

from gpuconform.core.finding import Finding
from gpuconform.report.export.junit import xml_text
from gpuconform.report.shares import bar_length, nan_as_worst
from gpuconform.results.formatting import format_value
from gpuconform.results.record import WORSE, CheckRecord, Measurement

WIDTH, ROW, LEFT, RIGHT = 720, 26, 220, 640
"""Labels end at LEFT, and the axis goes from there to RIGHT."""
MAX_LABEL_LENGTH = 30
MAX_BARS = 20
INK, FAINT, BAND, GOOD, BAD = "#1b2128", "#59636e", "#dde5ec", "#17733a", "#c0202c"


def plots(test: CheckRecord) -> Iterator[tuple[str, bytes]]:
    """Yields each plot's title and SVG."""
    if test.measurement and math.isfinite(test.measurement.value):
        yield "Measured against the baseline", _against_baseline(test.measurement)
    if shares := [(finding.share, finding) for finding in test.findings if finding.share is not None]:
        yield "Largest share of each bound", _shares(shares)


class _Drawing:
    def __init__(self, rows: int) -> None:
        self._root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", style="font: 12px sans-serif")
        height = ROW * (rows + 1) + 8
        self._root.attrib |= {"width": str(WIDTH), "height": str(height), "viewBox": f"0 0 {WIDTH} {height}"}
        self.box(0, WIDTH, 0, height, "#fff")

    def box(self, left: float, right: float, top: float, height: float, fill: str) -> None:
        self._add("rect", fill, x=left, y=top, width=max(right - left, 1), height=height)

    def dot(self, x: float, row: int, radius: int, fill: str) -> None:
        self._add("circle", fill, cx=x, cy=ROW * (row + 0.5), r=radius)

    def text(self, x: float, row: int, text: str, anchor: str) -> None:
        element = self._add("text", INK, x=x, y=ROW * (row + 0.5) + 4)
        element.set("text-anchor", anchor)
        element.text = xml_text(text if len(text) <= MAX_LABEL_LENGTH else f"{text[: MAX_LABEL_LENGTH - 1]}…")

    def svg(self) -> bytes:
        return ElementTree.tostring(self._root, encoding="unicode").encode()

    def _add(self, tag: str, fill: str, **numbers: float) -> ElementTree.Element:
        return ElementTree.SubElement(self._root, tag, {name: f"{n:.1f}" for name, n in numbers.items()}, fill=fill)


def _against_baseline(measurement: Measurement) -> bytes:
    value, baseline, unit = measurement.value, measurement.baseline, measurement.unit
    tolerance = measurement.tolerance or 0
    band = [baseline - tolerance, baseline + tolerance] if baseline is not None else []
    band = band if all(map(math.isfinite, band)) else []
    rows = [
        (label, finite, radius, fill)
        for label, figures, radius, fill in (
            (format_value(value, unit), [value], 6, BAD if measurement.comparison in WORSE else INK),
            ("samples", measurement.samples, 2, FAINT),
            ("earlier attempts", [sample for attempt in measurement.earlier for sample in attempt], 2, FAINT),
            ("fresh processes", measurement.fresh, 4, INK),
        )
        if (finite := list(filter(math.isfinite, figures)))
    ]
    shown = band + [number for _, figures, _, _ in rows for number in figures]
    margin = (max(shown) - min(shown)) / 10 or abs(value) / 10 or 1
    low, high = min(shown) - margin, max(shown) + margin

    def x(number: float) -> float:
        return LEFT + (RIGHT - LEFT) * (number - low) / (high - low)

    drawing = _Drawing(len(rows) + 1)
    if band and baseline is not None:
        drawing.box(x(band[0]), x(band[1]), ROW, ROW * len(rows), BAND)
        drawing.box(x(baseline), x(baseline), ROW, ROW * len(rows), FAINT)
        drawing.text(x(baseline), 0, f"baseline {format_value(baseline, unit)}", "middle")
    for row, (label, figures, radius, fill) in enumerate(rows, 1):
        drawing.text(LEFT - 10, row, label, "end")
        for number in figures:
            drawing.dot(x(number), row, radius, fill)
    drawing.box(LEFT, RIGHT, ROW * (len(rows) + 1), 1, FAINT)
    drawing.text(LEFT, len(rows) + 1, format_value(low, unit), "start")
    drawing.text(RIGHT, len(rows) + 1, format_value(high, unit), "end")
    return drawing.svg()


def _shares(shares: Sequence[tuple[float, Finding]]) -> bytes:
    def x(share: float) -> float:
        return LEFT + (RIGHT - LEFT) * bar_length(share)

    worst: dict[str, tuple[float, Finding]] = {}
    for share, finding in sorted(shares, key=lambda used: -nan_as_worst(used[0])):
        worst.setdefault(finding.check, (share, finding))
    bars = list(worst.values())[:MAX_BARS]
    drawing = _Drawing(len(bars))
    drawing.box(LEFT, x(1), 0, ROW * len(bars), BAND)
    for row, (share, finding) in enumerate(bars):
        drawing.text(LEFT - 10, row, finding.check, "end")
        drawing.box(
            LEFT, x(share), ROW * row + 7, ROW - 14, FAINT if finding.known_fault else GOOD if share <= 1 else BAD
        )
        drawing.text(RIGHT + 10, row, f"{share:.3g}", "start")
    drawing.box(x(1), x(1), 0, ROW * len(bars), INK)
    drawing.text(x(1), len(bars), "the bound", "middle")
    return drawing.svg()
