"""Descriptions of networks, and the standard ones.

A snapshot identifies its network by `repr`, so renaming a class or a field here makes saved snapshots unreadable.
"""

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from gpuconform.workloads.spiking.model.state import HIDDEN, INPUT, TARGET

MAX_RIVALS = 4
MAX_SYNAPSES = 2**31 - 1
MAX_LISTED_UNITS = 2**16

Pattern = npt.NDArray[np.float32]


@dataclass(frozen=True)
class Inhibition:
    """The inhibition within a pool of neurons. `gain` defaults to 0.9 in an input layer and to 1 elsewhere."""

    on: bool = True
    gain: float | None = None
    feedback: float = 1.0


@dataclass(frozen=True)
class LayerSpec:
    """A layer of `size` neurons, in `sub_pools` equal pools if that is not 0.

    `nominal` is the expected fraction of active neurons. `clamp_ge` is the excitation of a neuron that is clamped to 1,
    by default 1.5 in an input layer and 0.8 elsewhere. `rl_on` scales each neuron's learning rate by its activity.
    The layer is inhibited at least as much as each of the layers named in `rivals`.
    """

    name: str
    kind: int
    size: int
    sub_pools: int = 0
    nominal: float = 0.1
    clamp_ge: float | None = None
    inhibition: Inhibition = Inhibition()
    sub_pool_inhibition: Inhibition = Inhibition(on=False)
    rl_on: bool = True
    rivals: tuple[str, ...] = ()


@dataclass(frozen=True)
class ProjectionSpec:
    """The synapses from one layer to another, by default between all pairs of neurons.

    `absolute` scales its conductance, and `relative` weighs it against the receiver's other projections. `delay` is in
    cycles. Weights start uniform within `spread` of `mean`, and `structural_share` of that offset goes into the slowly
    adapting structural weight.
    """

    sender: str
    receiver: str
    one_to_one: bool = False
    inhibitory: bool = False
    absolute: float = 1.0
    relative: float = 1.0
    delay: int = 2
    lrate: float = 0.04
    mean: float = 0.5
    spread: float = 0.25
    structural_share: float = 0.5

    @property
    def listed(self) -> bool:
        """Whether the projection needs index lists, because it does not join all pairs."""
        return self.one_to_one or isinstance(self, Tiled)


@dataclass(frozen=True)
class Tiled(ProjectionSpec):
    """A sparse, topographic projection between layers whose sub-pools lie on square grids that wrap around.

    Each neuron of the later layer is joined to `taken` neurons in each of the `window` × `window` nearest pools of the
    earlier one, whichever of the two sends. A projection back with the same numbers therefore mirrors the one forward.
    """

    window: int = 1
    taken: int = 1


