"""All state of a network, as flat buffers reached by index. One cycle is 1 ms; voltage 0.3 is −70 mV.

Fields named `pad` fill each structure up to a multiple of 16 bytes.
Snapshots depend on the names of buffers and fields.
"""

from typing import Final

from gpuconform.workloads.spiking.translate.subset import Array

INPUT: Final = 0
HIDDEN: Final = 1
TARGET: Final = 2

FIXED_ONE: Final = 16777216.0
"""Sums over many threads are kept in int32 with this unit, since integer addition does not depend on order."""


UNORDERED: Final = ("spiking",)
"""Only these buffers' content depends on the order of threads."""


class Clock:
    t: int  # cycles since the network was made
    cycle: int  # cycles since the trial began
    plus_phase: bool
    overflows: int  # ring slots that were found negative


class Volley:
    """The spikes of one cycle. It has its own copy of the time, so that the clock can tick while they are at work."""

    spikes: int  # the length of the list in `spiking`
    t: int
    pad0: int
    pad1: int


class Signal:
    """What a synapse needs to know of either neuron, packed so that neighbouring lanes read neighbouring bytes."""

    ca_syn: float
    live: bool  # recently active enough for its synapses to learn
    spiked: bool
    pad: int


class Layer:
    kind: int
    first_neuron: int
    size: int
    clamp_ge: float
    rl_on: bool
    # Three consecutive runs of `links`: incoming projections, outgoing projections, and rival layers.
    first_incoming: int
    first_outgoing: int
    first_rival: int
    end_of_links: int
    pad0: int
    pad1: int
    pad2: int


class Projection:
    """The synapses between two layers, stored by sender, then by receiver. Unless `listed`, they join all pairs."""

    receiver: int  # the layer
    first_sender: int
    senders: int
    first_receiver: int
    receivers: int
    listed: bool
    first_start: int  # an index into `starts`
    first_entry: int  # an index into `targets` and `sources`
    inhibitory: bool
    scale: float
    lrate: float
    slots: int  # delay + 1
    first_synapse: int
    first_g_syn: int
    first_slot: int  # an index into `rings`, which is ordered by slot, then by receiver
    pad: int


class Pool:
    """Neurons that inhibit each other. Pool i is the whole of layer i, and the sub-pools follow those."""

    layer: int
    size: int
    unit: float  # FIXED_ONE / size, so that the accumulators hold means and cannot overflow
    on: bool
    gain: float
    feedback: float
    clamped: bool
    spikes: int
    sum_e_raw: int
    sum_e_ext: int
    sum_act: int
    top_s_d: int
    fs: float  # fast-spiking inhibition
    ss_i: float  # slow-spiking inhibition and its facilitation
    ss_f: float
    g_alone: float  # g before rivals or the layer raise it
    g: float
    g_ss: float
    mean_act: float
    mean_m: float
    mean_p: float
    max_s_d: float
    pad0: int
    pad1: int


class Neuron:
    layer: int
    pool: int  # its sub-pool, or else its layer's pool
    v: float  # somatic and dendritic voltage
    vd: float
    s: float  # 1 in the cycle of a spike
    isi: float  # cycles since the last spike, and the mean interval; negative if unknown
    isi_avg: float
    act: float  # rate code, its running mean, and that mean at the end of each phase
    act_int: float
    act_m: float
    act_p: float
    ext: float  # the value it is clamped to, now and in the plus phase
    targ: float
    has_ext: bool
    has_targ: bool
    e_raw: float  # arriving excitation, filtered excitation and inhibition, and the clamp's drive
    e_syn: float
    i_syn: float
    e_ext: float
    ge: float  # total excitatory, inhibitory and potassium conductance
    gi: float
    gk: float
    nm: float  # NMDA binding, for conductance and for learning
    nm_l: float
    cm: float  # gates of the voltage-gated calcium channel
    ch: float
    b_g: float  # GABA-B activation and drive
    b_x: float
    n_m: float  # gates of the medium and slow after-hyperpolarization, and the slow one's calcium
    n_s: float
    ca_s: float
    k_med: float  # sodium-gated potassium
    k_slow: float
    ca_syn: float  # calcium from spikes: a trace, and a cascade of three
    s_m: float
    s_p: float
    s_d: float
    ca_v: float  # calcium for learning: from the voltage-gated channel, and a cascade of three
    l_m: float
    l_p: float
    l_d: float
    rl: float  # learning-rate factor
    pad0: int
    pad1: int


class Plasticity:
    lw: float  # linear and structural weight, and their pending changes
    sw: float
    dw: float
    dsw: float


class Calcium:
    y_m: float  # a cascade of three, as of cycle tu
    y_p: float
    y_d: float
    tu: int


class Net:
    """All buffers. A synapse is spread over w, tr, plasticity and calcium, so that a stage reads only what it needs."""

    clock: Array[Clock]
    volley: Array[Volley]
    layers: Array[Layer]
    projections: Array[Projection]
    links: Array[int]
    starts: Array[int]  # the index lists of wiring.py
    targets: Array[int]
    sources: Array[int]
    pattern: Array[float]  # by neuron; negative for no input
    pools: Array[Pool]
    neurons: Array[Neuron]
    signals: Array[Signal]
    spiking: Array[int]
    g_syn: Array[float]  # by projection and receiver
    rings: Array[int]
    raster: Array[bool]  # the trial's spikes, by neuron, then by cycle
    w: Array[float]
    tr: Array[float]
    plasticity: Array[Plasticity]
    calcium: Array[Calcium]
