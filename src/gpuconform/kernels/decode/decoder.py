"""Greedy decoding: a pass over the prompt, then steps of one token that need nothing from the host."""

import functools
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import torch

from gpuconform.device.graphs import capture_stream
from gpuconform.kernels.decode.activation import activate
from gpuconform.kernels.decode.attention import attend, attend_to_prompt
from gpuconform.kernels.decode.cache import Rotary, append, new_cache, rotate
from gpuconform.kernels.decode.network import PARTS, PackedLayer, PackedNetwork
from gpuconform.kernels.decode.norm import normalize
from gpuconform.kernels.decode.parameters import Norm
from gpuconform.kernels.decode.switches import ALL_ON, Switches
from gpuconform.kernels.decode.tokens import Sequences, embed, pick

P = ParamSpec("P")
T = TypeVar("T")

LaunchesByKernel = dict[str, list[Callable[[], object]]]
AttentionStep = Callable[[Sequence[torch.Tensor], torch.Tensor], torch.Tensor]


class Decoder:
    """Decodes `batch` sequences of up to `capacity` tokens, the prompt included. Call `start`, then `step`."""

    def __init__(self, network: PackedNetwork, batch: int, capacity: int, switches: Switches = ALL_ON) -> None:
        model, device = network.model, network.device
        if batch < 1:
            raise ValueError(f"the batch must hold at least one sequence, not {batch}")
        if not 2 <= capacity <= model.positions:
            raise ValueError(f"{model.title} takes sequences of 2 to {model.positions} tokens, not {capacity}")
        self._network, self._model, self._switches = network, model, switches
        self._layers = network.layers(switches.combined)
        tokens = torch.zeros(batch, capacity, dtype=torch.int64, device=device)
        self.sequences = Sequences(tokens, tokens.new_zeros(batch))
        self.caches = [new_cache(model, self.sequences, switches.direct_cache) for _ in self._layers]
        self._rotary = Rotary.of(model, capacity, device) if model.rotary else None
        self._length = 0
        self._captured: tuple[torch.cuda.CUDAGraph, torch.Tensor] | None = None
        self._calls: LaunchesByKernel | None = None

    @property
    def tokens(self) -> torch.Tensor:
        """The prompt and all that has been generated since. The model sees the last column in the next step."""
        return self.sequences.tokens[:, : self._length]

    def start(self, prompt: torch.Tensor, every_position: bool = False) -> torch.Tensor:
        """Read a [batch, length] prompt in place of all earlier tokens, and generate the first token.

        Returns that token's logits [batch, vocabulary], or those of `every_position` as [batch, length, vocabulary].
        """
        self._require_valid(prompt)
        batch, length = prompt.shape
        self.sequences.tokens[:, :length] = prompt
        self.sequences.positions.zero_()
        x = self._hidden(length, self._prompt_attention)
        logits = self._logits(x if every_position else x[length - 1 :: length])
        self.sequences.positions.fill_(length - 1)
        pick(self.sequences, logits[length - 1 :: length] if every_position else logits)
        self._length = length + 1
        return torch.unflatten(logits, 0, (batch, length)) if every_position else logits

    def step(self) -> torch.Tensor:
        """Generate one more token. Returns its logits, which the next step may overwrite."""
        self._count_step()
        if not (self._switches.graph and self._network.device.type == "cuda"):
            return self._step()
        if self._captured is None:
            return self._step_and_capture()
        graph, logits = self._captured
        graph.replay()
        return logits

    def generate(self, prompt: torch.Tensor, count: int) -> torch.Tensor:
        """Generate `count` new tokens, and return their logits [batch, count, vocabulary]."""
        return torch.stack([self.start(prompt), *(self.step().clone() for _ in range(count - 1))], dim=1)

    def step_in_parts(self) -> LaunchesByKernel:
        """Take a step and return its launches by kernel, to be timed. Calling them corrupts the sequences."""
        self._count_step()
        calls = self._calls = {}
        try:
            self._step()
        finally:
            self._calls = None
        return calls

    def _step(self) -> torch.Tensor:
        attention = self._fused_attention if self._switches.fused_attention else self._unfused_attention
        logits = self._logits(self._hidden(1, attention))
        self._run("pick", pick, self.sequences, logits)
        return logits

    def _step_and_capture(self) -> torch.Tensor:
        """The first step compiles its kernels, which cannot be done during a capture. Capturing runs nothing."""
        with torch.cuda.device(self._network.device):
            current, stream = torch.cuda.current_stream(), capture_stream(self._network.device)
            stream.wait_stream(current)
            with torch.cuda.stream(stream):
                logits = self._step()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream):
                replayed_logits = self._step()
            current.wait_stream(stream)
        self._captured = graph, replayed_logits
        return logits

    def _hidden(self, count: int, attention: AttentionStep) -> torch.Tensor:
        model, parameters = self._model, self._network.parameters
        x = self._run("embed", embed, self.sequences, count, parameters.token_embedding, parameters.position_embedding)
        for layer, cache in zip(self._layers, self.caches, strict=True):
            normed = self._normalize(x, layer.attention_norm)
            attended = attention(self._project(layer, "qkv", normed), cache)
            mixed = self._run("out", layer.products["out"], attended, residual=x)
            if layer.mlp_norm:
                normed = self._normalize(x if model.parallel else mixed, layer.mlp_norm)
            active = self._run("activation", activate, model.activation, *self._project(layer, model.up, normed))
            x = self._run("down", layer.products["down"], active, residual=mixed)
        return x

    def _logits(self, x: torch.Tensor) -> torch.Tensor:
        return self._run("head", self._network.head, self._normalize(x, self._network.parameters.final_norm))

    def _normalize(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        return self._run("norm", normalize, x, norm, self._model.epsilon)

    def _project(self, layer: PackedLayer, name: str, x: torch.Tensor) -> Sequence[torch.Tensor]:
        parts = PARTS.get(name, (name,))
        if self._switches.combined:
            return self._run(name, layer.products[name], x).chunk(len(parts), dim=1)
        return [self._run(part, layer.products[part], x) for part in parts]

    def _fused_attention(self, qkv: Sequence[torch.Tensor], cache: torch.Tensor) -> torch.Tensor:
        return self._run("attention", attend, qkv, self.sequences, self._dense(cache), self._rotary, cache)

    def _unfused_attention(self, qkv: Sequence[torch.Tensor], cache: torch.Tensor) -> torch.Tensor:
        if self._switches.combined:
            qkv = self._run("split", torch.stack, tuple(qkv)).unbind()
        qkv = self._rotate_and_append(qkv, cache)
        return self._run("attention", attend, qkv, self.sequences, self._dense(cache))

    def _prompt_attention(self, qkv: Sequence[torch.Tensor], cache: torch.Tensor) -> torch.Tensor:
        return attend_to_prompt(self._rotate_and_append(qkv, cache), self.sequences.batch, self._model.head_size)

    def _rotate_and_append(self, qkv: Sequence[torch.Tensor], cache: torch.Tensor) -> Sequence[torch.Tensor]:
        queries, keys, values = qkv
        if self._rotary:
            queries, keys = self._run("rotary", rotate, queries, keys, self.sequences, self._rotary)
        self._run("cache update", append, keys, values, self.sequences, cache)
        return queries, keys, values

    def _dense(self, cache: torch.Tensor) -> torch.Tensor:
        return cache if self._switches.direct_cache else self._run("transpose", cache.contiguous)

    def _run(self, name: str, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        if self._calls is not None:
            self._calls.setdefault(name, []).append(functools.partial(function, *arguments, **keywords))
        return function(*arguments, **keywords)

    def _count_step(self) -> None:
        if not self._length:
            raise ValueError("there is nothing to continue: call start with a prompt first")
        if self._length == self.sequences.capacity:
            raise ValueError(f"the sequences are full: this decoder has room for {self._length} tokens each")
        self._length += 1

    def _require_valid(self, prompt: torch.Tensor) -> None:
        batch, longest, vocabulary = self.sequences.batch, self.sequences.capacity - 1, self._model.vocabulary
        if prompt.dtype != torch.int64 or prompt.dim() != 2 or len(prompt) != batch:
            raise ValueError(f"expected an int64 prompt [{batch}, length], got {prompt.dtype} {list(prompt.shape)}")
        if not 1 <= prompt.shape[1] <= longest:
            raise ValueError(f"this decoder takes a prompt of 1 to {longest} tokens, not {prompt.shape[1]}")
        if ((prompt < 0) | (prompt >= vocabulary)).any():
            raise ValueError(f"the prompt holds a token outside the vocabulary, 0 to {vocabulary - 1}")
