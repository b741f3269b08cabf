"""Which networks each level takes, and their weights and images."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.numerics.draws import HOST, RandomSource
from gpuconform.operators.conv2d.case import ConvCase
from gpuconform.workloads.networks.architecture import ALEXNET, NETWORKS, VGG19, ConvNetwork
from gpuconform.workloads.networks.weights_file import WeightsFile

MIN_SEEDED_LEVEL = {"cpu": Level.STANDARD, "cuda": Level.DEEP}
"""The level from which a kind of device runs the networks with seeded weights."""

SHRUNK = (VGG19.shrunk(side=64), ALEXNET.shrunk(side=127))
BATCH = 2
BIAS_DEVIATION = 0.1
PATCH_SIDE = 16


@dataclass(frozen=True)
class NetworkCase:
    """A network with the weights of a `file`, or else with seeded random weights."""

    network: ConvNetwork
    file: WeightsFile | None = None

    @property
    def id(self) -> str:
        name = self.file.case_name if self.file else f"{self.network.name}-weights=seeded"
        return f"{name}-batch={BATCH}"

    @property
    def layers(self) -> list[ConvCase]:
        return [replace(block.case, batch=BATCH) for block in self.network.blocks]

    def parameters(self, seed: int) -> dict[str, torch.Tensor]:
        """Return the parameters in fp32 on the host. They are cached, so callers must not change them."""
        return self.file.parameters if self.file else _seeded_parameters(self.network, seed)

    def images(self, seed: int) -> torch.Tensor:
        """Draw noise of variance 1, like normalized photographs. Half of it is in patches, which survive pooling."""
        shape, draws = self.layers[0].x_shape, RandomSource(seed, (self.network.name, "images"), HOST)
        patch_of = torch.arange(shape[-1]) // PATCH_SIDE
        patches = draws.normal(shape, torch.float32)[:, :, patch_of][..., patch_of]
        return ((draws.normal(shape, torch.float32) + patches) * math.sqrt(0.5)).contiguous()


def network_cases(files: Sequence[WeightsFile], device: Device, level: Level) -> list[NetworkCase]:
    """List the cases of a run. A file is judged at full size, on every device and at every level."""
    seeded = () if level < MIN_SEEDED_LEVEL[device.kind] else NETWORKS if device.is_gpu else SHRUNK
    return [*map(NetworkCase, seeded), *(NetworkCase(file.network, file) for file in files)]


@functools.lru_cache(maxsize=1)
def _seeded_parameters(network: ConvNetwork, seed: int) -> dict[str, torch.Tensor]:
    """Draw weights of variance 2 / fan-in, which makes up for each ReLU's halving of the mean square."""
    draws = RandomSource(seed, network.name, HOST)
    return {
        key: draws.normal(shape, torch.float32, math.sqrt(2 / math.prod(shape[1:])) if shape[1:] else BIAS_DEVIATION)
        for key, shape in network.conv_shapes.items()
    }
