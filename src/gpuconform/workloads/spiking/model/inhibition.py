"""Pooled inhibition, fast and slow, feed-forward and feedback."""

from gpuconform.workloads.spiking.model.arithmetic import relax
from gpuconform.workloads.spiking.model.state import FIXED_ONE, Net, Neuron, Pool
from gpuconform.workloads.spiking.translate.subset import atomic_add, atomic_max, stage


def add_to_pool(pool: Pool, n: Neuron) -> None:
    unit = pool.unit
    atomic_add(pool.spikes, int(n.s))
    atomic_add(pool.sum_e_raw, int(n.e_raw * unit))
    atomic_add(pool.sum_e_ext, int(n.e_ext * unit))
    atomic_add(pool.sum_act, int(n.act * unit))
    atomic_max(pool.top_s_d, int(n.s_d * FIXED_ONE))


def from_fixed(value: int) -> float:
    return float(value) * (1 / FIXED_ONE)


def inhibit(pool: Pool) -> None:
    """Turn a cycle's accumulators into inhibition, and clear them for the next."""
    feedforward = from_fixed(pool.sum_e_raw)
    feedback = float(pool.spikes) / float(pool.size)
    external = from_fixed(pool.sum_e_ext)
    pool.mean_act = from_fixed(pool.sum_act)
    pool.max_s_d = from_fixed(pool.top_s_d)
    pool.spikes = 0
    pool.sum_e_raw = 0
    pool.sum_e_ext = 0
    pool.sum_act = 0
    pool.top_s_d = 0
    # In a pool that is off, these never leave zero.
    if pool.on:
        pool.fs += (feedforward + pool.feedback * feedback) - 1 / 6 * pool.fs
        fast = pool.gain * (external if pool.clamped else max(pool.fs - 0.1, 0) + external)
        pool.ss_i = relax(pool.ss_i, pool.ss_f * feedback, 1 / 50)
        pool.ss_f += feedback * (1 - pool.ss_f) - 1 / 20 * pool.ss_f
        pool.g_ss = pool.gain * 30 * pool.ss_i
        pool.g_alone = fast + pool.g_ss
    pool.g = pool.g_alone


@stage(over="layers")
def lay_gi(net: Net, layer: int) -> None:
    """Compute each layer's inhibition. The stages keep axon's names, in which gi is the inhibitory conductance."""
    inhibit(net.pools[layer])


@stage(over="layers")
def between_gi(net: Net, layer: int) -> None:
    """Raise a layer's inhibition to its rivals'. It reads `g_alone`, so the order of threads does not matter."""
    pool = net.pools[layer]
    for link in range(net.layers[layer].first_rival, net.layers[layer].end_of_links):
        pool.g = max(pool.g, net.pools[net.links[link]].g_alone)


@stage(over="pools")
def pool_gi(net: Net, index: int) -> None:
    """Compute each sub-pool's inhibition, which is at least its layer's."""
    pool = net.pools[index]
    if pool.layer != index:
        inhibit(pool)
        if net.pools[pool.layer].on:
            pool.g = max(pool.g, net.pools[pool.layer].g)
