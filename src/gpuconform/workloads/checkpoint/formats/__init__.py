"""Other projects' weight formats. See docs/reference/workloads/checkpoints.md."""

from gpuconform.workloads.checkpoint.formats.awq import Awq
from gpuconform.workloads.checkpoint.formats.compressed_tensors import CompressedTensors
from gpuconform.workloads.checkpoint.formats.faster_transformer import FasterTransformer
from gpuconform.workloads.checkpoint.formats.format import WeightFormat
from gpuconform.workloads.checkpoint.formats.gptq import Gptq
from gpuconform.workloads.checkpoint.formats.mlc import Mlc

FORMATS: dict[str, WeightFormat] = {
    each.name: each for each in (FasterTransformer(), Mlc(), Gptq(1), Gptq(2), Awq(), CompressedTensors())
}
