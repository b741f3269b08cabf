"""A network's starting state, made once on the host and then copied to every device."""

import functools
import math
from typing import Any

import numpy as np
import numpy.typing as npt

from gpuconform.workloads.spiking.engines import Buffer, State
from gpuconform.workloads.spiking.index_lists import Pairs, index_lists, pairs_of, stable_order
from gpuconform.workloads.spiking.model.neuron import REST
from gpuconform.workloads.spiking.model.state import FIXED_ONE, INPUT, TARGET
from gpuconform.workloads.spiking.network import Inhibition, LayerSpec, Network, ProjectionSpec
from gpuconform.workloads.spiking.schedule import TRIAL_CYCLES, model_program

f32 = np.float32
FloatArray = npt.NDArray[np.float32]

STRUCTURAL_RANGE = (f32(0.2), f32(0.8))


def initial_state(network: Network, seed: int) -> State:
    """Build every buffer of model/state.py, with weights drawn from the seed."""
    receivers = [network.layer(p.receiver).size for p in network.projections]
    slots = [size * (p.delay + 1) for size, p in zip(receivers, network.projections, strict=True)]
    links = [_links_of(network, layer) for layer in network.layers]
    counts = {
        "clock": 1,
        "volley": 1,
        "layers": len(network.layers),
        "projections": len(network.projections),
        "links": sum(len(run) for runs in links for run in runs),
        "pools": sum(1 + layer.sub_pools for layer in network.layers),
        "g_syn": sum(receivers),
        "rings": sum(slots),
        "raster": network.neuron_count * TRIAL_CYCLES,
    }
    counts |= dict.fromkeys(("pattern", "neurons", "signals", "spiking"), network.neuron_count)
    counts |= dict.fromkeys(("w", "tr", "plasticity", "calcium"), network.synapse_count)
    listed = {position: pairs_of(network, p) for position, p in enumerate(network.projections) if p.listed}
    state = index_lists(list(listed.values()))
    state |= {name: np.zeros(counts[name], of.dtype) for name, of in model_program().buffers.elements if name in counts}

    state["links"][:] = [link for runs in links for run in runs for link in run]
    ends = np.cumsum([0, *(len(run) for runs in links for run in runs)])
    for index, layer in enumerate(network.layers):
        first_incoming, first_outgoing, first_rival, end_of_links = ends[3 * index : 3 * index + 4]
        _fill(state["layers"][index], first_incoming=first_incoming, first_outgoing=first_outgoing)
        _fill(state["layers"][index], first_rival=first_rival, end_of_links=end_of_links)
        _place_layer(state, network, layer)
    for position, p in enumerate(network.projections):
        earlier = [pairs for other, pairs in listed.items() if other < position]
        _fill(
            state["projections"][position],
            receiver=network.index(p.receiver),
            first_sender=network.neurons(p.sender).start,
            senders=network.layer(p.sender).size,
            first_receiver=network.neurons(p.receiver).start,
            receivers=receivers[position],
            listed=position in listed,
            first_start=sum(pairs.senders + pairs.receivers + 2 for pairs in earlier),
            first_entry=sum(len(pairs.sender) for pairs in earlier),
            inhibitory=p.inhibitory,
            scale=conductance_scale(network, p),
            lrate=p.lrate,
            slots=p.delay + 1,
            first_synapse=network.synapses(position).start,
            first_g_syn=sum(receivers[:position]),
            first_slot=sum(slots[:position]),
        )
    _draw_weights(state, network, listed, seed)
    return state


def conductance_scale(network: Network, p: ProjectionSpec) -> np.float32:
    """Return the factor that makes a receiver's expected input independent of the sender's size and activity."""
    sender = network.layer(p.sender)
    per_receiver = math.prod(network.matrix_shape(p)) / network.layer(p.receiver).size

    def active(neurons: float) -> int:
        return max(math.floor(float(f32(sender.nominal) * f32(neurons)) + 0.5), 1)

    expected = active(sender.size)
    if per_receiver != sender.size:
        expected = min(active(per_receiver) + 2, max(math.floor(per_receiver), 1), expected)
    peers = [q for q in network.projections if (q.receiver, q.inhibitory) == (p.receiver, p.inhibitory)]
    total = sum((f32(q.relative) for q in peers), start=f32(0))
    return f32(p.absolute) * f32(p.relative) * (f32(1) / f32(expected)) / total


def contrast(linear: FloatArray) -> FloatArray:
    """Apply `model.arithmetic.contrast` to a whole array on the host."""
    linear = np.clip(linear, f32(0), f32(1))
    with np.errstate(divide="ignore", over="ignore"):
        q = (1 - linear) / linear
        return np.asarray(2 * (1 / (1 + q * q * q * q * q * q)), f32)


def inverse_contrast(factor: FloatArray) -> FloatArray:
    half = np.clip(f32(0.5) * factor, f32(0), f32(1))
    with np.errstate(divide="ignore"):
        return np.asarray(1 / (1 + ((1 - half) / half) ** (f32(1) / f32(6))), f32)


def matrix(network: Network, synapses: Buffer, position: int) -> Buffer:
    """View one projection's part of a per-synapse buffer as [senders, receivers], or as one row if it is listed."""
    return synapses[network.synapses(position)].reshape(network.matrix_shape(network.projections[position]))


