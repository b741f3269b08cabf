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

READY_MADE_SAMPLES = 1024


class Pairs(NamedTuple):
    """The sending and receiving unit of each synapse, sorted in that order, and the sizes of the two layers."""

    sender: Units
    receiver: Units
    senders: int
    receivers: int


def pairs_of(network: Network, p: ProjectionSpec) -> Pairs:
    senders, receivers = network.layer(p.sender).size, network.layer(p.receiver).size
    if not isinstance(p, Tiled):
        synapses = np.arange(math.prod(network.matrix_shape(p)), dtype=np.int32)
        return Pairs(synapses if p.one_to_one else synapses // receivers, synapses % receivers, senders, receivers)
    earlier, later = network.ends(p)
    earlier_units = _tiles(p, earlier, later)
    later_units = np.arange(later.size, dtype=np.int32).repeat(earlier_units.shape[1])
    if p.sender != earlier.name:
        return Pairs(later_units, np.sort(earlier_units).ravel(), senders, receivers)
    order = stable_order(earlier_units.ravel())
    return Pairs(earlier_units.ravel()[order], later_units[order], senders, receivers)


def index_lists(listed: Sequence[Pairs]) -> State:
    """Build the buffers `starts`, `targets` and `sources` for the listed projections."""
    starts, sources = [np.zeros(0, np.int32)], [np.zeros(0, np.int32)]
    for pairs in listed:
        by_sender, by_receiver = _starts(pairs.sender, pairs.senders), _starts(pairs.receiver, pairs.receivers)
        k = np.arange(len(pairs.sender), dtype=np.int32) - by_sender[pairs.sender]
        starts += [by_sender, by_receiver]
        sources.append((pairs.sender << HALF_BITS | k)[stable_order(pairs.receiver)])
    halves = [pairs.receiver.astype("<u2") for pairs in listed]
    targets = np.concatenate([*halves, np.zeros(sum(map(len, halves)) % 2, "<u2")]).view(np.int32)
    return {"starts": np.concatenate(starts), "targets": targets, "sources": np.concatenate(sources)}


def max_fan(state: State) -> int:
    """Return the most synapses that one neuron sends or receives in one projection."""
    full = state["projections"][state["projections"]["listed"] == 0]
    return int(np.concatenate([np.diff(state["starts"]), full["senders"], full["receivers"]]).max(initial=1))


def _tiles(p: Tiled, earlier: LayerSpec, later: LayerSpec) -> Units:
    """Return, for each unit of the later layer, the units of the earlier one that it joins. No seed changes them."""
    side, later_side, size = (
        math.isqrt(earlier.sub_pools),
        math.isqrt(later.sub_pools),
        earlier.size // earlier.sub_pools,
    )
    corners = ((2 * np.arange(later_side) + 1) * side // later_side - p.window) // 2
    lines = (corners[:, None] + np.arange(p.window)) % side
    pools = (lines[:, None, :, None] * side + lines[None, :, None, :]).reshape(later.sub_pools, -1)
    firsts = (pools * size).astype(np.int32).repeat(later.size // later.sub_pools, axis=0)
    # Choosing among ready-made samples is far quicker than drawing one for each neuron and pool.
    generator = np.random.default_rng([earlier.size, later.size])
    units = np.tile(np.arange(size, dtype=np.int32), (READY_MADE_SAMPLES, 1))
    samples = generator.permuted(units, axis=1)[:, : p.taken]
    earlier_units: Units = firsts[:, :, None] + samples[generator.integers(READY_MADE_SAMPLES, size=firsts.shape)]
    return earlier_units.reshape(later.size, -1)


def stable_order(units: Units) -> npt.NDArray[np.intp]:
    """Argsort the units as 16-bit keys, which NumPy sorts by radix."""
    return np.argsort(units.astype(np.uint16), kind="stable")


def _starts(units: Units, size: int) -> Units:
    return np.cumsum([0, *np.bincount(units, minlength=size)], dtype=np.int32)
