"""The probes for 32-bit offsets, on operands and outputs that span gigabytes."""

import gc
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gpuconform.core.finding import Finding
from gpuconform.core.outcomes import Inconclusive, NotApplicable
from gpuconform.device.discovery import Device
from gpuconform.device.errors import is_out_of_memory
from gpuconform.device.releasing import MAX_KEPT_BYTES
from gpuconform.numerics.checks import malformed
from gpuconform.operators.definition import OUTPUT, LargeCase, Trial
from gpuconform.probes.runner import ProbeRunner

WRAP = 2**31
INTERMEDIATE_ELEMENTS = 2**28
"""An operand of this size is below every limit, but an intermediate several times as large is past one."""

ELEMENTS_AT_ONCE = 2**26
STRIDE_ALIGNMENT = 256


def huge_operands(runner: ProbeRunner) -> None:
    """Repeat a small case along one axis until it passes 2^32 or 2^31, in elements or in bytes.

    A size that does not fit in memory, or that the subject refuses, gives way to the next smaller one.
    """
    for large in runner.cases.large_cases():
        if (case := runner.fit(large.case)) is None or not large.holds(case):
            continue
        small = runner.exact_or_random(case).forward_only()
        references = runner.references(small)
        tensors = small.operands | {name: r.value.to(r.dtype or runner.subject.dtype) for name, r in references.items()}
        if (first_operand := next(iter(large.axes))) not in tensors:
            continue
        for elements in sorted({*_limits(tensors[first_operand]), INTERMEDIATE_ELEMENTS}, reverse=True):
            # The small case's length is odd, so an offset that wraps lands on other values.
            periods = elements // tensors[first_operand].numel() + 2
            huge = replace(small, case=_enlarged(case, large, periods), label=_label(first_operand, elements))
            if runner.accepts(huge.case) and _is_judged(runner, large, small, huge, periods, elements):
                break


def distant_elements(runner: ProbeRunner) -> None:
    """Each operand in turn is a view whose elements lie far apart along one axis, summed axes too.

    Only those elements are touched, so this takes little time, and on the host little memory.
    """
    for case in runner.fitted(runner.cases.long_strides):
        trial = runner.exact_or_random(case).forward_only()
        runner.check(trial)
        for name, tensor in trial.operands.items():
            for axis in (axis for axis, length in enumerate(tensor.shape) if length > 1):
                for elements in sorted(_limits(tensor), reverse=True):
                    spread = replace(trial, label=f"{_label(name, elements)} along axis {axis}")
                    if _is_judged_when_spread(runner, spread, name, axis, elements):
                        break
                    # A refusal's traceback holds the gigabytes in a cycle, of young objects that are quick to scan.
                    gc.collect(1)


