"""Greedy generation, with the calls that transformers' `generate` makes of a model and its default cache."""

import inspect
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpuconform.workloads.vram.techniques.layers import UnsupportedJob

CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")
PLAIN_LAYERS = {
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}
"""Nothing but the keys and values of these layers of a cache grows with the tokens."""

MAX_STRIDES = 16

Abridging = Callable[[], AbstractContextManager[None]]
"""Surrounds a pass that stands for many steps, and whose temporaries are therefore not the real ones."""


@dataclass(frozen=True)
class CachedLayers:
    """Layers that cache alike. `token_bytes` is for all of them together, and for one token of one sequence."""

    layers: int
    token_bytes: int
    dtype: str
    window: int | None
    latent: bool


@dataclass(frozen=True)
class CacheLayout:
    """`state_bytes` is what a sequence's recurrent layers keep, however long it is."""

    groups: tuple[CachedLayers, ...]
    state_bytes: int

    @property
    def token_bytes(self) -> int:
        return sum(group.token_bytes for group in self.groups)

    def sequence_bytes(self, tokens: int) -> int:
        return self.state_bytes + sum(one.token_bytes * min(tokens, one.window or tokens) for one in self.groups)


class Generation:
    def __init__(self, model: Any, prompt: Tensor) -> None:
        self._model, self._tokens = model, prompt
        self._arguments: dict[str, Any] = {"use_cache": True}
        self._accepted, self._seen = inspect.signature(model.forward).parameters, 0
        if "logits_to_keep" in self._accepted:
            self._arguments["logits_to_keep"] = 1
        # The automatic choice goes by the device, and a prediction has none.
        if model.config._experts_implementation == "auto":
            model.set_experts_implementation("grouped_mm")

    def step(self) -> None:
        """Makes one new token: the first from the prompt, and each other from the one before it."""
        (batch, count), device = self._tokens.shape, self._tokens.device
        self._seen += count
        inputs = {"input_ids": self._tokens}
        if "position_ids" in self._accepted:
            inputs["attention_mask"] = torch.ones(batch, self._seen, dtype=torch.int64, device=device)
            inputs["position_ids"] = torch.arange(self._seen - count, self._seen, device=device).repeat(batch, 1)
        outputs = self._model(**inputs, **self._arguments)
        if not (name := next((name for name in CACHE_ARGUMENTS if name in outputs), None)):
            raise UnsupportedJob("this architecture keeps no cache; pass --new-tokens=0 for one pass over the prompt")
        self._arguments[name] = self._cache = outputs[name]
        self._tokens = outputs.logits[:, -1:].to(torch.float32, copy=True).argmax(-1)

    def decode(self, tokens: int, abridging: Abridging | None) -> None:
        """With `abridging`, most tokens only grow the cache: directly if it is plain, or else all in one pass."""
        model = self._model
        if hasattr(model, "_optimize_model_for_decode") and model.config._experts_implementation == "grouped_mm":
            # Where `generate` has this method, it copies each token's experts on a GPU.
            model.set_experts_implementation("batched_mm")
        if abridging and tokens > MAX_STRIDES and not self._is_plain():
            with abridging():
                self._tokens = self._tokens.repeat(1, tokens - 2)
                self.step()
            tokens = 2
        elif abridging and tokens > 2 and self._is_plain():
            # The first step frees what a sliding window still holds of the prompt.
            if any(getattr(layer, "sliding_window", None) for layer in self._growing_layers()):
                self.step()
                tokens -= 1
            for stride in range(MAX_STRIDES):
                self._grow((tokens - 1 + stride) // MAX_STRIDES)
            tokens = 1
        for _ in range(tokens):
            self.step()

    def cache_layout(self) -> CacheLayout | None:
        """Returns None for a cache that is not one of transformers' own kind."""
        if not hasattr(self._cache, "layers"):
            return None
        sizes, counts = Counter[Any](), Counter[Any]()
        for layer in self._growing_layers():
            latent = bool(getattr(self._model.config, "kv_lora_rank", None)) and layer.keys.shape[1] == 1
            kind = str(layer.keys.dtype).removeprefix("torch."), getattr(layer, "sliding_window", None), latent
            sizes[kind] += layer.keys[0, :, 0].nbytes + layer.values[0, :, 0].nbytes
            # Sparse attention also keeps the keys of its indexer, or compressed ones.
            sizes[kind] += (
                sum(one[0].nbytes for one in _tensors(layer, "indexer_keys", "compressed_states")) // self._seen
            )
            counts[kind] += 1
        states = [one for layer in self._cache.layers for one in _tensors(layer, "conv_states", "recurrent_states")]
        groups = tuple(CachedLayers(counts[kind], size, *kind) for kind, size in sizes.items())
        return CacheLayout(groups, sum(one[0].nbytes for one in states))

    def _is_plain(self) -> bool:
        is_default = type(self._cache).__name__ == "DynamicCache"
        return is_default and all(type(layer).__name__ in PLAIN_LAYERS for layer in self._cache.layers)

    def _growing_layers(self) -> list[Any]:
        return [layer for layer in self._cache.layers if _tensors(layer, "keys")]

    def _grow(self, tokens: int) -> None:
        self._seen += tokens
        for layer in self._growing_layers() if tokens else ():
            added = tokens
            if window := getattr(layer, "sliding_window", None):
                # Token by token, a window never holds more than its size.
                added = min(tokens, window - layer.keys.shape[2])
                layer.cumulative_length += tokens - added
            shapes = [(*held.shape[:2], added, held.shape[3]) for held in (layer.keys, layer.values)]
            layer.update(*map(layer.keys.new_empty(()).expand, shapes))


def _tensors(layer: Any, *names: str) -> list[Tensor]:
    """Each attribute may be absent, a tensor, or a dictionary of them."""
    values = [getattr(layer, name, None) for name in names]
    found = [one for value in values for one in (value.values() if isinstance(value, dict) else [value])]
    return [one for one in found if isinstance(one, Tensor) and one.numel()]
