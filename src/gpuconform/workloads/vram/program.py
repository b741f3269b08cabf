"""The program whose memory is predicted and measured: load a model, then generate, infer once or train."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn import functional

from gpuconform.workloads.vram.job import Job, Optimizer, Precision
from gpuconform.workloads.vram.loading import COMPUTE_DTYPES, materialize, meta_model, weight_dtype
from gpuconform.workloads.vram.model import build_model
from gpuconform.workloads.vram.techniques.adam_8bit import Adam8bit
from gpuconform.workloads.vram.techniques.generation import Abridging, CacheLayout, Generation

LIBRARIES, LOAD = "libraries", "load"
FORWARD, BACKWARD, UPDATE, RELEASE = "forward", "backward", "update", "release"
PREFILL, DECODE = "prefill", "decode"
STEPS = 2
"""The second step is the first to hold the optimizer's state throughout."""

LEARNING_RATE = 1e-6


class JobProgram:
    """Iterate over `phases` once, and read the memory at each pause. A phase of training is named like "forward 2".

    With `abridging`, few of the new tokens get a step of their own, and the phases end with the same tensors.
    """

    def __init__(self, job: Job, device: torch.device, abridging: Abridging | None = None) -> None:
        self.job, self.device, self._abridging = job, device, abridging
        self.cache_layout: CacheLayout | None = None
        # This is before any memory is counted: a process's first model sets off imports, which may make tensors.
        with ExitStack() as resources:
            self.model = meta_model(job, device, resources)
            self._resources = resources.pop_all()

    def phases(self, steps: int = STEPS) -> Iterator[str]:
        """The garbage collector is off, so that every tensor is freed at the same point in each run."""
        with _gc_disabled(), self._resources:
            self._start_libraries()
            yield LIBRARIES
            self.model = self._load().train(self.job.trains)
            # With the collector off, all that the load made is in the youngest generation.
            gc.collect(0)
            vocabulary = self.model.get_input_embeddings().weight.shape[0]
            self.tokens = torch.randint(vocabulary, (self.job.batch, self.job.length), device=self.device)
            yield LOAD
            if self.job.trains:
                yield from self._train(steps)
            else:
                yield from self._generate() if self.job.new_tokens else self._infer()

    def _generate(self) -> Iterator[str]:
        generation = Generation(self.model, self.tokens)
        with torch.no_grad(), self._autocast():
            generation.step()
        self.cache_layout = generation.cache_layout()
        yield PREFILL
        with torch.no_grad(), self._autocast():
            generation.decode(self.job.new_tokens - 1, self._abridging)
        yield DECODE
        del generation
        yield RELEASE

    def _infer(self) -> Iterator[str]:
        """Makes one pass, which returns the logits of every position and the KV cache."""
        with torch.no_grad(), self._autocast():
            outputs = self.model(input_ids=self.tokens, use_cache=True)
        yield FORWARD
        del outputs
        yield RELEASE

    def _train(self, steps: int) -> Iterator[str]:
        self.optimizer = self._new_optimizer()
        # The usual first scale overflows at once, and a step that is skipped for it creates no state.
        scaler = torch.GradScaler(self.device.type, init_scale=1, enabled=self.job.precision is Precision.MIXED_FP16)
        for step in range(1, steps + 1):
            with self._autocast():
                loss = self.model(input_ids=self.tokens, labels=self.tokens, use_cache=False).loss
            yield f"{FORWARD} {step}"
            scaler.scale(loss).backward()
            del loss
            yield f"{BACKWARD} {step}"
            scaler.step(self.optimizer)
            scaler.update()
            self.optimizer.zero_grad(set_to_none=True)
            yield f"{UPDATE} {step}"

    def _start_libraries(self) -> None:
        """cuBLAS takes its workspaces at a thread's first product. Here they have a phase to themselves."""
        dtype = COMPUTE_DTYPES[self.job.precision]
        matrix = torch.ones(64, 64, dtype=dtype, device=self.device, requires_grad=self.job.trains)
        product = functional.linear(matrix, matrix, matrix[0]) @ matrix
        if self.job.trains:
            product.sum().backward()

    def _load(self) -> Any:
        """A plain job builds its model on the device, as training from scratch does. Others load it in place."""
        if not self.job.techniques:
            return build_model(self.job.settings, self.device, self.job.attention.value, weight_dtype(self.job))
        materialize(self.model, self.device)
        return self.model

    def _autocast(self) -> torch.autocast:
        """FSDP converts the weights itself, as it gathers them."""
        mixed = self.job.precision.mixed and self.job.fsdp == 1
        return torch.autocast(self.device.type, COMPUTE_DTYPES[self.job.precision] if mixed else None, mixed)

    def _new_optimizer(self) -> torch.optim.Optimizer:
        """`foreach` is set because it is torch's own choice on a GPU, and a prediction runs on the CPU."""
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        if self.job.optimizer is Optimizer.ADAMW_8BIT:
            return Adam8bit(parameters)
        if self.job.optimizer is Optimizer.ADAMW:
            return torch.optim.AdamW(parameters, LEARNING_RATE, foreach=True)
        momentum = 0.9 if self.job.optimizer is Optimizer.MOMENTUM else 0
        return torch.optim.SGD(parameters, LEARNING_RATE, momentum, foreach=True)


@contextmanager
def _gc_disabled() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
