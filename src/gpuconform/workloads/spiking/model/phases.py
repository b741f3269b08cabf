"""The start of a trial, the ends of its two phases, and the clock."""

from gpuconform.workloads.spiking.model.arithmetic import fade, gate_rate, relax
from gpuconform.workloads.spiking.model.neuron import REST
from gpuconform.workloads.spiking.model.state import INPUT, TARGET, Net, Neuron
from gpuconform.workloads.spiking.translate.subset import stage


@stage(over="neurons")
def apply_exts(net: Net, index: int) -> None:
    """Take each neuron's external input or target from the pattern."""
    n = net.neurons[index]
    value = net.pattern[index]
    n.has_ext = value >= 0 and net.layers[n.layer].kind == INPUT
    n.has_targ = value >= 0 and net.layers[n.layer].kind == TARGET
    n.ext = value if n.has_ext else 0
    n.targ = value if n.has_targ else 0


@stage(over="pools")
def new_state_pools(net: Net, index: int) -> None:
    pool = net.pools[index]
    pool.clamped = net.layers[pool.layer].kind == INPUT
    pool.fs = fade(pool.fs, 0.2)
    pool.ss_i = fade(pool.ss_i, 0.2)
    pool.ss_f = fade(pool.ss_f, 0.2)
    if index == 0:
        net.clock[0].cycle = 0
        net.clock[0].plus_phase = False


@stage(over="neurons")
def new_state(net: Net, index: int) -> None:
    """Decay a neuron for a new trial. After-hyperpolarization, sodium-gated potassium and all calcium carry over."""
    n = net.neurons[index]
    n.s = 0
    n.e_ext = 0
    n.act_int = 0
    n.isi_avg = -1
    n.act = fade(n.act, 0.2)
    n.v -= 0.2 * (n.v - REST)
    n.vd -= 0.6 * (n.vd - REST)
    n.nm = fade(n.nm, 0.6)
    n.cm = fade(n.cm, 0.6)
    n.ch = fade(n.ch, 0.6)
    n.b_g = fade(n.b_g, 0.6)
    n.b_x = fade(n.b_x, 0.6)
    layer = net.layers[n.layer]
    unit = index - layer.first_neuron
    for link in range(layer.first_incoming, layer.first_outgoing):
        p = net.projections[net.links[link]]
        net.g_syn[p.first_g_syn + unit] = 0
        for slot in range(p.slots):
            net.rings[p.first_slot + slot * layer.size + unit] = 0


@stage(over="clock")
def tick(net: Net, index: int) -> None:
    net.clock[index].t += 1
    net.clock[index].cycle += 1


@stage(over="pools")
def minus_phase_pools(net: Net, index: int) -> None:
    pool = net.pools[index]
    pool.mean_m = pool.mean_act
    if net.layers[pool.layer].kind == TARGET:
        pool.clamped = True
    if index == 0:
        net.clock[0].plus_phase = True


@stage(over="neurons")
def minus_phase(net: Net, index: int) -> None:
    n = net.neurons[index]
    n.act_m = n.act_int
    if n.has_targ:
        n.ext = n.targ
        n.has_ext = True
        n.isi = -1
        n.isi_avg = -1
        n.act_int = 0


@stage(over="pools")
def plus_phase_pools(net: Net, index: int) -> None:
    net.pools[index].mean_p = net.pools[index].mean_act


@stage(over="neurons")
def plus_phase(net: Net, index: int) -> None:
    n = net.neurons[index]
    n.act_p = n.act_int
    n.rl = rate_factor(n, net.pools[n.layer].max_s_d) if net.layers[n.layer].rl_on else 1
    offset = n.ca_s - 0.8
    opening = 0.02 * gate_rate(-offset / 0.02)
    closing = 0.02 * gate_rate(offset / 0.02)
    n.n_s = opening * (1 / (opening + closing))
    n.ca_s = relax(n.ca_s, n.s_d, 1 / 5)


def rate_factor(n: Neuron, layer_max: float) -> float:
    """Neurons learn most when they are half as active as their layer's most active, and differ between the phases."""
    sensitivity = 1.0
    if layer_max != 0:
        share = n.s_d / layer_max
        sensitivity = max(4 * share * (1 - share), 0.05)
    larger = max(n.s_p, n.s_d)
    difference = abs(n.s_p - n.s_d)
    return sensitivity * (difference / larger if larger > 0.1 and difference >= 0.02 else 0.001)