def _limits(tensor: torch.Tensor) -> set[int]:
    return {limit // unit for limit in (2 * WRAP, WRAP) for unit in (1, tensor.element_size())}


def _label(name: str, elements: int) -> str:
    return f"{name} past 2^{round(math.log2(elements))} elements"


def _enlarged(case: Any, large: LargeCase[Any], periods: int) -> Any:
    """Multiply the case's field by `periods`. A field that is a pair holds the last two axes of the output."""
    if isinstance(value := getattr(case, large.field), tuple):
        axis = large.axes[OUTPUT]
        return replace(case, **{large.field: tuple(v * periods if i == axis - 2 else v for i, v in enumerate(value))})
    return replace(case, **{large.field: value * periods})


def _is_judged(
    runner: ProbeRunner, large: LargeCase[Any], small: Trial[Any], huge: Trial[Any], periods: int, elements: int
) -> bool:
    for _ in runner.unless_known_crash(huge):
        with runner.catching(may_refuse=elements > INTERMEDIATE_ELEMENTS), _bounded_memory(runner.device):
            fitted = False
            try:
                placed = runner.place(small.operands)
                for name in placed.keys() & large.axes.keys():
                    placed[name] = _repeated(placed[name], large.axes[name], periods)
                fitted = True
                outputs = runner.call(huge, placed)
                placed.clear()
                for name in runner.references(small):
                    _judge(runner, small, name, outputs.get(name), large.axes[name], periods)
                runner.record(Finding(huge.label, remark=True))
                return True
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                # A loss of that many rows has far more logits than any card holds.
                largest = periods * max(small.operands[name].numel() for name in large.axes if name in small.operands)
                if fitted or runner.failures or max(elements, largest // 4) > INTERMEDIATE_ELEMENTS:
                    raise NotApplicable(f"{runner.subject.id} needs more than the free memory") from error
                raise Inconclusive(f"too little free memory for {huge.label}") from error
    return False


def _is_judged_when_spread(runner: ProbeRunner, trial: Trial[Any], name: str, axis: int, elements: int) -> bool:
    for _ in runner.unless_known_crash(trial):
        with runner.catching(may_refuse=True):
            try:
                placed = runner.place(trial.operands)
                placed[name] = _spread(placed[name], axis, elements)
                runner.judge(trial, runner.call(trial, placed))
                return True
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                raise NotApplicable(f"{runner.subject.id} needs more than the free memory") from error
    return False


def _buffer(like: torch.Tensor, count: int) -> torch.Tensor:
    """Allocate at the end of a larger buffer, so that an index that wraps reads memory that the process owns."""
    lead = WRAP if count > WRAP else WRAP // like.element_size() if count * like.element_size() > WRAP else 0
    return like.new_empty(lead + count)[lead:]


def _repeated(block: torch.Tensor, axis: int, periods: int) -> torch.Tensor:
    buffer = _buffer(block, block.numel() * periods).view(*block.shape[:axis], periods, *block.shape[axis:])
    return buffer.copy_(block.unsqueeze(axis)).flatten(axis, axis + 1)


def _spread(tensor: torch.Tensor, axis: int, elements: int) -> torch.Tensor:
    """Copy a tensor into a view whose last index along `axis` lies just past an offset of `elements`."""
    rows = tensor.movedim(axis, 0).contiguous()
    stride = elements // (len(rows) - 1) + rows[0].numel()
    stride += -stride % STRIDE_ALIGNMENT
    buffer = _buffer(tensor, stride * (len(rows) - 1) + rows[0].numel())
    return buffer.as_strided(rows.shape, (stride, *rows.stride()[1:])).copy_(rows).movedim(0, axis)


def _judge(runner: ProbeRunner, small: Trial[Any], name: str, output: Any, axis: int, periods: int) -> None:
    """All periods have one answer. Judge the first, the last, and the one that differs most from the first."""
    reference = runner.references(small)[name]
    shape = [length * periods if i == axis else length for i, length in enumerate(reference.value.shape)]
    enlarged = replace(reference, value=torch.empty(shape, device="meta"))
    if wrong_form := malformed(output, enlarged, runner.subject, runner.device.torch):
        runner.record(wrong_form)
        return
    each = output.unflatten(axis, (periods, -1)).movedim(axis, 0)
    chunks = (chunk.float() for chunk in each.split(max(1, ELEMENTS_AT_ONCE // each[0].numel())))
    distances = torch.cat(
        [(chunk - each[0].float()).flatten(1).abs_().nan_to_num_(math.inf).amax(1) for chunk in chunks]
    )
    for period in dict.fromkeys((0, periods - 1, int(distances.argmax()))):
        runner.judge(small, {name: each[period]}, {name: reference})


@contextmanager
def _bounded_memory(device: Device) -> Iterator[None]:
    """Makes running out of host memory an exception, where the kernel would otherwise kill the process."""
    # The traceback of an earlier attempt holds its operands in a cycle. Looking for one takes longer than most calls.
    if not device.is_gpu or torch.cuda.memory_allocated() > MAX_KEPT_BYTES:
        gc.collect()
    if device.is_gpu:
        torch.cuda.empty_cache()
        yield
        return
    import resource

    page, before = os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * page
    limit = in_use + os.sysconf("SC_AVPHYS_PAGES") * page * 3 // 4
    resource.setrlimit(resource.RLIMIT_AS, (limit if before[0] < 0 else min(limit, before[0]), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
