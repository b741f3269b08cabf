"""Finding a neuron's synapses. `unit` is its index in its layer, and `k` counts its synapses in a projection.

A listed projection has three lists, which cost 6 bytes a synapse:

- `starts`: where each sender's synapses begin, and their end; then the same for each receiver's `sources`.
- `targets`: the receiving unit of each synapse, in 16 bits, the even ones in the low half of a word.
- `sources`: by receiver, the sending unit in the high half, and the synapse's k at that sender in the low half.
"""

from typing import Final

from gpuconform.workloads.spiking.model.state import Net, Projection

HALF_BITS: Final = 16
HALF_MASK: Final = 65535


def fan_out(net: Net, p: Projection, unit: int) -> int:
    return length_at(net, p.first_start + unit) if p.listed else p.receivers


def fan_in(net: Net, p: Projection, unit: int) -> int:
    return length_at(net, p.first_start + p.senders + 1 + unit) if p.listed else p.senders


def length_at(net: Net, start: int) -> int:
    return net.starts[start + 1] - net.starts[start]


def outgoing(net: Net, p: Projection, unit: int, k: int) -> tuple[int, int]:
    """Return a sender's k-th synapse in p, and the unit that it reaches."""
    if not p.listed:
        return p.first_synapse + unit * p.receivers + k, k
    place = net.starts[p.first_start + unit] + k
    entry = p.first_entry + place
    return p.first_synapse + place, (net.targets[entry >> 1] >> (entry & 1) * HALF_BITS) & HALF_MASK


def incoming(net: Net, p: Projection, unit: int, k: int) -> tuple[int, int]:
    """Return a receiver's k-th synapse in p, and the unit that it comes from."""
    if not p.listed:
        return p.first_synapse + k * p.receivers + unit, k
    source = net.sources[p.first_entry + net.starts[p.first_start + p.senders + 1 + unit] + k]
    sender = (source >> HALF_BITS) & HALF_MASK
    return p.first_synapse + net.starts[p.first_start + sender] + (source & HALF_MASK), sender


def slots_at(p: Projection, t: int) -> int:
    """Return the index in `rings` at which p's slots for cycle t begin."""
    return p.first_slot + t % p.slots * p.receivers
