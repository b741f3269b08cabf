"""Every mutant, by its id."""

from gpuconform.mutants import (
    attention,
    ceilings,
    collectives,
    conv,
    cuda_sources,
    qgemm,
    soak,
    spiking,
    spiking_layout,
    spiking_vulkan,
    vram,
    vram_prediction,
)
from gpuconform.mutants.language import accumulator, elementwise, norms, products, ragged_attention, softmax
from gpuconform.mutants.mutant import Mutant

MODULES = (
    conv,
    qgemm,
    attention,
    norms,
    softmax,
    elementwise,
    products,
    accumulator,
    ragged_attention,
    spiking,
    spiking_layout,
    spiking_vulkan,
    vram,
    vram_prediction,
    soak,
    ceilings,
    collectives,
    cuda_sources,
)

MUTANTS: dict[str, Mutant] = {mutant.id: mutant for module in MODULES for mutant in module.MUTANTS}
