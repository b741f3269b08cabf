"""Kinase learning: calcium in each synapse, updated only on spikes, and the weight change that follows."""

from gpuconform.workloads.spiking.model.arithmetic import clip, contrast, relax
from gpuconform.workloads.spiking.model.spikes import listed_spikes
from gpuconform.workloads.spiking.model.state import TARGET, Calcium, Net, Signal
from gpuconform.workloads.spiking.model.wiring import fan_in, fan_out, incoming, outgoing
from gpuconform.workloads.spiking.translate.subset import stage


def one_cycle(m: float, p: float, d: float, drive: float) -> tuple[float, float, float]:
    m = relax(m, drive, 1 / 5)
    p = relax(p, m, 1 / 39)
    return m, p, relax(d, p, 1 / 41)


def four_idle_cycles(m: float, p: float, d: float) -> tuple[float, float, float]:
    m = relax(m, 0, 4 * (1 / 5) - 0.2)
    p = relax(p, m, 4 * (1 / 39) - 0.01)
    return m, p, relax(d, p, 4 * (1 / 41))


def aged(calcium: Calcium, idle_cycles: int) -> tuple[float, float, float]:
    """Return a synapse's calcium cascade as it would be after some cycles without a spike."""
    if idle_cycles > 100:
        return 0, 0, 0
    m = calcium.y_m
    p = calcium.y_p
    d = calcium.y_d
    if idle_cycles > 0:
        for _ in range(idle_cycles // 4):
            m, p, d = four_idle_cycles(m, p, d)
        for _ in range(idle_cycles % 4):
            m, p, d = one_cycle(m, p, d, 0)
    return m, p, d


def note_spike(calcium: Calcium, spiking: Signal, other: Signal, t: int) -> None:
    if other.live and calcium.tu != t:
        m, p, d = aged(calcium, t - 1 - calcium.tu)
        calcium.y_m, calcium.y_p, calcium.y_d = one_cycle(m, p, d, 12 * spiking.ca_syn * other.ca_syn)
        calcium.tu = t


@stage(over="spiking", limit=listed_spikes)
def syn_ca_send(net: Net, spike: int, lane: int, lanes: int) -> None:
    """Update the calcium of the synapses that a spiking neuron sends."""
    index = net.spiking[spike]
    if not net.signals[index].live:
        return
    layer = net.layers[net.neurons[index].layer]
    unit = index - layer.first_neuron
    for link in range(layer.first_outgoing, layer.first_rival):
        p = net.projections[net.links[link]]
        for k in range(lane, fan_out(net, p, unit), lanes):
            synapse, receiver = outgoing(net, p, unit, k)
            other = net.signals[p.first_receiver + receiver]
            note_spike(net.calcium[synapse], net.signals[index], other, net.volley[0].t)


@stage(over="spiking", limit=listed_spikes)
def syn_ca_recv(net: Net, spike: int, lane: int, lanes: int) -> None:
    """Update the calcium of the synapses that a spiking neuron receives.

    A synapse whose two neurons both spike is left to the sender, so the two stages never write the same one.
    """
    index = net.spiking[spike]
    if not net.signals[index].live:
        return
    layer = net.layers[net.neurons[index].layer]
    unit = index - layer.first_neuron
    for link in range(layer.first_incoming, layer.first_outgoing):
        p = net.projections[net.links[link]]
        for k in range(lane, fan_in(net, p, unit), lanes):
            synapse, sender = incoming(net, p, unit, k)
            other = net.signals[p.first_sender + sender]
            if not other.spiked:
                note_spike(net.calcium[synapse], net.signals[index], other, net.volley[0].t)


@stage(over="neurons")
def dwt(net: Net, index: int, lane: int, lanes: int) -> None:
    """Work out the change of each of a sender's synapses. The clock is already past the trial's last cycle."""
    layer = net.layers[net.neurons[index].layer]
    for link in range(layer.first_outgoing, layer.first_rival):
        p = net.projections[net.links[link]]
        into_target = net.layers[p.receiver].kind == TARGET
        for k in range(lane, fan_out(net, p, index - layer.first_neuron), lanes):
            synapse, unit = outgoing(net, p, index - layer.first_neuron, k)
            receiver = net.neurons[p.first_receiver + unit]
            plasticity = net.plasticity[synapse]
            _, y_p, y_d = aged(net.calcium[synapse], net.clock[0].t - net.calcium[synapse].tu)
            net.tr[synapse] += y_d - net.tr[synapse]
            if net.w[synapse] != 0:
                error = y_p - y_d if into_target else net.tr[synapse] * (receiver.l_p - receiver.l_d)
                error *= 1 - plasticity.lw if error > 0 else plasticity.lw
                plasticity.dw += receiver.rl * p.lrate * error


@stage(over="w")
def wt_from_dwt(net: Net, synapse: int) -> None:
    """Apply a synapse's pending change to its weight."""
    plasticity = net.plasticity[synapse]
    plasticity.dsw += plasticity.dw
    if plasticity.dw != 0:
        plasticity.lw = clip(plasticity.lw + plasticity.dw, 0, 1)
        net.w[synapse] = plasticity.sw * contrast(plasticity.lw)
        plasticity.dw = 0
    elif net.w[synapse] == 0:
        net.w[synapse] = plasticity.sw * contrast(plasticity.lw)
