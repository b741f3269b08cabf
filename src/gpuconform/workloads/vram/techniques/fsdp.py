"""One rank of torch's `fully_shard`, in a fake process group whose collectives send nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh

from gpuconform.workloads.vram.techniques.layers import UnsupportedJob
from gpuconform.workloads.vram.techniques.quantized import Linear4bit, QuantizedLinear


@contextmanager
def fake_ranks(ranks: int, device: torch.device) -> Iterator[Any]:
    """Makes this process the first of `ranks`, and gives their device mesh."""
    # Importing this registers the backend.
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        yield init_device_mesh(device.type, (ranks,))
    finally:
        distributed.destroy_process_group()


def shard(model: Any, mesh: Any, compute_dtype: torch.dtype | None) -> None:
    """Makes each layer a unit, and the rest another. With a `compute_dtype`, gradients are still reduced in fp32."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    dtype = model.get_input_embeddings().weight.dtype
    for module in model.modules():
        if isinstance(module, Linear4bit):
            # This is what bnb_4bit_quant_storage is for.
            module.weight = nn.Parameter(module.weight.view(dtype), requires_grad=False)
        elif isinstance(module, QuantizedLinear):
            raise UnsupportedJob("of quantized weights, FSDP shards only the 4-bit ones of bitsandbytes")
    policy = MixedPrecisionPolicy(compute_dtype, torch.float32 if compute_dtype else None)
    layers = [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]
    for module in (*layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
