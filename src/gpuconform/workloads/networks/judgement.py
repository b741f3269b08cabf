"""One forward pass: each layer against its bound on the activations that it receives, and the logits."""

import math
from dataclasses import dataclass, field, replace

import torch

from gpuconform.core.finding import Finding
from gpuconform.core.outcomes import NotApplicable
from gpuconform.device.discovery import Device
from gpuconform.numerics.checks import within_bounds
from gpuconform.numerics.reference import require_finite
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs
from gpuconform.operators.conv2d.reference import reference
from gpuconform.operators.subjects import Subject
from gpuconform.workloads.networks import bounds
from gpuconform.workloads.networks.cases import NetworkCase
from gpuconform.workloads.networks.forward import Model, activated, plain_convolution, reference_logits

RMS_MARGIN = 2
"""For chance, and for errors that lie elsewhere in a layer than plain torch's do."""

MAX_MARGIN = 4
"""A ratio of two extremes varies far more than one of two means."""


@dataclass
class Pass:
    """`declined` gives the subject's reason for each layer that plain torch did.

    `over_plain` is the most that the subject may exceed plain torch's error in a layer, and `shrinkage` is the sum
    of the layers'. There are no `logits` after a layer has failed.
    """

    findings: list[Finding] = field(default_factory=list)
    declined: dict[str, str] = field(default_factory=dict)
    over_plain: float = 1.0
    shrinkage: float = 0.0
    logits: torch.Tensor | None = None


def check_forward_pass(
    subject: Subject, case: NetworkCase, device: Device, seed: int
) -> tuple[list[Finding], str | None]:
    """The findings, and a remark if plain torch did some of the convolutions."""
    answer, model = reference_logits(case, seed, subject.dtype), Model(case, seed, subject.dtype, device.torch)
    run = _run(subject, model)
    if len(run.declined) == len(case.layers):
        raise NotApplicable(f"takes no layer of {case.network.name}: {next(iter(run.declined.values()))}")
    findings = _worst_of_each(run.findings)
    if run.logits is not None:
        findings += _conforming_logits(run, run.logits.cpu(), answer, model)
    if not run.declined:
        return findings, None
    remark = f"plain torch did {', '.join(run.declined)}, which {subject.id} does not take"
    return [*findings, Finding(remark, remark=True)], remark


def supports_any_layer(subject: Subject, case: NetworkCase) -> bool:
    """As far as `supports` tells. One that raises fails the subject's own test, with its traceback."""
    try:
        with subject.running():
            return subject.supports is None or any(subject.supports(layer) is None for layer in case.layers)
    except Exception:
        return True


def _run(subject: Subject, model: Model) -> Pass:
    run, x = Pass(), model.images()
    for block, layer in zip(model.case.network.blocks, model.case.layers, strict=True):
        y = _convolve(subject, layer, model.operands(block, x), model.case.file is not None, run)
        if y is None:
            return run
        x = activated(block, y)
    *_, run.logits = model.classifier_outputs(x)
    return run


def _convolve(subject: Subject, layer: ConvCase, inputs: ConvInputs, trained: bool, run: Pass) -> torch.Tensor | None:
    """None if the layer fails: what it would pass on could spoil the references of the next."""
    try:
        subject.require_support(layer)
        got: torch.Tensor = subject.call(*inputs.copy())
    except NotApplicable as reason:
        run.declined[layer.name] = str(reason)
        return plain_convolution(inputs)
    except Exception as error:
        error.add_note(f"raised in the layer {layer.name}")
        raise
    answer = bounds.for_trained_weights(reference(inputs), inputs) if trained else reference(inputs)
    findings = within_bounds(got, answer, subject)
    run.findings += [replace(f, failure=f.failure and f"in {layer.name}, {f.failure}") for f in findings]
    if any(finding.failure for finding in findings):
        return None
    require_finite(plain := plain_convolution(inputs), f"output of plain torch in {layer.name}")
    run.over_plain = max(run.over_plain, bounds.allowed_over_plain(answer, plain, subject))
    run.shrinkage += bounds.shrinkage(answer, subject)
    return got.detach()


def _worst_of_each(findings: list[Finding]) -> list[Finding]:
    ascending = sorted(findings, key=lambda finding: (bool(finding.failure), finding.share or 0))
    return list({finding.check: finding for finding in ascending}.values())


def _conforming_logits(run: Pass, got: torch.Tensor, answer: torch.Tensor, model: Model) -> list[Finding]:
    *_, plain = model.plain_outputs(model.dtype)
    yardstick, error = _error(plain.cpu(), answer), _error(got, answer)
    terms = [math.prod(shape[1:]) for shape in model.case.network.shapes.values() if shape[1:]]
    relative, limit = _rms(yardstick) / _rms(answer), bounds.worst_plain_error(terms, model.dtype)
    if not 0 < relative <= limit:
        failure = f"in {model.dtype} it is off by {relative:.3g} of the logits, expected up to {limit:.3g}"
        return [Finding("plain torch", failure=f"{failure}, and so gives no bound")]
    multiple = run.over_plain + run.shrinkage / relative
    sample, class_ = divmod(int(error.argmax()), error.shape[1])
    where = f"[sample={sample}, class={class_}]: got {got[sample, class_]:.9g}, reference {answer[sample, class_]:.9g}"

    def finding(check: str, ratio: float, bound: float) -> Finding:
        failure = f"{ratio:.3g} × that of plain torch, where the bound is {bound:.3g} ×. Worst at {where}."
        return Finding(check, ratio / bound, None if ratio <= bound else failure)

    return [
        finding("RMS error of the logits", _rms(error) / _rms(yardstick), RMS_MARGIN * multiple),
        finding("largest error of a logit", float(error.max() / yardstick.max()), MAX_MARGIN * multiple),
        Finding(f"the logits may have {RMS_MARGIN * multiple:.3g} × the RMS error of plain torch", remark=True),
    ]


def _error(logits: torch.Tensor, answer: torch.Tensor) -> torch.Tensor:
    return (logits.double() - answer).abs_().nan_to_num_(math.inf, math.inf)


def _rms(values: torch.Tensor) -> float:
    return float(values.square().mean().sqrt())
