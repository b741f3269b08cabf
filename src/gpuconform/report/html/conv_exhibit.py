"""The plots and statements of `gpuconform profile conv`."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from gpuconform.core.outcomes import Verdict
from gpuconform.profile.conv.conclusions import Conclusion
from gpuconform.profile.conv.figures import Contender, Measure, Profile
from gpuconform.report.html.profile_exhibit import Exhibit, Line, Panel, Plot, Statement

TIMES: dict[Measure, str] = {
    "convolution_us": "Convolution (µs)",
    "overhead_us": "Pre- and post-processing (µs)",
    "device_us": "Device time of the whole call (µs)",
    "total_us": "Total, with allocation and copies (µs)",
}

Values = Callable[[str, Measure], list[float | None]]


def plots(profile: Profile, where: str) -> dict[str, Plot]:
    """By the stem of a file's name."""
    found = {}
    for net, layers in profile.nets.items():
        for batch in profile.end_batches:
            panels = _panels(profile.contenders, partial(_by_layer, profile, net, batch))
            note = _gaps(profile, net, [batch], "A gap is a layer")
            title = f"{net} by layer at batch {batch}: {where}"
            found[f"{net}-layers-batch{batch}"] = Plot(title, "", list(layers), panels, note)
        panels = _panels(profile.contenders, partial(_by_batch, profile, net))
        note = _gaps(profile, net, profile.batches, "No sum is drawn with a layer")
        title = f"{net}, all {len(layers)} layers, by batch size: {where}"
        found[f"{net}-batches"] = Plot(title, "batch size", list(map(str, profile.batches)), panels, note)
    return found


def exhibit(profile: Profile, judged: Sequence[Conclusion], drawn: Iterable[Plot]) -> Exhibit:
    statements = []
    for net in profile.nets:
        batch = max(profile.batches)
        ratios = profile.ratios(net, batch)["over_cudnn"]
        by_peer: dict[str | None, list[str]] = {}
        for subject in profile.subjects:
            if subject.id in ratios:
                by_peer.setdefault(subject.peer, []).append(f"{subject.id} {ratios[subject.id]:.2f}")
        if parts := [f"Over {peer}: {', '.join(own)}." for peer, own in by_peer.items()]:
            statements.append(Statement(f"{net}: device time at batch {batch}", " ".join(parts)))
        statements += [statement(conclusion) for conclusion in judged if conclusion.net == net]
    return Exhibit("Convolution", statements, list(drawn))


def statement(conclusion: Conclusion) -> Statement:
    text = f"{conclusion.answer.capitalize()}: {conclusion.figure}. Criterion: {conclusion.criterion}."
    return Statement(f"{conclusion.net}: {conclusion.claim}", text)


def _by_layer(profile: Profile, net: str, batch: int, name: str, measure: Measure) -> list[float | None]:
    return [figures.of(measure) for figures in profile.by_layer(net, batch, name).values()]


def _by_batch(profile: Profile, net: str, name: str, measure: Measure) -> list[float | None]:
    return [profile.whole(net, batch, name, measure) for batch in profile.batches]


def _panels(contenders: Sequence[Contender], values: Values) -> list[Panel]:
    def known(name: str, measure: Measure) -> bool:
        return any(value is not None for value in values(name, measure))

    panels, timed = [], [contender for contender in contenders if known(contender.id, "device_us")]
    for measure, title in TIMES.items():
        lines = [
            Line(c.id, values(c.id, measure), (c.family or c.id) if c.peer else None, dashed=c.precision != "fp32")
            for c in contenders
        ]
        unknown = [contender.id for contender in timed if not known(contender.id, measure)]
        panels.append(Panel(title, lines, f"Unknown: {', '.join(unknown)}" if unknown else ""))
    return panels


def _gaps(profile: Profile, net: str, batches: Sequence[int], opening: str) -> str:
    names: dict[Verdict, dict[str, None]] = {}
    for (own_net, _, batch, name), figures in profile.figures.items():
        if own_net == net and batch in batches and not figures.timed:
            names.setdefault(figures.verdict, {})[name] = None
    parts = [f"{verdict.replace('-', ' ')}: {', '.join(own)}" for verdict, own in names.items()]
    return f"{opening} that was not timed ({'; '.join(parts)})" if parts else ""