def receiver_means(values: FloatArray, pairs: Pairs | None) -> FloatArray:
    """Average a `matrix` over each receiver's synapses, broadcastable to it. A listed projection needs `pairs`."""
    if pairs is None:
        return np.asarray(values.mean(axis=0), f32)
    means = np.bincount(pairs.receiver, values[0]) / np.maximum(np.bincount(pairs.receiver), 1)
    return np.asarray(means, f32)[pairs.receiver]


def _fill(records: Any, **fields: object) -> None:
    for name, value in fields.items():
        records[name] = value


def _links_of(network: Network, layer: LayerSpec) -> tuple[list[int], list[int], list[int]]:
    """Return the indexes of a layer's incoming projections, outgoing projections and rival layers."""
    return (
        [position for position, p in enumerate(network.projections) if p.receiver == layer.name],
        [position for position, p in enumerate(network.projections) if p.sender == layer.name],
        [network.index(rival) for rival in layer.rivals],
    )


def _place_layer(state: State, network: Network, layer: LayerSpec) -> None:
    index, neurons = network.index(layer.name), network.neurons(layer.name)
    default_clamp_ge, default_gain = (1.5, 0.9) if layer.kind == INPUT else (0.8, 1.0)
    clamp_ge = default_clamp_ge if layer.clamp_ge is None else layer.clamp_ge
    record = state["layers"][index]
    _fill(record, kind=layer.kind, first_neuron=neurons.start, size=layer.size, clamp_ge=clamp_ge, rl_on=layer.rl_on)

    def place_pools(pools: Any, size: int, inhibition: Inhibition) -> None:
        gain = default_gain if inhibition.gain is None else inhibition.gain
        _fill(pools, layer=index, size=size, unit=f32(FIXED_ONE) / f32(size))
        _fill(pools, on=inhibition.on, gain=gain, feedback=inhibition.feedback)

    place_pools(state["pools"][index], layer.size, layer.inhibition)
    _fill(state["neurons"][neurons], layer=index, pool=index, v=REST, vd=REST, isi=-1, isi_avg=-1, rl=1)
    if layer.sub_pools:
        first = len(network.layers) + sum(earlier.sub_pools for earlier in network.layers[:index])
        size = layer.size // layer.sub_pools
        place_pools(state["pools"][first : first + layer.sub_pools], size, layer.sub_pool_inhibition)
        state["neurons"]["pool"][neurons] = first + np.arange(layer.size) // size


def _draw_weights(state: State, network: Network, listed: dict[int, Pairs], seed: int) -> None:
    generator_of = functools.cache(lambda copy: np.random.default_rng(seed + copy))
    fields = (state["w"], state["plasticity"]["lw"], state["plasticity"]["sw"])
    for position, p in enumerate(network.projections):
        shape, into_target = network.matrix_shape(p), network.layer(p.receiver).kind == TARGET
        offset: Buffer = (2 * generator_of(network.copy_of(p.sender)).random(shape, f32) - 1) * f32(p.spread)
        w = f32(p.mean) + offset
        sw = np.clip(f32(p.mean) + f32(0 if into_target else p.structural_share) * offset, *STRUCTURAL_RANGE)
        lw = inverse_contrast(w / sw)
        pairs = listed.get(position)
        has_many_inputs = np.bincount(pairs.receiver)[pairs.receiver] > 1 if pairs else np.array(shape[0] > 1)
        if not (p.inhibitory or into_target):
            centred = np.clip(sw + (f32(p.mean) - receiver_means(sw, pairs)), *STRUCTURAL_RANGE)
            sw = np.where(has_many_inputs, centred, sw)
            w = np.where(has_many_inputs, sw * contrast(lw), w)
        for field, values in zip(fields, (w, lw, sw), strict=True):
            matrix(network, field, position)[:] = values

    for back, p in enumerate(network.projections):
        mirrors = [i for i, q in enumerate(network.projections) if (q.sender, q.receiver) == (p.receiver, p.sender)]
        if mirrors and network.index(p.sender) > network.index(p.receiver):
            _mirror(fields, network, listed, mirrors[0], back)


def _mirror(fields: tuple[Buffer, ...], network: Network, listed: dict[int, Pairs], forward: int, back: int) -> None:
    """Copy each weight of projection `forward` to the synapse of `back` that joins the same neurons, if any."""
    if forward not in listed and back not in listed:
        for field in fields:
            matrix(network, field, back)[:] = matrix(network, field, forward).T
        return
    forward_pairs, back_pairs = (
        listed.get(one) or pairs_of(network, network.projections[one]) for one in (forward, back)
    )
    mirrored_keys = forward_pairs.receiver.astype(np.int64) * forward_pairs.senders + forward_pairs.sender
    keys = back_pairs.sender.astype(np.int64) * back_pairs.receivers + back_pairs.receiver
    order = stable_order(forward_pairs.receiver)
    source = order[np.minimum(np.searchsorted(mirrored_keys[order], keys), len(order) - 1)]
    found = mirrored_keys[source] == keys
    for field in fields:
        np.copyto(field[network.synapses(back)], field[network.synapses(forward)][source], where=found)
