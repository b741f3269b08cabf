"""A forward pass in which each convolution is checked against float64 on the activations that it received."""

from dataclasses import replace

import torch
from torch.nn import functional

from gpuconform.core.finding import Finding
from gpuconform.core.outcomes import Inconclusive, NotApplicable
from gpuconform.device.discovery import Device
from gpuconform.numerics.checks import within_bounds
from gpuconform.numerics.reference import Reference, require_finite
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs
from gpuconform.operators.conv2d.reference import reference
from gpuconform.operators.subjects import Subject
from gpuconform.workloads.networks.bounds import for_trained_weights
from gpuconform.workloads.networks.cases import NetworkCase


def check_forward_pass(
    subject: Subject, case: NetworkCase, device: Device, seed: int
) -> tuple[list[Finding], str | None]:
    """Return the worst finding of each check, and a remark that names the layers that the subject declined.

    The pass ends at the first layer that fails, whose output could spoil the references of the later ones.
    """
    findings: list[Finding] = []
    declined: dict[str, str] = {}
    x, parameters = case.images(seed).to(device.torch, subject.dtype), case.parameters(seed)
    for block, layer in zip(case.network.blocks, case.layers, strict=True):
        weight, bias = (parameters[f"{block.key}.{part}"].to(x) for part in ("weight", "bias"))
        inputs = ConvInputs(x, weight, bias, layer.stride, layer.padding, layer.dilation, 1)
        answer = _usable_reference(layer, inputs)
        try:
            y = _call(subject, layer, inputs)
        except NotApplicable as reason:
            declined[layer.name], y = str(reason), answer.value.to(x.dtype)
        else:
            checked = within_bounds(y, for_trained_weights(answer, inputs) if case.file else answer, subject)
            findings += [replace(f, failure=f.failure and f"in {layer.name}, {f.failure}") for f in checked]
            if any(finding.failure for finding in checked):
                break
        x = y.detach().relu()
        x = functional.max_pool2d(x, block.pool, 2) if block.pool else x
    if len(declined) == len(case.layers):
        raise NotApplicable(f"takes no layer of {case.network.name}: {next(iter(declined.values()))}")
    if not declined:
        return _worst_of_each_check(findings), None
    remark = f"plain torch did {', '.join(declined)}, which {subject.id} does not take"
    return [*_worst_of_each_check(findings), Finding(remark, remark=True)], remark


def supports_any_layer(subject: Subject, case: NetworkCase) -> bool:
    """Ask the subject's `supports`. An exception counts as yes, so that the subject's own test fails with it."""
    try:
        with subject.running():
            return subject.supports is None or any(subject.supports(layer) is None for layer in case.layers)
    except Exception:
        return True


def _call(subject: Subject, layer: ConvCase, inputs: ConvInputs) -> torch.Tensor:
    try:
        subject.require_support(layer)
        y: torch.Tensor = subject.call(*inputs.copy())
    except Exception as error:
        error.add_note(f"raised in the layer {layer.name}")
        raise
    return y


def _usable_reference(layer: ConvCase, inputs: ConvInputs) -> Reference:
    """Compute a layer's reference. Raise Inconclusive if its activations could not expose a fault in this dtype."""
    unusable = f"these weights cannot test a subject in {inputs.x.dtype}"
    if not all(tensor.isfinite().all() for tensor in inputs.tensors[1:]):
        raise Inconclusive(f"{unusable}: the parameters of {layer.name} overflow")
    answer = reference(inputs)
    require_finite(answer.value, f"reference of {layer.name}")
    if problem := _degeneracy(answer.value, inputs.x.dtype):
        raise Inconclusive(f"{unusable}: the activations of {layer.name} {problem}")
    return answer


def _degeneracy(y: torch.Tensor, dtype: torch.dtype) -> str | None:
    limits, activations = torch.finfo(dtype), y.relu()
    peak_by_image = activations.flatten(1).amax(1)
    if y.abs().max() >= limits.max / 2:
        return "overflow, or come within a factor of two of it"
    if peak_by_image.min() < limits.smallest_normal:
        return "are all zero or subnormal"
    # Weights that are too small leave only the biases, whatever the layers before have computed.
    if (activations[0] - activations[1]).abs().max() <= limits.eps * peak_by_image.max():
        return "are the same for different images"
    return None


def _worst_of_each_check(findings: list[Finding]) -> list[Finding]:
    ascending = sorted(findings, key=lambda finding: (bool(finding.failure), finding.share or 0))
    return list({finding.check: finding for finding in ascending}.values())
