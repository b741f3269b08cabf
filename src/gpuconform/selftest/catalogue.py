"""All plants."""

from gpuconform.selftest import attention, conv, cuda, qgemm, spiking, vram

PLANTS = {
    plant.id: plant
    for plants in (
        conv.plant.plants,
        qgemm.garden.plants,
        attention.plant.plants,
        spiking.PLANTS,
        vram.PLANTS,
        cuda.PLANTS,
    )
    for plant in plants
}
