"""Carrying spikes from senders to receivers, through rings of fixed-point slots."""

from gpuconform.workloads.spiking.model.arithmetic import relax
from gpuconform.workloads.spiking.model.inhibition import add_to_pool, from_fixed
from gpuconform.workloads.spiking.model.state import FIXED_ONE, Net
from gpuconform.workloads.spiking.model.wiring import fan_out, outgoing, slots_at
from gpuconform.workloads.spiking.translate.subset import atomic_add, stage


@stage(over="neurons")
def gather_spikes(net: Net, index: int) -> None:
    """Turn the input that arrives in this cycle into conductances, and add the neuron to its pools' sums."""
    n = net.neurons[index]
    layer = net.layers[n.layer]
    unit = index - layer.first_neuron
    t = net.clock[0].t
    n.e_raw = 0
    n.e_syn = 0
    n.i_syn = 0
    for link in range(layer.first_incoming, layer.first_outgoing):
        p = net.projections[net.links[link]]
        slot = slots_at(p, t) + unit
        # Loads come before stores, which a compiler cannot move them across, so that a thread waits for memory once.
        total = net.rings[slot]
        g_syn = net.g_syn[p.first_g_syn + unit]
        net.rings[slot] = 0
        arrived = from_fixed(total)
        g_syn = (g_syn + arrived) - (1 / 7 if p.inhibitory else 1 / 5) * g_syn
        net.g_syn[p.first_g_syn + unit] = g_syn
        if p.inhibitory:
            n.i_syn += g_syn
        else:
            n.e_raw += arrived
            n.e_syn += g_syn
        if total < 0:
            atomic_add(net.clock[0].overflows, 1)
    add_to_pool(net.pools[n.layer], n)
    if n.pool != n.layer:
        add_to_pool(net.pools[n.pool], n)


@stage(over="volley")
def clear_volley(net: Net, index: int) -> None:
    net.volley[index].spikes = 0
    net.volley[index].t = net.clock[0].t


@stage(over="neurons")
def list_spikes(net: Net, index: int) -> None:
    """List the neurons that spiked. They are few, and with a list all threads can work on their synapses."""
    n = net.neurons[index]
    n.act_int = relax(n.act_int, n.act, 1 / 40 * 3 if net.clock[0].plus_phase else 1 / 40)
    signal = net.signals[index]
    signal.ca_syn = n.ca_syn
    signal.live = n.s_p >= 0.01 or n.s_d >= 0.01
    signal.spiked = n.s != 0
    if signal.spiked:
        place = atomic_add(net.volley[0].spikes, 1)
        net.spiking[place] = index


def listed_spikes(net: Net) -> int:
    return net.volley[0].spikes


@stage(over="spiking", limit=listed_spikes)
def send_spike(net: Net, spike: int, lane: int, lanes: int) -> None:
    """Fill the slot that gather_spikes has just emptied, so a spike in cycle t is felt in t + delay + 1."""
    index = net.spiking[spike]
    layer = net.layers[net.neurons[index].layer]
    unit = index - layer.first_neuron
    for link in range(layer.first_outgoing, layer.first_rival):
        p = net.projections[net.links[link]]
        slots = slots_at(p, net.volley[0].t)
        for k in range(lane, fan_out(net, p, unit), lanes):
            synapse, receiver = outgoing(net, p, unit, k)
            atomic_add(net.rings[slots + receiver], int(p.scale * FIXED_ONE * net.w[synapse]))
