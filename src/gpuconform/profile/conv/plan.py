"""The plan of `gpuconform profile conv`: each subject and its peers on each layer and batch size."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from gpuconform.core.levels import Level
from gpuconform.core.outcomes import FatalError
from gpuconform.device.discovery import Device
from gpuconform.kernels.conv.algorithm import ConvAlgorithm
from gpuconform.operators.conv2d.case import ConvCase
from gpuconform.operators.conv2d.layers import checked_cases
from gpuconform.operators.subjects import Subject, registered
from gpuconform.profile.conv import peers
from gpuconform.profile.conv.figures import BEST, FAMILIES, FORCED, Contender, ConvResults, Figures, LayerStep
from gpuconform.profile.conv.presentation import profile_of
from gpuconform.profile.conv.timing import LayerTimer, NotCapturable
from gpuconform.profile.plan import Plan, Profile, Row

FAMILY_BY_PREFIX = {family: family for family in FAMILIES} | {"implicit": "im2col"}
LIMIT_PER_RUN_S = 120


def layers_by_net(device: Device) -> dict[str, dict[str, ConvCase]]:
    """Return the layers without their bias, which torch adds in a second kernel that would count against cuDNN."""
    found: dict[str, dict[str, ConvCase]] = {}
    for case in checked_cases(device, Level.STANDARD):
        net, _, layer = case.name.partition(".")
        found.setdefault(net, {})[layer] = replace(case, batch=1, bias=False)
    return found


def subjects_by_word(device: Device) -> dict[str, list[Subject]]:
    """Return our algorithms and users' subjects under each word that selects them: a family, a name or an id."""
    found: dict[str, list[Subject]] = {}
    for subject in registered("conv", device.kind):
        if (isinstance(subject.function, ConvAlgorithm) and subject.level < Level.DEEP) or not subject.built_in:
            for word in dict.fromkeys((_family(subject) or subject.name, subject.name, subject.id)):
                found.setdefault(word, []).append(subject)
    return found


class ConvPlan(Plan[LayerStep, Figures]):
    """Layers of one shape are timed once. `load` registers the subjects in a worker."""

    fatal_errors = (NotCapturable,)

    def __init__(
        self,
        device: Device,
        subjects: Sequence[Subject],
        nets: Sequence[str],
        batches: Sequence[int],
        runs: int,
        load: Callable[[], object],
    ) -> None:
        self.devices, self.limit_s, self.contenders = [device], LIMIT_PER_RUN_S * runs, _contenders(subjects, device)
        self.peers = [contender.id for contender in self.contenders if not contender.peers]
        self._layers, self._batches, self._runs, self._load = layers_by_net(device), sorted(batches), runs, load
        self._nets = {net: _first_of_each_shape(self._layers[net]) for net in nets}

    def steps(self, device: Device) -> Sequence[LayerStep]:
        return [
            LayerStep(net, layer, batch, contender.id)
            for net, firsts in self._nets.items()
            for layer in dict.fromkeys(firsts.values())
            for batch in self._batches
            for contender in self.contenders
        ]

    def progress(self, step: LayerStep) -> str:
        return f"{step.net}.{step.layer}"

    def start(self, device: Device) -> None:
        peers.autotune()
        self._load()

    def measure(self, step: LayerStep, device: Device) -> Row[Figures]:
        timer, case = LayerTimer(device, self._runs), replace(self._layers[step.net][step.layer], batch=step.batch)
        if step.subject == FORCED:
            return Row(timer.fastest(peers.forced_algorithms(), case))
        subjects = registered("conv", device.kind)
        known = subjects + [peers.peer_of(subject, device) for subject in subjects]
        return Row(timer.figures(next(subject for subject in known if subject.id == step.subject), case))

    def present(self, rows: Mapping[LayerStep, Row[Figures]]) -> Profile:
        return profile_of(ConvResults(self.contenders, self._nets, self._batches, rows), self.devices[0], self._runs)


def _contenders(subjects: Sequence[Subject], device: Device) -> list[Contender]:
    """List each precision's peers, and then its subjects. Only in fp32 can cuDNN's algorithms be forced."""
    groups: dict[str, dict[str, Contender]] = {}
    for subject in subjects:
        peer = peers.peer_of(subject, device)
        if subject.id in (peer.id, FORCED, BEST):
            raise FatalError(f"subject {subject.id!r} has the id of a peer; rename it")
        precision, own = peers.precision_of(peer), {"over_best": peer.id, "over_cudnn": peer.id}
        if device.is_gpu and precision == "fp32":
            own |= {"over_best": BEST, "over_forced": FORCED}
        group = groups.setdefault(precision, {})
        group |= {name: Contender(name, precision) for name in own.values() if name != BEST}
        group[subject.id] = Contender(subject.id, precision, _family(subject), own)
    return [contender for group in groups.values() for contender in group.values()]


def _family(subject: Subject) -> str | None:
    if not subject.built_in:
        return None
    return next((family for prefix, family in FAMILY_BY_PREFIX.items() if subject.name.startswith(prefix)), None)


def _first_of_each_shape(layers: Mapping[str, ConvCase]) -> dict[str, str]:
    firsts: dict[ConvCase, str] = {}
    return {layer: firsts.setdefault(case, layer) for layer, case in layers.items()}
