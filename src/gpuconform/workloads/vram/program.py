"""The program whose memory is predicted and measured: load a model, then infer once or train for some steps."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import functional

from gpuconform.workloads.vram.job import Job, Optimizer, Precision
from gpuconform.workloads.vram.model import build_model

LIBRARIES, LOAD = "libraries", "load"
FORWARD, BACKWARD, UPDATE, RELEASE = "forward", "backward", "update", "release"
STEPS = 2
"""The second step is the first to hold the optimizer's state throughout."""

LEARNING_RATE = 1e-6
COMPUTE_DTYPES = {
    Precision.FP32: torch.float32,
    Precision.FP16: torch.float16,
    Precision.BF16: torch.bfloat16,
    Precision.MIXED_FP16: torch.float16,
    Precision.MIXED_BF16: torch.bfloat16,
}


class JobProgram:
    """Iterate over `phases`, and read the memory at each pause. A phase of training is named like "forward 2"."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self.job, self.device = job, device
        # The first model of a process sets off imports, which may make tensors of their own.
        self._build(torch.device("meta"))

    def phases(self, steps: int = STEPS) -> Iterator[str]:
        """The garbage collector is off, so that every tensor is freed at the same point in each run."""
        with _gc_disabled():
            self._start_libraries()
            yield LIBRARIES
            self.model = self._build(self.device).train(self.job.trains)
            gc.collect()
            vocabulary = self.model.get_input_embeddings().weight.shape[0]
            self.tokens = torch.randint(vocabulary, (self.job.batch, self.job.length), device=self.device)
            yield LOAD
            yield from self._train(steps) if self.job.trains else self._infer()

    def _infer(self) -> Iterator[str]:
        """Runs the prefill, which returns the logits of every position and the KV cache."""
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

    def _build(self, device: torch.device) -> Any:
        dtype = torch.float32 if self.job.precision.mixed else COMPUTE_DTYPES[self.job.precision]
        return build_model(self.job.settings, device, self.job.attention.value, dtype)

    def _autocast(self) -> torch.autocast:
        mixed = self.job.precision.mixed
        return torch.autocast(self.device.type, COMPUTE_DTYPES[self.job.precision] if mixed else None, mixed)

    def _new_optimizer(self) -> torch.optim.Optimizer:
        """`foreach` is set because it is torch's own choice on a GPU, and a prediction runs on the CPU."""
        if self.job.optimizer is Optimizer.ADAMW:
            return torch.optim.AdamW(self.model.parameters(), LEARNING_RATE, foreach=True)
        momentum = 0.9 if self.job.optimizer is Optimizer.MOMENTUM else 0
        return torch.optim.SGD(self.model.parameters(), LEARNING_RATE, momentum, foreach=True)


@contextmanager
def _gc_disabled() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
