"""Checking a decoder's logits against float64, within a chosen multiple of the error of plain torch in fp16.

A bound derived from the arithmetic would admit any logits after so many layers.
"""

import math
from dataclasses import dataclass

import torch

from gpuconform.core.finding import Finding
from gpuconform.kernels.decode.parameters import Parameters
from gpuconform.numerics.bounds import roundoff
from gpuconform.numerics.reference import require_finite
from gpuconform.workloads.decode.reference import plain_logits

RMS_MULTIPLE = 2
"""The decoder's RMS error may be this many times torch's.

The decoder rounds nowhere that torch does not, so the ratio should be near 1 or below. Twice that leaves room for
chance, and is a quarter of what computing in bf16, the next coarser format, would give.
"""

PEAK_MULTIPLE = 4
"""The same for the largest error of one logit. A ratio of two maxima varies far more than a ratio of two means."""

MAX_TORCH_ROUNDOFFS = 8
"""Torch runs on the device under test too, so its own RMS error has a limit, lest a broken GPU widen the others.

The limit is this many fp16 roundoffs of the logits for each layer and for the head, added as independent errors.
"""

MAX_TORCH_PEAK_OVER_RMS = 16
"""Torch's largest error counts as at most this many times its RMS error, so that one wild logit widens no limit."""


@dataclass(frozen=True)
class Generation:
    """The output of a decoder. Its `logits` [batch, generated, vocabulary] chose the last columns of `tokens`."""

    tokens: torch.Tensor
    logits: torch.Tensor


def check_logits(generation: Generation, parameters: Parameters) -> list[Finding]:
    """Both torch models are fed the decoder's own tokens, so a near tie cannot make the sequences diverge."""
    got, fed = generation.logits, generation.tokens[:, :-1]
    reference = plain_logits(parameters, fed, got.shape[1], torch.float64)
    require_finite(reference, "reference of the logits")
    if got.dtype != torch.float16 or got.shape != reference.shape:
        expected = f"torch.float16 {list(reference.shape)}"
        return [Finding("form", failure=f"the logits are {got.dtype} {list(got.shape)}, expected {expected}")]
    torch_error = _absolute_error(plain_logits(parameters, fed, got.shape[1], torch.float16), reference)
    relative = float(_rms(torch_error) / _rms(reference))
    limit = MAX_TORCH_ROUNDOFFS * roundoff(torch.float16) * math.sqrt(parameters.model.layers + 1)
    if not 0 < relative <= limit:
        failure = f"plain torch in fp16 is off by {relative:.3g} of the logits, expected up to {limit:.3g}"
        return [Finding("plain torch", failure=f"{failure}, and so gives no bound")]
    error = _absolute_error(got, reference)
    torch_peak = torch_error.max().minimum(MAX_TORCH_PEAK_OVER_RMS * _rms(torch_error))
    where = _locate(error, PEAK_MULTIPLE * float(torch_peak), got, reference)

    def finding(check: str, ratio: torch.Tensor, multiple: int) -> Finding:
        failure = f"{float(ratio):.3g} × that of plain torch in fp16, where the bound is {multiple} ×. {where}"
        return Finding(check, float(ratio) / multiple, None if ratio <= multiple else failure)

    return [
        finding("RMS error of the logits", _rms(error) / _rms(torch_error), RMS_MULTIPLE),
        finding("largest error of a logit", error.max() / torch_peak, PEAK_MULTIPLE),
        Finding("plain torch", relative / limit),
        _check_greedy_picks(generation),
    ]


def same_bits(replayed: Generation, eager: Generation) -> Finding:
    """Check that a replayed CUDA graph gives exactly the logits of eager launches, and that they are finite."""
    differs = ((replayed.logits != eager.logits) | eager.logits.isinf()).any(2).any(0)
    failure = None
    if differs.any():
        failure = (
            f"replayed and eager logits differ or are not finite, first for generated token {int(differs.nonzero()[0])}"
        )
    return Finding("graph replay", failure=failure)


def _check_greedy_picks(generation: Generation) -> Finding:
    likeliest = generation.logits.argmax(2)
    wrong = int((generation.tokens[:, -likeliest.shape[1] :] != likeliest).sum())
    failure = f"{wrong} of {likeliest.numel()} tokens are not the first with the largest logit"
    return Finding("greedy pick", failure=failure if wrong else None)


def _absolute_error(logits: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    return (logits - reference).abs_().nan_to_num_(math.inf, math.inf)


def _rms(x: torch.Tensor) -> torch.Tensor:
    return x.square().mean().sqrt()


def _locate(error: torch.Tensor, bound: float, got: torch.Tensor, reference: torch.Tensor) -> str:
    """Describe the worst logit, and the first generated token with a bad one."""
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
