"""GPT-2 from the model hub keeps its perplexity in our decoder, on the CPU.

docs/reference/workloads/decoding.md explains the margins.
"""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

from gpuconform.kernels.decode.decoder import Decoder
from gpuconform.kernels.decode.network import PackedNetwork
from gpuconform.operators.quantized_gemm.models import MODELS
from gpuconform.workloads.checkpoint.formats.quantize import quantize
from gpuconform.workloads.decode.pretrained import from_transformers

pytestmark = pytest.mark.hub

NAME = "openai-community/gpt2"
GPT2 = replace(MODELS["gpt2xl"], id="gpt2", title="GPT-2", layers=12, hidden=768, heads=12, intermediate=3072)
MARGINS = {8: 0.05, 4: 0.35}
GROUP_SIZE = 128


@pytest.fixture(scope="module")
def gpt2():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def tokens():
    text = Path(__file__).with_name("text.txt").read_text(encoding="utf-8")
    return AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids


@pytest.fixture(scope="module")
def original(gpt2, tokens):
    return losses(gpt2(tokens).logits, tokens)


@pytest.fixture(scope="module")
def head(gpt2):
    """A few of its inputs are huge, and multiply any error of their weights. So it always has 8 bits."""
    return quantize(gpt2.lm_head.weight, 8, 32, torch.float16, zero_points=True)


@pytest.fixture
def rise(gpt2, tokens, original, head):
    """Of the perplexity, on the first `count` tokens and with the layers' weights from `quantizer`."""

    def measure(quantizer, count=None):
        fed = tokens[:, :count]
        parameters = from_transformers(gpt2, GPT2, lambda name, dense: head if name == "head" else quantizer(dense))
        ours = losses(Decoder(PackedNetwork(parameters), 1, fed.shape[1] + 1).start(fed, every_position=True), fed)
        before, after = math.exp(original[: len(ours)].mean()), math.exp(ours.mean())
        print(f"perplexity on {fed.shape[1]} tokens: {before:.2f} in fp32, {after:.2f} quantized")
        return after / before - 1

    return measure


def losses(logits, tokens):
    return functional.cross_entropy(logits[0, :-1].float(), tokens[0, 1:], reduction="none")


# 8 bits move each token's loss so little that a part of the text shows the mean.
@pytest.mark.parametrize(("bits", "count"), [(4, None), (8, 256)])
def test_perplexity_stays_within_the_margin(bits, count, rise):
    assert abs(rise(lambda dense: quantize(dense, bits, GROUP_SIZE, torch.float16), count)) <= MARGINS[bits]


def test_swapped_nibbles_exceed_the_margin(rise):
    def swapped(dense):
        weights = quantize(dense, 4, GROUP_SIZE, torch.float16)
        return replace(weights, codes=weights.codes.unflatten(1, (-1, 2)).flip(2).flatten(1))

    assert rise(swapped, count=32) > MARGINS[4]
