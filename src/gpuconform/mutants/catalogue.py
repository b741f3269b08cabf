"""All mutants."""

from gpuconform.mutants import (
    attention,
    ceilings,
    conv,
    cuda,
    qgemm,
    soak,
    spiking,
    spiking_layout,
    spiking_vulkan,
    vram,
    vram_prediction,
)

MUTANTS = {
    mutant.id: mutant
    for mutants in (
        conv.mutant.mutants,
        qgemm.garden.mutants,
        attention.mutant.mutants,
        spiking.MUTANTS,
        spiking_layout.MUTANTS,
        spiking_vulkan.MUTANTS,
        vram.MUTANTS,
        vram_prediction.MUTANTS,
        soak.MUTANTS,
        ceilings.MUTANTS,
        cuda.MUTANTS,
    )
    for mutant in mutants
}
