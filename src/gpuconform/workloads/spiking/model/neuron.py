"""One cycle of one neuron: conductances, adaptive exponential integrate-and-fire voltages, spike, calcium."""

from typing import Final

from gpuconform.workloads.spiking.model.arithmetic import clip, exp, fade, gate_rate, ghk, relax
from gpuconform.workloads.spiking.model.state import HIDDEN, Net, Neuron
from gpuconform.workloads.spiking.translate.subset import stage

TRIAL_CYCLES: Final = 200
REST: Final = 0.3
LEAK: Final = 0.2
CAPACITANCE: Final = 2.81
AHP_TEMPERATURE_FACTOR: Final = 3.2093637  # 2.3^1.4
GABA_B_PEAK_FACTOR: Final = 2.5811758  # (50/45)^9


@stage(over="neurons")
def cycle(net: Net, index: int) -> None:
    n = net.neurons[index]
    layer = net.layers[n.layer]
    pool = net.pools[n.pool]
    now = net.clock[0].cycle
    u = millivolts(n.vd)
    open_nmda = 0.15 * magnesium_block(u + 5)

    excite(n, u, open_nmda, layer.clamp_ge)
    potassium(n, u)
    n.gi = pool.g + n.i_syn
    gaba_b(n, u)
    voltages(n, 2 * pool.g_ss if layer.kind == HIDDEN else 0)
    spike(n)
    cascades(n, open_nmda * n.nm_l * ghk(u + 5))
    net.raster[index * TRIAL_CYCLES + now] = n.s > 0


def millivolts(v: float) -> float:
    return v * 100 - 100


def magnesium_block(u: float) -> float:
    if u >= 0:
        return 0
    return 1 / (1 + 1.4 / 3.57 * exp(-0.062 * u))


def excite(n: Neuron, u: float, open_nmda: float, clamp_ge: float) -> None:
    n.nm = (n.nm + n.e_raw) - 1 / 100 * n.nm
    n.nm_l = (n.nm_l + n.e_raw) - 1 / 100 * n.nm_l
    g_vgcc = 0.02 * ghk(u) * n.cm * n.cm * n.cm * n.ch
    n.cm += (vgcc_activation(u) - n.cm) / 3.6
    n.ch += (vgcc_availability(u) - n.ch) / 29
    if n.has_ext:
        n.e_ext = n.ext * clamp_ge
        n.ge = n.e_ext
    else:
        n.e_ext = 0
        n.ge = max(n.e_syn + (open_nmda * n.nm + g_vgcc), 0)


def vgcc_activation(u: float) -> float:
    if u < -60:
        return 0
    return 1 if u > -10 else 1 / (1 + exp(-(u + 37)))


def vgcc_availability(u: float) -> float:
    if u < -50:
        return 1
    return 0 if u > -10 else 1 / (1 + exp((u + 41) * 2))


def potassium(n: Neuron, u: float) -> None:
    """Update the M-type, A-type, slow after-hyperpolarization and sodium-gated potassium channels."""
    offset = millivolts(n.v) + 30
    opening = 1 / 1000 * 9 * gate_rate(-offset / 9)
    closing = 1 / 1000 * 9 * gate_rate(offset / 9)
    tau = 1 / (opening + closing)
    n.n_m += (opening * tau - n.n_m) / (tau / AHP_TEMPERATURE_FACTOR)
    g_a_type = 0.1 * (0.076 / (1 + exp(-0.075 * (min(u, -37) + 2))))
    if n.s > 0:
        n.k_med = relax(n.k_med, 0.2, 0.02)
        n.k_slow = relax(n.k_slow, 0.2, 0.001)
    else:
        n.k_med = fade(n.k_med, 1 / 200)
        n.k_slow = fade(n.k_slow, 1 / 1000)
    n.gk = (g_a_type + AHP_TEMPERATURE_FACTOR * 0.02 * n.n_m + 0.05 * n.n_s) + (n.k_med + n.k_slow)


def gaba_b(n: Neuron, u: float) -> None:
    drive = 1 / (1 + exp(-(min(n.gi * 10, 10) - 7.1) / 1.4))
    n.b_g += (GABA_B_PEAK_FACTOR * n.b_x - n.b_g) / 45
    n.b_x = (n.b_x + drive) + -n.b_x / 50
    n.gk += 0.2 * (1 / (1 + exp(0.1 * (max(u, -90) + 90 + 10)))) * (n.b_g + 0.2)


def push(v: float, rate: float, current: float) -> float:
    return clip(v + rate * current, 0.1, 1)


def integrate(n: Neuron, v: float, rate: float, leak: float, inhibition: float) -> float:
    """Take two half steps of the membrane equation."""
    for _ in range(2):
        current = n.ge * (1 - v) + leak * (REST - v) + inhibition * (0.1 - v) + n.gk * (0.1 - v)
        v = push(v, rate * 0.5, clip(current, -CAPACITANCE, CAPACITANCE))
    return v


def voltages(n: Neuron, dendritic_inhibition: float) -> None:
    if 0 <= n.isi < 3:
        # A spike does not reset v; the three refractory cycles after it do.
        n.v = n.v + (REST - n.v) if n.isi == 2 else relax(n.v, REST, 1 / 1.6667)
        n.vd = integrate(n, n.vd, 1 / 5, 4 * LEAK, n.gi + dendritic_inhibition)
    else:
        v = integrate(n, n.v, 1 / CAPACITANCE, LEAK, n.gi)
        upswing = min(LEAK * 0.02 * exp((0.5 * (v + n.v) - 0.5) / 0.02), CAPACITANCE)
        n.v = push(v, 1 / CAPACITANCE, upswing)
        n.vd = push(integrate(n, n.vd, 1 / 5, LEAK, n.gi + dendritic_inhibition), 1 / 5, 0.2 * upswing)


def mean_interval(mean: float, interval: float) -> float:
    return interval if mean <= 0 or interval < 0.8 * mean else relax(mean, interval, 1 / 5)


def spike(n: Neuron) -> None:
    """Fire or not, and follow the firing rate in `act`, where 1 stands for 180 Hz."""
    if n.v >= 0.9:
        n.s = 1
        if n.isi_avg == -1:
            n.isi_avg = -2
        elif n.isi > 0:
            n.isi_avg = mean_interval(n.isi_avg, n.isi + 1)
        n.isi = 0
    else:
        n.s = 0
        if n.isi >= 0:
            n.isi = -1 if n.isi + 1 > 200 else n.isi + 1
        if n.isi_avg >= 0 and n.isi > 0 and n.isi > 1.2 * n.isi_avg:
            n.isi_avg = mean_interval(n.isi_avg, n.isi)
    rate = 0 if n.isi_avg <= 0 else min(1 / (0.001 * 180) / n.isi_avg, 1)
    n.act = relax(n.act, rate, 1 / CAPACITANCE)


def cascades(n: Neuron, nmda_calcium: float) -> None:
    """Update the chains of low-pass filters that turn spikes and NMDA current into calcium signals."""
    n.ca_syn = relax(n.ca_syn, 8 * n.s, 1 / 30)
    n.s_m = relax(n.s_m, 8 * n.s, 1 / 5)
    n.s_p = relax(n.s_p, n.s_m, 1 / 39)
    n.s_d = relax(n.s_d, n.s_p, 1 / 41)
    n.ca_v += 35 * n.s - 1 / 10 * n.ca_v
    n.l_m = relax(n.l_m, 1 / 80 * (nmda_calcium + n.ca_v), 1 / 2)
    n.l_p = relax(n.l_p, n.l_m, 1 / 39)
    n.l_d = relax(n.l_d, n.l_p, 1 / 41)
