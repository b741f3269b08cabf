"""Who is joined to whom. `unit` is a neuron's place in its layer, and `k` counts its synapses in a projection."""

from gpuconform.spiking.model.state import Net, Projection


def fan_out(net: Net, p: Projection) -> int:
    return 1 if p.one_to_one else net.layers[p.receiver].size


def fan_in(net: Net, p: Projection) -> int:
    return 1 if p.one_to_one else net.layers[p.sender].size


def outgoing(net: Net, p: Projection, unit: int, k: int) -> tuple[int, int]:
    """The k-th synapse that a sender has in p, and the unit that it reaches."""
    return p.first_synapse + unit * fan_out(net, p) + k, unit if p.one_to_one else k


def incoming(net: Net, p: Projection, unit: int, k: int) -> tuple[int, int]:
    """The k-th synapse that a receiver has in p, and the unit that it comes from."""
    return p.first_synapse + k * fan_out(net, p) + unit, unit if p.one_to_one else k


def current_slot(net: Net, p: Projection) -> int:
    """Where this cycle's slots of p's rings begin."""
    return p.first_slot + net.clock[0].t % p.slots * net.layers[p.receiver].size
