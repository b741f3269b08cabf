"""Holding a decoder's logits against the reference, within a multiple of the error of plain torch in fp16."""

import math
from dataclasses import dataclass

import torch

from gpuconform.core.finding import Finding
from gpuconform.kernels.decode.parameters import Parameters
from gpuconform.numerics.bounds import roundoff
from gpuconform.numerics.reference import require_finite
from gpuconform.workloads.decode.reference import plain_logits

RMS_MULTIPLE = 2
"""The decoder rounds nowhere that plain torch does not, so its error should be no larger. The rest is for chance."""

MAX_MULTIPLE = 4
"""A ratio of two extremes varies far more than one of two means."""

MAX_PLAIN_ROUNDOFFS = 8
"""Plain torch runs on the device under test too, so its own RMS error has a limit: this many fp16 roundoffs of the
logits for each layer and for the head, added as independent errors. On a CPU it makes 0.6 to 2.1."""

MAX_PLAIN_PEAK = 16
"""Plain torch's largest error counts for at most this many times its RMS, so one wild logit widens no bound."""


@dataclass(frozen=True)
class Generation:
    """`logits` [batch, generated, vocabulary] led to the last columns of `tokens`."""

    tokens: torch.Tensor
    logits: torch.Tensor


def check_logits(generation: Generation, parameters: Parameters) -> list[Finding]:
    """The other two models are fed the decoder's tokens, so a near tie that goes the other way parts nothing."""
    got, fed = generation.logits, generation.tokens[:, :-1]
    reference = plain_logits(parameters, fed, got.shape[1], torch.float64)
    require_finite(reference, "reference of the logits")
    if got.dtype != torch.float16 or got.shape != reference.shape:
        expected = f"torch.float16 {list(reference.shape)}"
        return [Finding("form", failure=f"the logits are {got.dtype} {list(got.shape)}, expected {expected}")]
    yardstick = _error(plain_logits(parameters, fed, got.shape[1], torch.float16), reference)
    relative = float(_rms(yardstick) / _rms(reference))
    limit = MAX_PLAIN_ROUNDOFFS * roundoff(torch.float16) * math.sqrt(parameters.model.layers + 1)
    if not 0 < relative <= limit:
        failure = f"plain torch in fp16 is off by {relative:.3g} of the logits, expected up to {limit:.3g}"
        return [Finding("plain torch", failure=f"{failure}, and so gives no bound")]
    error, largest = _error(got, reference), yardstick.max().minimum(MAX_PLAIN_PEAK * _rms(yardstick))
    where = _locate(error, MAX_MULTIPLE * float(largest), got, reference)

    def finding(check: str, ratio: torch.Tensor, multiple: int) -> Finding:
        failure = f"{float(ratio):.3g} × that of plain torch in fp16, where the bound is {multiple} ×. {where}"
        return Finding(check, float(ratio) / multiple, None if ratio <= multiple else failure)

    return [
        finding("RMS error of the logits", _rms(error) / _rms(yardstick), RMS_MULTIPLE),
        finding("largest error of a logit", error.max() / largest, MAX_MULTIPLE),
        Finding("plain torch", relative / limit),
        _greedy(generation),
    ]


def same_bits(replayed: Generation, eager: Generation) -> Finding:
    differs = ((replayed.logits != eager.logits) | eager.logits.isinf()).any(2).any(0)
    failure = None
    if differs.any():
        failure = (
            f"replayed and eager logits differ or are not finite, first for generated token {int(differs.nonzero()[0])}"
        )
    return Finding("graph replay", failure=failure)


def _greedy(generation: Generation) -> Finding:
    likeliest = generation.logits.argmax(2)
    wrong = int((generation.tokens[:, -likeliest.shape[1] :] != likeliest).sum())
    failure = f"{wrong} of {likeliest.numel()} tokens are not the first with the largest logit"
    return Finding("greedy pick", failure=failure if wrong else None)


def _error(logits: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    return (logits - reference).abs_().nan_to_num_(math.inf, math.inf)


def _rms(x: torch.Tensor) -> torch.Tensor:
    return x.square().mean().sqrt()


def _locate(error: torch.Tensor, bound: float, got: torch.Tensor, reference: torch.Tensor) -> str:
    worst = tuple(int(i) for i in torch.unravel_index(error.argmax().cpu(), error.shape))
    text = (
        f"Worst at [sequence={worst[0]}, generated={worst[1]}, token={worst[2]}]: "
        f"got {float(got[worst]):.6g}, reference {float(reference[worst]):.6g}."
    )
    if (bad := (error > bound).any(2)).any():
        first = int(bad.any(0).nonzero()[0])
        text += f" {int(bad.any(1).sum())} of {len(bad)} sequences have bad logits, from generated token {first} on"
        text += "." if first else ", which the prompt's pass makes."
    return text
