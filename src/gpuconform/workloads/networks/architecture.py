"""VGG-19 and AlexNet as torchvision builds them for inference, with the names that it gives their parameters."""

import itertools
from dataclasses import dataclass, replace

from gpuconform.operators.conv2d.case import ConvCase
from gpuconform.operators.conv2d.layers import VGG19_BLOCKS, layers_of

CLASSES, HIDDEN = 1000, 4096
CHANNEL_DIVISOR = 8
"""A network that is shrunk for the CPU has this many times fewer channels."""


@dataclass(frozen=True)
class ConvBlock:
    """A convolution and its ReLU, followed by a `pool` × `pool` max pool of stride 2 unless `pool` is None."""

    key: str
    case: ConvCase
    pool: int | None

    @property
    def out_side(self) -> int:
        side = self.case.out_size[0]
        return (side - self.pool) // 2 + 1 if self.pool else side


@dataclass(frozen=True)
class ConvNetwork:
    """A network's blocks. Its classifier is never run, and is described only to recognize a file of weights."""

    name: str
    blocks: tuple[ConvBlock, ...]
    classifier: tuple[str, ...]
    hidden: int = HIDDEN

    @property
    def conv_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each convolution's weight and bias, by key."""
        return _with_biases({block.key: block.case.weight_shape for block in self.blocks})

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every parameter, the classifier's included, in the order of a state dict."""
        last = self.blocks[-1]
        # At 224 × 224 torchvision's adaptive average pool changes nothing, so the classifier follows the last block.
        features = (last.case.out_channels * last.out_side**2, self.hidden, self.hidden, CLASSES)
        linear = zip(self.classifier, itertools.pairwise(features), strict=True)
        return self.conv_shapes | _with_biases({key: (n, k) for key, (k, n) in linear})

    def shrunk(self, side: int) -> "ConvNetwork":
        """Return the same layers with fewer channels, for images of `side` × `side` pixels."""
        blocks, channels = [], self.blocks[0].case.in_channels
        for block in self.blocks:
            filters = block.case.out_channels // CHANNEL_DIVISOR
            case = replace(block.case, in_channels=channels, out_channels=filters, size=(side, side))
            blocks.append(replace(block, case=case))
            channels, side = filters, blocks[-1].out_side
        return replace(self, blocks=tuple(blocks))


def _with_biases(weights: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    pairs = ({f"{key}.weight": shape, f"{key}.bias": shape[:1]} for key, shape in weights.items())
    return {name: shape for pair in pairs for name, shape in pair.items()}


def _network(name: str, pools: list[int | None], classifier: tuple[int, ...]) -> ConvNetwork:
    # torchvision numbers the ReLUs and the pools too.
    indexes = itertools.accumulate((3 if pool else 2 for pool in pools[:-1]), initial=0)
    blocks = map(ConvBlock, (f"features.{index}" for index in indexes), layers_of(name), pools)
    return ConvNetwork(name, tuple(blocks), tuple(f"classifier.{index}" for index in classifier))


VGG19 = _network("vgg19", [pool for count, _ in VGG19_BLOCKS for pool in [*[None] * (count - 1), 2]], (0, 3, 6))
ALEXNET = _network("alexnet", [3, 3, None, None, 3], (1, 4, 6))
NETWORKS = (VGG19, ALEXNET)
