"""What `gpuconform vram` shows: a job's predicted memory, as a profile of tables, statements and a timeline."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, astuple, replace
from itertools import pairwise
from typing import Any

from gpuconform.profile.plan import Profile
from gpuconform.profile.section import Line, Statement, Table, Timeline
from gpuconform.workloads.vram.command.card import MIB
from gpuconform.workloads.vram.command.estimate import Estimate
from gpuconform.workloads.vram.command.fit import Fit, ServingRoom
from gpuconform.workloads.vram.command.formula_comparison import COUNTED, MISSED, FormulaComparison, FormulaCount
from gpuconform.workloads.vram.job import Optimizer
from gpuconform.workloads.vram.prediction.allocator import CachingAllocator, placement_for
from gpuconform.workloads.vram.prediction.predict import Prediction, Role
from gpuconform.workloads.vram.prediction.trace import Allocation, Release
from gpuconform.workloads.vram.techniques.generation import CacheLayout

CREDIT = (
    "Bekman is the term-by-term estimate in Stas Bekman's notebook. "
    "Korthikanti et al. is sbh(34 + 5as/h), from arXiv 2205.05198."
)
LISTED_ERRORS = 4
SMALL_TENSOR_DIVISOR = 200
"""Tensors that both formulas miss share a row if each is smaller than the layer divided by this."""
POINTS_PER_PHASE = 100

Snapshot = tuple[Counter[Role], int]
"""A snapshot has the requested bytes by role, and the reserved bytes."""


def profile_of(estimate: Estimate) -> Profile:
    """Put the answer first, and the figures behind it after."""
    job, title = estimate.job, _title(estimate.job)
    answers = [Statement(*pair) for pair in _answers(estimate.fit, job)] if estimate.fit else []
    preamble = [f"{answer.heading}: {answer.text}" for answer in answers] + [""] * bool(answers)
    preamble += [title, f"Program: {estimate.program}"]
    preamble += [f"{estimate.parameters:,} parameters. Predicted for {estimate.predicted_for}, in MiB."]
    preamble += ["For inference, pass --optimizer=none."] if job["optimizer"] != Optimizer.NONE else []
    tables = [_roles(estimate), _phases(estimate), *([_saved_tensors(estimate.formulas)] if estimate.formulas else [])]
    statements = [Statement(*pair) for pair in (*_formula_conclusions(estimate), *_conclusions(estimate))]
    return Profile(f"{title}, predicted for {estimate.predicted_for}", preamble, tables, statements, asdict(estimate))


def with_timeline(profile: Profile, estimate: Estimate, prediction: Prediction) -> Profile:
    """Add what only the files and the page show."""
    answers = [Statement(*pair) for pair in _answers(estimate.fit, estimate.job)] if estimate.fit else []
    statements = [*answers, Statement("Program", estimate.program), *profile.statements]
    statements += [*(_largest_errors(estimate.formulas) if estimate.formulas else ())]
    timeline = _timeline(profile.title, estimate, prediction)
    return replace(profile, statements=statements, images={"timeline": timeline})


def _conclusions(estimate: Estimate) -> Iterator[tuple[str, str]]:
    """Yield pairs of a heading and a text."""
    peak = estimate.peak
    cause = f"on allocating {_mib(peak.tensor_bytes)} MiB for {peak.tensor}"
    yield "Peak", f"{_mib(peak.requested_bytes)} MiB requested, in {peak.phase}, {cause}."
    if estimate.reserved_bytes is not None:
        yield "Reserved", f"{_mib(estimate.reserved_bytes)} MiB by torch's allocator, given all the room it asks for."
        outside = f"{_mib(estimate.outside_bytes)} MiB of context and libraries, which is an H100's measured figure"
        yield "NVML would show", f"{_mib(estimate.nvml_bytes)} MiB, with {outside} and no prediction."
    if estimate.kv_cache:
        yield "KV cache", _cache(estimate.kv_cache)
    if estimate.fit and estimate.fit.serving:
        yield "Serving engine", _serving(estimate.fit.serving, estimate.job["length"] + estimate.job["new_tokens"])
    if measured := [(phase.predicted, phase.measured) for phase in estimate.phases if phase.measured]:
        difference = max(abs(real.requested_bytes - ours.requested_bytes) for ours, real in measured)
        highest = max(real.peak_bytes for _, real in measured)
        text = f"A peak of {_mib(highest)} MiB, {highest - peak.requested_bytes:+,} bytes from the prediction."
        text += f" The ends of the phases differ from it by at most {difference:,} bytes."
        if estimate.measured_context_bytes is not None:
            text += f" The context alone took {_mib(estimate.measured_context_bytes)} MiB."
        yield "Measured", text
    yield from (("Note", note) for note in estimate.notes)


def _formula_conclusions(estimate: Estimate) -> Iterator[tuple[str, str]]:
    if not (compared := estimate.formulas):
        if estimate.job["optimizer"] != Optimizer.NONE:
            yield "Formulas", "The published ones apply only to plain training of equal transformer layers."
        return
    yield "Activations", f"{_mib(compared.all_layers_bytes)} MiB in the {compared.layers} layers. {CREDIT}"
    for name, formula in compared.formulas.items():
        errors, tensors = Counter[str](), Counter[str]()
        for saved in compared.tensors:
            if (count := saved.counts[name]).verdict != COUNTED:
                errors[count.verdict] += count.size_bytes - saved.size_bytes
                tensors[count.verdict] += 1
        errors["absent"], tensors["absent"] = sum(formula.absent_bytes.values()), len(formula.absent_bytes)
        parts = [f"{number} {verdict} ({errors[verdict] / MIB:+,.1f})" for verdict, number in (+tensors).items()]
        error = formula.all_layers_bytes / compared.all_layers_bytes - 1
        detail = ", ".join(parts) or "all counted"
        yield name, f"{_mib(formula.all_layers_bytes)} MiB ({error:+.1%}). A layer's tensors: {detail}."


def _largest_errors(compared: FormulaComparison) -> Iterator[Statement]:
    for name in compared.formulas:
        errors = [(saved.counts[name].size_bytes - saved.size_bytes, saved) for saved in compared.tensors]
        listed = [
            f"{saved.tensor}: {saved.counts[name].verdict} ({error / MIB:+,.1f} MiB)"
            for error, saved in sorted(errors, key=lambda pair: -abs(pair[0]))[:LISTED_ERRORS]
            if error
        ]
        if listed:
            yield Statement(f"{name}, largest errors in a layer", "; ".join(listed) + ".")


def _title(job: dict[str, Any]) -> str:
    tokens = f"batch {job['batch']} × {job['length']} tokens"
    if job["optimizer"] != Optimizer.NONE:
        purpose = f"training with {job['optimizer']}, {tokens}"
    else:
        purpose = f"generation, {tokens} and {job['new_tokens']} new" if job["new_tokens"] else f"one pass, {tokens}"
    techniques = (
        job["quantization"],
        job["lora"] and f"LoRA of rank {job['lora']}",
        job["checkpointing"] and "gradient checkpointing",
        job["fsdp"] > 1 and f"FSDP over {job['fsdp']}",
        job["tensor_parallel"] > 1 and f"tensor parallel over {job['tensor_parallel']}",
    )
    return ", ".join(
        (f"{job['model']}: {purpose}", job["dtype"], f"{job['attention']} attention", *filter(None, techniques))
    )


def _answers(fit: Fit, job: dict[str, Any]) -> Iterator[tuple[str, str]]:
    card = f"{fit.card.name} ({fit.card.total_bytes / MIB:,.0f} MiB)"
    needs = (
        f"{'Each rank' if job['fsdp'] * job['tensor_parallel'] > 1 else 'It'} needs {fit.needed_bytes / MIB:,.0f} MiB"
    )
    if fit.fits:
        yield "Fits", f"{needs}, and {card} has {fit.spare_bytes // MIB:,} MiB to spare."
    else:
        yield "Does not fit", f"{needs}, and {card} is {-(fit.spare_bytes // MIB):,} MiB short."
    if fit.largest_batch is None:
        yield "Largest batch", f"Unknown for {card}: {fit.unknown_because}."
    elif fit.largest_batch == 0:
        yield "Largest batch", f"None: not even a batch of 1 fits {card}."
    else:
        further = ", and the search goes no further" if fit.largest_batch == fit.most_batch else ""
        yield "Largest batch", f"{fit.largest_batch:,} on {card}{further}."
    if fit.longest_context:
        further = ", and the search ends at the model's limit" if fit.longest_context == fit.most_context else ""
        yield "Longest context", f"{fit.longest_context:,} tokens with the new ones, at batch {job['batch']}{further}."
    elif fit.most_context:
        unknown = fit.longest_context is None
        yield "Longest context", f"Unknown: {fit.unknown_because}." if unknown else f"None at batch {job['batch']}."


def _cache(cache: CacheLayout) -> str:
    parts = [
        f"{one.token_bytes:,} bytes a token in {one.dtype}, for {one.layers} layers"
        + (" of latent attention" if one.latent else "")
        + (f" that keep the last {one.window:,} tokens" if one.window else "")
        for one in cache.groups
    ]
    parts += [f"{_mib(cache.state_bytes)} MiB a sequence of recurrent state"] * bool(cache.state_bytes)
    return "; ".join(parts) + "."


def _serving(room: ServingRoom, context: int) -> str:
    tokens = "" if room.tokens is None else f"{room.tokens:,} tokens of cache, or "
    return (
        f"The {room.cache_bytes / MIB:,.0f} MiB beside the weights hold {tokens}{room.sequences:,} sequences of "
        f"{context:,} tokens. An engine's reserve and activations come out of that. An fp8 cache takes 1 byte a value."
    )


def _roles(estimate: Estimate) -> Table:
    """In training, the columns are the phases of the last step."""
    last = {phase.name.split()[0]: phase for phase in estimate.phases[1:]}.values()
    columns = {f"after {phase.name}": phase.bytes_by_role for phase in last}
    columns["at the peak"] = estimate.peak.bytes_by_role
    roles = [role for role in Role if any(role in sizes for sizes in columns.values())]
    rows = [[role.value, *(_mib(sizes.get(role)) for sizes in columns.values())] for role in roles]
    rows.append(["total", *(_mib(sum(sizes.values())) for sizes in columns.values())])
    return Table("By role", ["role", *columns], rows)


def _phases(estimate: Estimate) -> Table:
    names = ("at its end", "peak", "reserved", "NVML")[: 2 if estimate.reserved_bytes is None else None]
    beside = ("measured",) if estimate.phases[0].measured else ()
    rows = []
    for phase in estimate.phases:
        both = [astuple(figures) for figures in (phase.predicted, phase.measured) if figures]
        rows.append([phase.name, *(_mib(figures[column]) for column in range(len(names)) for figures in both)])
    return Table("By phase", ["phase", *(heading for name in names for heading in (name, *beside))], rows)


def _saved_tensors(compared: FormulaComparison) -> Table:
    formulas, rows, small = compared.formulas, [], []
    for saved in compared.tensors:
        missed = all(count.verdict == MISSED for count in saved.counts.values())
        if missed and saved.size_bytes * SMALL_TENSOR_DIVISOR < compared.layer_bytes:
            small.append(saved.size_bytes)
        else:
            rows.append([saved.tensor, _mib(saved.size_bytes), *map(_counted, saved.counts.values())])
    if small:
        rows.append([f"small tensors: {len(small)}", _mib(sum(small)), *(MISSED for _ in formulas)])
    for term in dict.fromkeys(term for formula in formulas.values() for term in formula.absent_bytes):
        rows.append([f"absent: {term}", "-", *(_mib(one.absent_bytes.get(term)) for one in formulas.values())])
    rows.append(["one layer", _mib(compared.layer_bytes), *(_mib(one.layer_bytes) for one in formulas.values())])
    return Table(f"Kept for the backward pass by {compared.layer}", ["tensor", "ours", *formulas], rows)


def _counted(count: FormulaCount) -> str:
    if count.verdict == MISSED:
        return MISSED
    return _mib(count.size_bytes) if count.verdict == COUNTED else f"{count.verdict}: {_mib(count.size_bytes)}"


def _mib(size_bytes: int | None) -> str:
    return "-" if size_bytes is None else f"{size_bytes / MIB:,.1f}"


def _timeline(title: str, estimate: Estimate, prediction: Prediction) -> Timeline:
    snapshots = [snapshot for phase in _snapshots_by_phase(prediction) for snapshot in _sampled(phase)]
    roles = [role for role in Role if role in set(prediction.roles.values())]
    areas = [Line(role.value, [_plotted_mib(sizes[role]) for sizes, _ in snapshots]) for role in roles]
    lines = []
    if estimate.reserved_bytes is not None:
        lines.append(Line("reserved", [_plotted_mib(reserved) for _, reserved in snapshots], dashed=True))
    gap: list[float | None] = [None] * (POINTS_PER_PHASE - 1)
    if ends := [_plotted_mib(phase.measured.requested_bytes) for phase in estimate.phases if phase.measured]:
        lines.append(Line("requested, as measured", [value for end in ends for value in (*gap, end)]))
    return Timeline(title, list(prediction.phases), areas, lines)


def _snapshots_by_phase(prediction: Prediction) -> Iterator[list[Snapshot]]:
    allocator, sizes = CachingAllocator(placement=placement_for(prediction.gpu)), Counter[Role]()
    snapshots = [(sizes.copy(), 0)]
    for event in prediction.events:
        if isinstance(event, Allocation):
            allocator.allocate(event)
            sizes[prediction.roles[event]] += event.size_bytes
        elif isinstance(event, Release):
            allocator.release(event.allocation)
            sizes[prediction.roles[event.allocation]] -= event.allocation.size_bytes
        else:
            yield snapshots
            snapshots = []
        snapshots.append((sizes.copy(), allocator.reserved_bytes))


def _sampled(snapshots: list[Snapshot]) -> list[Snapshot]:
    """Return the highest snapshot of each interval, so that no peak is lost, and then the phase's end."""
    starts = [len(snapshots) * point // (POINTS_PER_PHASE - 1) for point in range(POINTS_PER_PHASE)]
    intervals = (snapshots[start : max(end, start + 1)] for start, end in pairwise(starts))
    return [*(max(interval, key=lambda snapshot: snapshot[0].total()) for interval in intervals), snapshots[-1]]


def _plotted_mib(size_bytes: int) -> float:
    return round(size_bytes / MIB, 3)
