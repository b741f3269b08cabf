"""The index lists of model/wiring.py, made on the host."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from gpuconform.workloads.spiking.engines import State
from gpuconform.workloads.spiking.model.wiring import HALF_BITS
from gpuconform.workloads.spiking.network import LayerSpec, Network, ProjectionSpec, Tiled

Units = npt.NDArray[np.int32]

SAMPLES = 1024


class Pairs(NamedTuple):
    """The two units of each synapse of a projection, sorted by sender and then by receiver, and the layers' sizes."""

    sender: Units
    receiver: Units
    senders: int
    receivers: int


def pairs_of(network: Network, p: ProjectionSpec) -> Pairs:
    senders, receivers = network.layer(p.sender).size, network.layer(p.receiver).size
    if not isinstance(p, Tiled):
        places = np.arange(math.prod(network.matrix_shape(p)), dtype=np.int32)
        return Pairs(places if p.one_to_one else places // receivers, places % receivers, senders, receivers)
    earlier, later = network.ends(p)
    chosen = _tiles(p, earlier, later)
    choosing = np.arange(later.size, dtype=np.int32).repeat(chosen.shape[1])
    if p.sender != earlier.name:
        return Pairs(choosing, np.sort(chosen).ravel(), senders, receivers)
    order = stable_order(chosen.ravel())
    return Pairs(chosen.ravel()[order], choosing[order], senders, receivers)


def index_lists(listed: Sequence[Pairs]) -> State:
    starts, sources = [np.zeros(0, np.int32)], [np.zeros(0, np.int32)]
    for pairs in listed:
        by_sender, by_receiver = _starts(pairs.sender, pairs.senders), _starts(pairs.receiver, pairs.receivers)
        k = np.arange(len(pairs.sender), dtype=np.int32) - by_sender[pairs.sender]
        starts += [by_sender, by_receiver]
        sources.append((pairs.sender << HALF_BITS | k)[stable_order(pairs.receiver)])
    halves = [pairs.receiver.astype("<u2") for pairs in listed]
    targets = np.concatenate([*halves, np.zeros(sum(map(len, halves)) % 2, "<u2")]).view(np.int32)
    return {"starts": np.concatenate(starts), "targets": targets, "sources": np.concatenate(sources)}


def widest_fan(state: State) -> int:
    """The most synapses that one neuron sends or receives in one projection."""
    full = state["projections"][state["projections"]["listed"] == 0]
    return int(np.concatenate([np.diff(state["starts"]), full["senders"], full["receivers"]]).max(initial=1))


def _tiles(p: Tiled, earlier: LayerSpec, later: LayerSpec) -> Units:
    """For each unit of the later layer, a row of the earlier one's. They are the same whatever the run's seed."""
    side, later_side, size = (
        math.isqrt(earlier.sub_pools),
        math.isqrt(later.sub_pools),
        earlier.size // earlier.sub_pools,
    )
    corners = ((2 * np.arange(later_side) + 1) * side // later_side - p.window) // 2
    lines = (corners[:, None] + np.arange(p.window)) % side
    pools = (lines[:, None, :, None] * side + lines[None, :, None, :]).reshape(later.sub_pools, -1)
    firsts = (pools * size).astype(np.int32).repeat(later.size // later.sub_pools, axis=0)
    # Drawing from a stock of samples is far quicker than making one for each neuron and pool.
    generator = np.random.default_rng([earlier.size, later.size])
    stock = generator.permuted(np.tile(np.arange(size, dtype=np.int32), (SAMPLES, 1)), axis=1)[:, : p.taken]
    chosen: Units = firsts[:, :, None] + stock[generator.integers(SAMPLES, size=firsts.shape)]
    return chosen.reshape(later.size, -1)


def stable_order(units: Units) -> npt.NDArray[np.intp]:
    """NumPy sorts 16-bit keys by radix."""
    return np.argsort(units.astype(np.uint16), kind="stable")


def _starts(units: Units, size: int) -> Units:
    return np.cumsum([0, *np.bincount(units, minlength=size)], dtype=np.int32)
