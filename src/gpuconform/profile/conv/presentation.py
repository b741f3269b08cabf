"""The tables, plots and statements of `gpuconform profile conv`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from itertools import product

from gpuconform.core.outcomes import Verdict
from gpuconform.device.discovery import Device
from gpuconform.profile.conv.conclusions import conclusions
from gpuconform.profile.conv.figures import BEST, FORCED, ConvResults, Figures, LayerStep, Measure, value_of
from gpuconform.profile.plan import Profile, Row
from gpuconform.profile.section import Line, Panel, Plot, Statement, Table

HEADLINE = ("vgg19", 8)
TIMES: dict[Measure, str] = {
    "convolution_us": "Convolution (µs)",
    "overhead_us": "Pre- and post-processing (µs)",
    "device_us": "Device time of the whole call (µs)",
    "total_us": "Total, with allocation and copies (µs)",
}
MEASURES: dict[Measure, str] = TIMES | {"workspace_bytes": "Workspace (MiB)"}
UNKNOWN, PARTIAL = "unknown", "partial"


def profile_of(results: ConvResults, device: Device, runs: int) -> Profile:
    nets, batches, judged = results.nets, results.batches, conclusions(results)
    where = str(device.hardware) + ("" if device.is_gpu else ", shrunken layers")
    preamble = [
        f"{device.id}: {where}",
        f"No layer has a bias. A net is {PARTIAL} if one of its layers was not timed; n/a is not applicable.",
        "The claims are judged in fp32, with each family at its fastest.",
    ]
    tables: list[Table] = []
    plots = {}
    for net in nets:
        for batch in sorted({min(batches), max(batches)}):
            tables += _layer_tables(results, net, batch)
            panels = _panels(results, partial(_by_layer, results, net, batch))
            note = _gaps(results, net, [batch], "A gap is a layer")
            title = f"{net} by layer at batch {batch}: {where}"
            plots[f"{net}-layers-batch{batch}"] = Plot(title, "", list(nets[net]), panels, note)
        panels = _panels(results, partial(_by_batch, results, net))
        note = _gaps(results, net, batches, "No sum is drawn with a layer")
        title = f"{net}, all {len(nets[net])} layers, by batch size: {where}"
        plots[f"{net}-batches"] = Plot(title, "batch size", list(map(str, batches)), panels, note)

    columns = list(product(nets, batches))
    ratios = [[*pair, *(_ratio(results.over(*column, *pair)) for column in columns)] for pair in _pairs(results)]
    headings = ["subject", "peer", *(f"{net} {batch}" for net, batch in columns)]
    tables.append(Table("Device time of all layers over the peer's, by net and batch size", headings, ratios, left=2))
    statements = [headline for net in nets for headline in _headlines(results, net, max(batches))]
    for one in judged:
        text = f"{one.answer.capitalize()}: {one.figure}. Criterion: {one.criterion}."
        statements.append(Statement(f"Claim on {one.net} that {one.claim}", text))

    names = [contender.id for contender in results.contenders]
    steps = [LayerStep(net, *rest) for net, layers in nets.items() for rest in product(layers, batches, names)]
    rows = {step: results.row(*step) for step in steps}
    summary = {
        **results.ratios(*HEADLINE),
        "by_net": {net: {batch: results.ratios(net, batch) for batch in batches} for net in nets},
        "peers": {subject.id: subject.peers["over_cudnn"] for subject in results.subjects},
    }
    stored = [
        step._asdict() | asdict(row.figures or Figures()) | {"verdict": row.verdict, "reason": row.reason}
        for step, row in rows.items()
    ]
    fields = {"runs": runs, "shrunken": not device.is_gpu, "rows": stored, "summary": summary, "conclusions": judged}
    csv = {"layers": _layers_csv(rows), "nets": _nets_csv(results)}
    return Profile("Convolution", preamble, tables, statements, fields, csv, plots)


def _pairs(results: ConvResults) -> list[tuple[str, str]]:
    """Pair each subject with each of its peers, strongest first."""
    return [(subject.id, peer) for subject in results.subjects for peer in dict.fromkeys(subject.peers.values())]


def _headlines(results: ConvResults, net: str, batch: int) -> Iterator[Statement]:
    by_peer: dict[str, list[str]] = {}
    for subject, peer in _pairs(results):
        if peer != FORCED and (ratio := results.over(net, batch, subject, peer)):
            by_peer.setdefault(peer, []).append(f"{subject} {ratio:.2f}")
    for peer, ratios in by_peer.items():
        name = "cuDNN's best fp32 algorithm for each layer" if peer == BEST else peer
        yield Statement(f"{net} at batch {batch}, device time over {name}", ", ".join(ratios))


def _layer_tables(results: ConvResults, net: str, batch: int) -> Iterator[Table]:
    firsts = list(results.nets[net].values())
    shapes = {first: firsts.count(first) for first in firsts}
    headings = [first if count == 1 else f"{first} ×{count}" for first, count in shapes.items()]
    names = [contender.id for contender in results.contenders]
    rows = {name: [results.row(net, layer, batch, name) for layer in shapes] for name in names}

    def table(title: str, labels: list[str], cells: list[list[str]]) -> Table:
        return Table(f"{net} at batch {batch}: {title}", [*labels, *headings, "net"], cells, len(labels))

    def values(name: str, measure: Measure) -> list[str]:
        cells = [_rounded(value_of(row, measure), measure) if row.figures else _verdict(row) for row in rows[name]]
        complete = all(row.figures for row in rows[name])
        return [name, *cells, _rounded(results.total(net, batch, name, measure), measure) if complete else PARTIAL]

    def ratios(name: str, peer: str) -> list[str]:
        cells = []
        for layer, row in zip(shapes, rows[name], strict=True):
            ours, theirs = value_of(row), value_of(results.row(net, layer, batch, peer))
            cells.append(f"{ours / theirs:.2f}" if ours and theirs else UNKNOWN if row.figures else _verdict(row))
        return [name, peer, *cells, _ratio(results.over(net, batch, name, peer))]

    for measure, title in MEASURES.items():
        yield table(title, ["subject"], [values(name, measure) for name in names])
    yield table("Device time over the peer's", ["subject", "peer"], [ratios(*pair) for pair in _pairs(results)])
    if FORCED in rows:
        picks = [(row.figures and row.figures.algorithm) or _verdict(row) for row in rows[FORCED]]
        yield table("The fastest forced algorithm", ["subject"], [[FORCED, *picks, ""]])


def _layers_csv(rows: dict[LayerStep, Row[Figures]]) -> Table:
    table = Table("", [*LayerStep._fields, "verdict", *MEASURES, "algorithm", "reason"], [])
    for step, row in rows.items():
        cells = [_exact(value_of(row, measure)) if row.figures else "" for measure in MEASURES]
        algorithm = row.figures and row.figures.algorithm
        table.rows.append([*map(str, step), row.verdict, *cells, algorithm or "", row.reason or ""])
    return table


def _nets_csv(results: ConvResults) -> Table:
    headings = ["net", "batch", "subject", "layers", "layers_timed", *MEASURES, *results.ratios(*HEADLINE)]
    table = Table("", headings, [])
    for net, batch in product(results.nets, results.batches):
        ratios, layers = results.ratios(net, batch).values(), len(results.nets[net])
        for name in (contender.id for contender in results.contenders):
            timed = sum(row.figures is not None for row in results.by_layer(net, batch, name))
            cells = [_exact(results.total(net, batch, name, m)) if timed == layers else "" for m in MEASURES]
            cells += [f"{by_name[name]:.4f}" if name in by_name else "" for by_name in ratios]
            table.rows.append([net, str(batch), name, str(layers), str(timed), *cells])
    return table


def _by_layer(results: ConvResults, net: str, batch: int, name: str, measure: Measure) -> list[float | None]:
    return [value_of(row, measure) for row in results.by_layer(net, batch, name)]


def _by_batch(results: ConvResults, net: str, name: str, measure: Measure) -> list[float | None]:
    return [results.total(net, batch, name, measure) for batch in results.batches]


def _panels(results: ConvResults, values: Callable[[str, Measure], list[float | None]]) -> list[Panel]:
    panels = []
    for measure, title in TIMES.items():
        lines = [
            Line(c.id, values(c.id, measure), (c.family or c.id) if c.peers else None, dashed=c.precision != "fp32")
            for c in results.contenders
        ]
        unknown = [line.name for line in lines if set(line.values) == {None} and any(values(line.name, "device_us"))]
        panels.append(Panel(title, lines, f"Unknown: {', '.join(unknown)}" if unknown else ""))
    return panels


def _gaps(results: ConvResults, net: str, batches: Sequence[int], opening: str) -> str:
    names: dict[Verdict, dict[str, None]] = {}
    for step, row in results.rows.items():
        if step.net == net and step.batch in batches and not row.figures:
            names.setdefault(row.verdict, {})[step.subject] = None
    parts = [f"{verdict.replace('-', ' ')}: {', '.join(own)}" for verdict, own in names.items()]
    return f"{opening} that was not timed ({'; '.join(parts)})" if parts else ""


def _verdict(row: Row[Figures]) -> str:
    return "n/a" if row.verdict is Verdict.NOT_APPLICABLE else row.verdict.replace("-", " ")


def _exact(value: float | None) -> str:
    return UNKNOWN if value is None else str(round(value, 3))


def _rounded(value: float | None, measure: Measure) -> str:
    if not value:
        return UNKNOWN if value is None else "0"
    return f"{value / 2**20:.2f}" if measure == "workspace_bytes" else f"{value:.1f}"


def _ratio(ratio: float | None) -> str:
    return PARTIAL if ratio is None else f"{ratio:.2f}"
