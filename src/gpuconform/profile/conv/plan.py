"""What `gpuconform profile conv` times, and in which order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from gpuconform.core.levels import Level
from gpuconform.core.outcomes import FatalError
from gpuconform.device.discovery import Device
from gpuconform.kernels.conv.algorithm import Algorithm
from gpuconform.operators.conv2d.case import ConvCase
from gpuconform.operators.conv2d.layers import checked_cases
from gpuconform.operators.subjects import Subject, registered
from gpuconform.profile.conv import peers
from gpuconform.profile.conv.figures import FAMILIES, Contender, Figures, Profile

FAMILY_BY_PREFIX = {family: family for family in FAMILIES} | {"implicit": "im2col"}


def nets(device: Device) -> dict[str, dict[str, ConvCase]]:
    """The layers of each. None has a bias, which torch adds in a second kernel that would count against cuDNN."""
    found: dict[str, dict[str, ConvCase]] = {}
    for case in checked_cases(device, Level.STANDARD):
        net, _, layer = case.name.partition(".")
        found.setdefault(net, {})[layer] = replace(case, batch=1, bias=False)
    return found


def choices(device: Device) -> dict[str, list[Subject]]:
    """The subjects that each word selects: a family, a name or an id. They are our algorithms, and users'."""
    found: dict[str, list[Subject]] = {}
    for subject in registered("conv", device.kind):
        if isinstance(subject.function, Algorithm) or not subject.built_in:
            for word in dict.fromkeys((_family(subject) or subject.name, subject.name, subject.id)):
                found.setdefault(word, []).append(subject)
    return found


def planned(subjects: Sequence[Subject], chosen_nets: Sequence[str], batches: Sequence[int], device: Device) -> Profile:
    """With no figures yet. Each precision's peers come first, and then its subjects."""
    groups: dict[str, dict[str, Contender]] = {}
    for subject in subjects:
        peer = peers.peer_of(subject, device)
        if subject.id in (peer.id, peers.FORCED):
            raise FatalError(f"subject {subject.id!r} has the id of a peer; rename it")
        precision = peers.precision_of(peer)
        forced = peers.FORCED if device.is_gpu and precision == "fp32" else None
        group = groups.setdefault(precision, {name: Contender(name, precision) for name in (peer.id, forced) if name})
        group[subject.id] = Contender(subject.id, precision, _family(subject), peer.id, forced)
    contenders = [contender for group in groups.values() for contender in group.values()]
    layers = nets(device)
    return Profile(contenders, {net: _first_of_shape(layers[net]) for net in chosen_nets}, sorted(batches))


def time_layers(profile: Profile, device: Device, figures: Callable[[str, ConvCase], Figures]) -> Iterator[str]:
    """Fills the profile's figures, and names each step before it. Layers of one shape share theirs."""
    layers, found = nets(device), profile.figures
    for net, firsts in profile.nets.items():
        for layer, first in firsts.items():
            if layer == first:
                yield f"{net}.{layer}"
            for batch in profile.batches:
                case = replace(layers[net][layer], batch=batch)
                for name in (contender.id for contender in profile.contenders):
                    earlier = found.get((net, first, batch, name))
                    found[net, layer, batch, name] = earlier or figures(name, case)


def _family(subject: Subject) -> str | None:
    if not subject.built_in:
        return None
    return next((family for prefix, family in FAMILY_BY_PREFIX.items() if subject.name.startswith(prefix)), None)


def _first_of_shape(layers: dict[str, ConvCase]) -> dict[str, str]:
    firsts: dict[ConvCase, str] = {}
    return {layer: firsts.setdefault(case, layer) for layer, case in layers.items()}
