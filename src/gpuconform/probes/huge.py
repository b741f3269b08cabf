"""The probe for 32-bit offsets, on operands and outputs of gigabytes."""

import gc
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gpuconform.device.discovery import Device
from gpuconform.device.faults import is_out_of_memory
from gpuconform.numerics.finding import Finding
from gpuconform.outcomes import Inconclusive, NotApplicable
from gpuconform.probes.bench import Bench
from gpuconform.probes.operator import OUTPUT, Stretch, Trial, scaled

WRAP = 2**31
INTERMEDIATE_ELEMENTS = 2**28
"""Below every limit itself, but an intermediate several times as large is past one."""

ELEMENTS_AT_ONCE = 2**27


def huge_operands(bench: Bench) -> None:
    """A small case repeated along one axis, past the largest of 2^32 and 2^31, in elements or bytes, that can be had.

    A size that does not fit in memory, or that the subject refuses, gives way to the next smaller one.
    """
    for stretch in bench.cases.stretches:
        if (case := bench.fit(stretch.case)) is None:
            continue
        small = bench.sharpest(case)
        small = replace(small, operands=scaled(small.operands))
        width = small.operands[stretch.operands[0]].element_size()
        for elements in sorted({2 * WRAP, WRAP, 2 * WRAP // width, WRAP // width, INTERMEDIATE_ELEMENTS}, reverse=True):
            if _is_judged(bench, stretch, small, elements):
                break


def _is_judged(bench: Bench, stretch: Stretch[Any], small: Trial[Any], elements: int) -> bool:
    # The small case's length is odd, so an offset that wraps lands on other values.
    periods = elements // small.operands[stretch.operands[0]].numel() + 2
    case = replace(small.case, **{stretch.field: getattr(small.case, stretch.field) * periods})
    trial = replace(small, case=case, label=f"{stretch.operands[0]} past 2^{round(math.log2(elements))} elements")
    for _ in bench.attempt(trial) if bench.fit(case) == case else ():
        with bench.blame(may_refuse=elements > INTERMEDIATE_ELEMENTS), _bounded_memory(bench.device):
            fitted = False
            try:
                placed = bench.place(small.operands)
                placed |= {name: _repeated(placed[name], periods) for name in stretch.operands if name in placed}
                fitted = True
                output = bench.call(trial, placed)[OUTPUT]
                placed.clear()
                _judge(bench, small, output.unflatten(stretch.output_axis, (periods, -1)), stretch.output_axis)
                bench.note(Finding(trial.label))
                return True
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if fitted or bench.failures or elements > INTERMEDIATE_ELEMENTS:
                    raise NotApplicable(f"{bench.subject.id} needs more than the free memory") from error
                raise Inconclusive(f"too little free memory for {trial.label}") from error
    return False


def _repeated(block: torch.Tensor, periods: int) -> torch.Tensor:
    """At the end of a larger buffer, so that an index that wraps reads memory that the process owns."""
    count = block.numel() * periods
    lead = WRAP if count > WRAP else WRAP // block.element_size() if count * block.element_size() > WRAP else 0
    return block.new_empty(lead + count)[lead:].view(periods, *block.shape).copy_(block).flatten(0, 1)


def _judge(bench: Bench, small: Trial[Any], output: torch.Tensor, axis: int) -> None:
    """All periods have one answer. Judge the first, the last, and the one that differs most from the first."""
    periods = output.movedim(axis, 0)
    chunks = periods.split(max(1, ELEMENTS_AT_ONCE // periods[0].numel()))
    distances = torch.cat([(chunk - periods[0]).flatten(1).abs_().nan_to_num_(math.inf).amax(1) for chunk in chunks])
    references = bench.references(small)
    for period in dict.fromkeys((0, len(periods) - 1, int(distances.argmax()))):
        bench.judge(small, {OUTPUT: periods[period]}, references)


@contextmanager
def _bounded_memory(device: Device) -> Iterator[None]:
    """Makes running out of host memory an exception, where the kernel would otherwise kill the process."""
    # The traceback of an earlier attempt holds its operands in a cycle.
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
