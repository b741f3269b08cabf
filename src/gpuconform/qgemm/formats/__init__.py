"""Other projects' weight formats. See docs/formats.md."""

from gpuconform.qgemm.formats.awq import Awq
from gpuconform.qgemm.formats.compressed_tensors import CompressedTensors
from gpuconform.qgemm.formats.faster_transformer import FasterTransformer
from gpuconform.qgemm.formats.format import Format
from gpuconform.qgemm.formats.gptq import Gptq
from gpuconform.qgemm.formats.mlc import Mlc

FORMATS: dict[str, Format] = {
    each.name: each for each in (FasterTransformer(), Mlc(), Gptq(1), Gptq(2), Awq(), CompressedTensors())
}
