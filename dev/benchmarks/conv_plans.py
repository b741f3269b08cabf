"""Times every plan of the convolutions that have several, beside the one that is picked.

See docs/reference/workloads/convolution.md.
"""

import json
from dataclasses import asdict
from functools import partial
from typing import TextIO

import click
import torch

from gpuconform.built_in import our_convolutions
from gpuconform.core.levels import Level
from gpuconform.device.discovery import find_devices
from gpuconform.device.precision import fp32_precision
from gpuconform.measure.timer import time_calls
from gpuconform.numerics.checks import within_bounds
from gpuconform.operators.conv2d.layers import timed_cases
from gpuconform.operators.conv2d.problems import problem


@click.command()
@click.argument("out", type=click.File("w"))
@click.option("-k", "keyword", default="", help="Only subjects with this in their id.")
def main(out: TextIO, keyword: str) -> None:
    """OUT gets a line of JSON for each plan. One that does not conform is named, and not timed."""
    (device,) = find_devices("cuda")
    own = our_convolutions(device, Level.DEEP)
    planned = [
        subject for subject in own if hasattr(subject.function.implementation, "plans") and keyword in subject.id
    ]
    wrong = 0
    for case in timed_cases(device, Level.STANDARD):
        for subject in (subject for subject in planned if not (subject.supports and subject.supports(case))):
            inputs, reference = problem(subject, case, device, seed=0)
            implementation, times_us = subject.function.implementation, {}
            if subject.function.any_layout:
                x, weight = (tensor.contiguous(memory_format=torch.channels_last) for tensor in inputs[:2])
                inputs = inputs._replace(x=x, weight=weight)
            for plan in implementation.plans(case):
                with fp32_precision("ieee"):
                    call = partial(implementation.on_cuda, inputs, plan)
                    if failures := [one.failure for one in within_bounds(call(), reference, subject) if one.failure]:
                        click.echo(f"{subject.id} on {case.id} with {plan} DOES NOT CONFORM: {failures[0]}")
                        wrong += 1
                        continue
                    times_us[plan] = time_calls([call], device).median_us
                row = {"subject": subject.id, "case": case.id, "us": times_us[plan], "plan": asdict(plan)}
                print(json.dumps(row), file=out, flush=True)
            if times_us and (picked := implementation.plans(case)[0]) in times_us:
                best = min(times_us, key=times_us.__getitem__)
                click.echo(f"{subject.id}, {case.id}: {times_us[picked]:.1f} µs, or {times_us[best]:.1f} with {best}")
    if wrong:
        raise click.ClickException(f"{wrong} plans do not conform")


if __name__ == "__main__":
    main()
