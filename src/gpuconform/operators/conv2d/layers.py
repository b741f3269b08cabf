"""The convolution layers of VGG-19 and AlexNet, as torchvision defines them, and which of them each level takes."""

from dataclasses import replace

from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.operators.conv2d.case import ConvCase

VGG19_BLOCKS = ((2, 64), (2, 128), (4, 256), (4, 512), (4, 512))
SMOKE_LAYERS = ("vgg19.conv1_1", "vgg19.conv3_2", "alexnet.conv1", "alexnet.conv2", "alexnet.conv3")
BATCHES = {Level.SMOKE: (1,), Level.STANDARD: (1, 2, 4, 8), Level.DEEP: (1, 2, 4, 8, 16)}
TIMED_BATCHES = (1, 8)
CPU_DIVISOR = 4


def _layer(name: str, channels: int, filters: int, side: int, taps: int, stride: int, padding: int) -> ConvCase:
    return ConvCase(1, channels, filters, (side, side), (taps, taps), (stride, stride), (padding, padding), name=name)


def _vgg19() -> list[ConvCase]:
    layers, channels = [], 3
    for block, (count, filters) in enumerate(VGG19_BLOCKS):
        for position in range(count):
            layers.append(_layer(f"vgg19.conv{block + 1}_{position + 1}", channels, filters, 224 >> block, 3, 1, 1))
            channels = filters
    return layers


LAYERS = (
    *_vgg19(),
    _layer("alexnet.conv1", 3, 64, 224, 11, 4, 2),
    _layer("alexnet.conv2", 64, 192, 27, 5, 1, 2),
    _layer("alexnet.conv3", 192, 384, 13, 3, 1, 1),
    _layer("alexnet.conv4", 384, 256, 13, 3, 1, 1),
    _layer("alexnet.conv5", 256, 256, 13, 3, 1, 1),
)


def layers_of(network: str) -> list[ConvCase]:
    """The layers of "vgg19" or "alexnet" in order, at full size and batch 1."""
    return [layer for layer in LAYERS if layer.name.partition(".")[0] == network]


def checked_cases(device: Device, level: Level) -> list[ConvCase]:
    """Every layer at every batch size."""
    layers = [layer for layer in LAYERS if level > Level.SMOKE or layer.name in SMOKE_LAYERS]
    sized = layers if device.is_gpu else [_shrunk(layer) for layer in layers]
    return [replace(layer, batch=batch) for layer in sized for batch in BATCHES[level]]


def timed_cases(device: Device, level: Level) -> list[ConvCase]:
    """The first layer of each shape, at the batch sizes that are bound by latency and by throughput."""
    return list(dict.fromkeys(case for case in checked_cases(device, level) if case.batch in TIMED_BATCHES))


def _shrunk(layer: ConvCase) -> ConvCase:
    side = max(layer.size[0] // CPU_DIVISOR, 7)
    channels, filters = max(layer.in_channels // CPU_DIVISOR, 3), layer.out_channels // CPU_DIVISOR
    return replace(layer, in_channels=channels, out_channels=filters, size=(side, side))
