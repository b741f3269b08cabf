"""VGG-19 and AlexNet as torchvision builds them for inference, with the names that it gives their parameters."""

import itertools
from dataclasses import dataclass, replace

from gpuconform.operators.conv2d.case import ConvCase
from gpuconform.operators.conv2d.layers import VGG19_BLOCKS, layers_of

CLASSES, HIDDEN = 1000, 4096
SHRINKING = 8
"""Of the channels and the hidden features, on the CPU."""


@dataclass(frozen=True)
class Block:
    """A convolution and its ReLU, then perhaps a max pool of this side and stride 2."""

    key: str
    case: ConvCase
    pool: int | None

    @property
    def out_side(self) -> int:
        side = self.case.out_size[0]
        return (side - self.pool) // 2 + 1 if self.pool else side


@dataclass(frozen=True)
class Network:
    """At 224 × 224 torchvision's adaptive average pool changes nothing, so the classifier follows the last block."""

    name: str
    blocks: tuple[Block, ...]
    classifier: tuple[str, ...]
    hidden: int = HIDDEN

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every parameter, in the order of a state dict."""
        last = self.blocks[-1]
        features = (last.case.out_channels * last.out_side**2, self.hidden, self.hidden, CLASSES)
        weights = {block.key: block.case.weight_shape for block in self.blocks}
        weights |= {key: (n, k) for key, (k, n) in zip(self.classifier, itertools.pairwise(features), strict=True)}
        pairs = ({f"{key}.weight": shape, f"{key}.bias": shape[:1]} for key, shape in weights.items())
        return {name: shape for pair in pairs for name, shape in pair.items()}

    def shrunk(self, side: int) -> "Network":
        """The same layers with fewer channels, for images of this side."""
        blocks, channels = [], self.blocks[0].case.in_channels
        for block in self.blocks:
            filters = block.case.out_channels // SHRINKING
            case = replace(block.case, in_channels=channels, out_channels=filters, size=(side, side))
            blocks.append(replace(block, case=case))
            channels, side = filters, blocks[-1].out_side
        return replace(self, blocks=tuple(blocks), hidden=self.hidden // SHRINKING)


def _network(name: str, pools: list[int | None], classifier: tuple[int, ...]) -> Network:
    # torchvision numbers the ReLUs and the pools too.
    indexes = itertools.accumulate((3 if pool else 2 for pool in pools[:-1]), initial=0)
    blocks = map(Block, (f"features.{index}" for index in indexes), layers_of(name), pools)
    return Network(name, tuple(blocks), tuple(f"classifier.{index}" for index in classifier))


VGG19 = _network("vgg19", [pool for count, _ in VGG19_BLOCKS for pool in [*[None] * (count - 1), 2]], (0, 3, 6))
ALEXNET = _network("alexnet", [3, 3, None, None, 3], (1, 4, 6))
NETWORKS = (VGG19, ALEXNET)