@dataclass(frozen=True)
class Network:
    """Layers and the projections between them. Neurons and synapses are numbered in that order."""

    id: str
    layers: tuple[LayerSpec, ...]
    projections: tuple[ProjectionSpec, ...]

    def __post_init__(self) -> None:
        # The translated code checks no index, so whatever could take one out of range is refused here.
        if len({layer.name for layer in self.layers}) != len(self.layers):
            raise ValueError(f"network {self.id}: two layers share a name")
        for layer in self.layers:
            if layer.size < 1 or layer.sub_pools < 0 or layer.size % (layer.sub_pools or 1):
                raise ValueError(f"layer {layer.name}: {layer.size} neurons do not make {layer.sub_pools} equal pools")
            if len([self.index(rival) for rival in layer.rivals]) > MAX_RIVALS:
                raise ValueError(f"layer {layer.name}: at most {MAX_RIVALS} rivals")
        for p in self.projections:
            if p.delay < 0 or (p.one_to_one and self.layer(p.sender).size != self.layer(p.receiver).size):
                raise ValueError(f"{p.sender} to {p.receiver}: a negative delay, or one-to-one between unequal layers")
            if p.listed and max(layer.size for layer in self.ends(p)) > MAX_LISTED_UNITS:
                raise ValueError(f"{p.sender} to {p.receiver}: index lists hold layers of up to {MAX_LISTED_UNITS:,}")
            if isinstance(p, Tiled):
                _check_tiling(p, *self.ends(p))
        if self.synapse_count > MAX_SYNAPSES:
            raise ValueError(f"network {self.id}: {self.synapse_count:,} synapses; the limit is {MAX_SYNAPSES:,}")

    @property
    def neuron_count(self) -> int:
        return self._first_neurons[-1]

    @property
    def synapse_count(self) -> int:
        return self._first_synapses[-1]

    def index(self, name: str) -> int:
        if name not in self._indexes:
            raise ValueError(f"network {self.id} has no layer {name!r}")
        return self._indexes[name]

    def layer(self, name: str) -> LayerSpec:
        return self.layers[self.index(name)]

    def ends(self, p: ProjectionSpec) -> tuple[LayerSpec, LayerSpec]:
        """Return a projection's two layers in the network's order, whichever of them sends."""
        earlier, later = sorted((p.sender, p.receiver), key=self.index)
        return self.layer(earlier), self.layer(later)

    def copy_of(self, name: str) -> int:
        """Return the number of the copy that a layer belongs to, which is 0 unless the network is a `SideBySide`."""
        return 0

    def neurons(self, name: str) -> slice:
        return slice(*self._first_neurons[self.index(name) : self.index(name) + 2])

    def matrix_shape(self, p: ProjectionSpec) -> tuple[int, int]:
        """Return the shape in which a projection's synapses are stored: [senders, receivers], or one row if listed."""
        if isinstance(p, Tiled):
            return 1, self.ends(p)[1].size * p.window**2 * p.taken
        return 1 if p.one_to_one else self.layer(p.sender).size, self.layer(p.receiver).size

    def synapses(self, position: int) -> slice:
        return slice(*self._first_synapses[position : position + 2])

    def pattern(self, **by_layer: npt.ArrayLike) -> Pattern:
        """Build an input with a value for each neuron. Layers that are not named get -1, which means no input."""
        pattern = np.full(self.neuron_count, -1, np.float32)
        for name, values in by_layer.items():
            pattern[self.neurons(name)] = values
        return pattern

    def random_patterns(self, count: int, seed: int) -> list[Pattern]:
        """Draw inputs in which an eighth of each input and target layer is on."""
        generator = np.random.default_rng([seed, count])
        visible = [layer for layer in self.layers if layer.kind != HIDDEN]
        return [
            self.pattern(**{layer.name: generator.permutation(layer.size) < layer.size // 8 for layer in visible})
            for _ in range(count)
        ]

    @functools.cached_property
    def _indexes(self) -> dict[str, int]:
        return {layer.name: index for index, layer in enumerate(self.layers)}

    @functools.cached_property
    def _first_neurons(self) -> list[int]:
        return [0, *itertools.accumulate(layer.size for layer in self.layers)]

    @functools.cached_property
    def _first_synapses(self) -> list[int]:
        return [0, *itertools.accumulate(math.prod(self.matrix_shape(p)) for p in self.projections)]


def _check_tiling(p: Tiled, earlier: LayerSpec, later: LayerSpec) -> None:
    name, side = f"{p.sender} to {p.receiver}", math.isqrt(earlier.sub_pools)
    if p.one_to_one or not all(0 < one.sub_pools == math.isqrt(one.sub_pools) ** 2 for one in (earlier, later)):
        raise ValueError(f"{name}: a tiled projection joins square grids of sub-pools, and is not one-to-one")
    if not (1 <= p.window <= side and 1 <= p.taken <= earlier.size // earlier.sub_pools):
        raise ValueError(f"{name}: {earlier.name} has no {p.window} × {p.window} pools of {p.taken} neurons to take")


def bench(units: int) -> Network:
    """Build axon's benchmark: five square layers, fully joined forward, and backward down to the first hidden one."""
    size = math.isqrt(units) ** 2
    plan = {"Input": (INPUT, 0.9), **{f"Hidden{i}": (HIDDEN, 1.05) for i in (1, 2, 3)}, "Output": (TARGET, 0.7)}
    layers = [
        LayerSpec(name, kind, size, nominal=0.08, inhibition=Inhibition(gain=gain))
        for name, (kind, gain) in plan.items()
    ]
    projections = []
    for below, above in itertools.pairwise(layers):
        projections.append(ProjectionSpec(below.name, above.name, lrate=0.1))
        if below.kind != INPUT:
            projections.append(ProjectionSpec(above.name, below.name, relative=0.2, lrate=0.1))
    return Network(f"5x{size}", tuple(layers), tuple(projections))


def pooled(units: int) -> Network:
    """Build a network of what `bench` lacks: sub-pools, rivals, inhibitory and one-to-one projections, other delays."""
    by_pool = Inhibition(gain=1.1)
    layers = (
        LayerSpec("Input", INPUT, units, sub_pools=4, sub_pool_inhibition=Inhibition()),
        LayerSpec("Left", HIDDEN, units, sub_pools=4, sub_pool_inhibition=by_pool, rivals=("Right",)),
        LayerSpec("Right", HIDDEN, 2 * units, 8, inhibition=Inhibition(on=False), sub_pool_inhibition=by_pool),
        # With the usual clamp, its rivals would silence it on some seeds.
        LayerSpec("Output", TARGET, units // 2, clamp_ge=1.5, rivals=("Left", "Right")),
    )
    projections = (
        ProjectionSpec("Input", "Left", delay=0),
        ProjectionSpec("Input", "Right", delay=4),
        ProjectionSpec("Input", "Left", one_to_one=True, inhibitory=True, absolute=0.1),
        ProjectionSpec("Left", "Output", delay=1),
        ProjectionSpec("Right", "Output", delay=3),
        ProjectionSpec("Output", "Right", relative=0.2),
    )
    return Network(f"pooled{units}", layers, projections)
