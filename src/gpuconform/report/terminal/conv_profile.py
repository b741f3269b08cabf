"""The tables of `gpuconform profile conv`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from gpuconform.core.outcomes import Verdict
from gpuconform.profile.conv.conclusions import Conclusion
from gpuconform.profile.conv.figures import Contender, Figures, Measure, Profile
from gpuconform.report.html.conv_exhibit import TIMES, statement
from gpuconform.report.terminal.tables import print_table, write_csv
from gpuconform.report.wording import printable

MEASURES: dict[Measure, str] = TIMES | {"workspace_bytes": "Workspace (MiB)"}
UNKNOWN, PARTIAL = "unknown", "partial"


def rows(profile: Profile) -> list[dict[str, object]]:
    keys = "net", "layer", "batch", "subject"
    return [dict(zip(keys, key, strict=True)) | asdict(figures) for key, figures in profile.figures.items()]


def write_tables(profile: Profile, out: Path) -> None:
    layers = [["net", "layer", "batch", "subject", "verdict", *MEASURES, "algorithm", "reason"]]
    for key, figures in profile.figures.items():
        cells = [_exact(figures.of(measure)) if figures.timed else "" for measure in MEASURES]
        notes = figures.algorithm or "", printable(figures.reason or "")
        layers.append([*map(str, key), figures.verdict, *cells, *notes])
    write_csv(out / "layers.csv", layers)

    sums = [["net", "batch", "subject", "layers", "layers_timed", *MEASURES, "over_cudnn", "over_forced"]]
    for net, own in profile.nets.items():
        for batch in profile.batches:
            ratios = profile.ratios(net, batch).values()
            for name in (contender.id for contender in profile.contenders):
                timed = sum(figures.timed for figures in profile.by_layer(net, batch, name).values())
                cells = [_exact(profile.whole(net, batch, name, m)) if timed == len(own) else "" for m in MEASURES]
                cells += [f"{by_name[name]:.4f}" if name in by_name else "" for by_name in ratios]
                sums.append([net, str(batch), name, str(len(own)), str(timed), *cells])
    write_csv(out / "nets.csv", sums)


def print_profile(title: str, profile: Profile, judged: Sequence[Conclusion]) -> None:
    """What matters most comes last, where a terminal leaves it in sight."""
    print(printable(title))
    print(f"No layer has a bias. A net is {PARTIAL} if one of its layers was not timed; n/a is not applicable.")
    for net in profile.nets:
        for batch in profile.end_batches:
            _print_layers(profile, net, batch)
    _print_ratios(profile, "Device time of all layers over the peer's, by net and batch size", forced=False)
    _print_ratios(profile, "The same over the fastest forced cuDNN algorithm of each layer", forced=True)
    print("\nIn fp32, with each family at its fastest:")
    for said in map(statement, judged):
        print(f"{said.heading}? {said.text}")
    _print_untimed(profile)


def _print_layers(profile: Profile, net: str, batch: int) -> None:
    firsts = list(profile.nets[net].values())
    shapes = {first: firsts.count(first) for first in firsts}
    headings = [*(first if count == 1 else f"{first} ×{count}" for first, count in shapes.items()), "net"]
    found = {c.id: [profile.figures[net, layer, batch, c.id] for layer in shapes] for c in profile.contenders}

    def show(title: str, table: list[list[str]]) -> None:
        print(f"\n{net} at batch {batch}: {title}")
        print_table(["subject", *headings], table)

    def row(name: str, measure: Measure) -> list[str]:
        cells = [_rounded(f.of(measure), measure) if f.timed else _word(f) for f in found[name]]
        whole = all(figures.timed for figures in found[name])
        return [name, *cells, _rounded(profile.whole(net, batch, name, measure), measure) if whole else PARTIAL]

    def over_peer(subject: Contender) -> list[str]:
        cells = [
            f"{ours.device_us / theirs.device_us:.2f}"
            if ours.device_us and theirs.device_us
            else (UNKNOWN if ours.timed else _word(ours))
            for ours, theirs in zip(found[subject.id], found[str(subject.peer)], strict=True)
        ]
        return [subject.id, *cells, _ratio(profile.over(net, batch, subject.id, subject.peer))]

    for measure, title in MEASURES.items():
        show(title, [row(name, measure) for name in found])
    show("Device time over the peer's", list(map(over_peer, profile.subjects)))
    for name, own in found.items():
        if winners := [f"{layer} {f.algorithm}" for layer, f in zip(shapes, own, strict=True) if f.algorithm]:
            print(f"{name} is: {', '.join(winners)}")


def _print_ratios(profile: Profile, title: str, forced: bool) -> None:
    columns = [(net, batch) for net in profile.nets for batch in profile.batches]
    table = [
        [subject.id, other, *(_ratio(profile.over(net, batch, subject.id, other)) for net, batch in columns)]
        for subject in profile.subjects
        if (other := subject.forced if forced else subject.peer)
    ]
    if table:
        print(f"\n{title}")
        print_table(["subject", "peer", *(f"{net} {batch}" for net, batch in columns)], table, left=2)


def _print_untimed(profile: Profile) -> None:
    """The first reason of each contender and verdict."""
    untimed: dict[tuple[str, Verdict], list[str]] = {}
    for (net, layer, batch, name), figures in profile.figures.items():
        if not figures.timed:
            untimed.setdefault((name, figures.verdict), []).append(f"{net}.{layer}-batch={batch}: {figures.reason}")
    print(end="\n" if untimed else "")
    for (name, verdict), cases in sorted(untimed.items(), key=lambda item: item[0][1] is not Verdict.NOT_APPLICABLE):
        count = f"{len(cases)} cases, first on " if len(cases) > 1 else ""
        print(printable(f"{name}: {verdict.replace('-', ' ')} on {count}{cases[0]}"))


def _word(figures: Figures) -> str:
    return "n/a" if figures.verdict is Verdict.NOT_APPLICABLE else figures.verdict.replace("-", " ")


def _exact(value: float | None) -> str:
    return UNKNOWN if value is None else str(round(value, 3))


def _rounded(value: float | None, measure: Measure) -> str:
    if not value:
        return UNKNOWN if value is None else "0"
    return f"{value / 2**20:.2f}" if measure == "workspace_bytes" else f"{value:.1f}"


def _ratio(ratio: float | None) -> str:
    return PARTIAL if ratio is None else f"{ratio:.2f}"
