"""Grouping devices into kinds, and finding nodes whose GPUs or stack differ from their peers'."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from gpuconform.core.outcomes import ExitCode
from gpuconform.fleet.device_results import DeviceResult
from gpuconform.fleet.findings import FleetFinding

Setup = tuple[tuple[str, str], ...]


def resolve_duplicates(results: Sequence[DeviceResult]) -> list[FleetFinding]:
    """Leave each device one vote, that of its latest run."""
    latest: dict[tuple[str, ...], DeviceResult] = {}
    findings = []
    for result in sorted(results, key=lambda result: result.run.started, reverse=True):
        voter = latest.setdefault(result.card, result)
        if voter is result:
            continue
        result.votes = False
        if voter.node == result.node:
            message = f"also in {voter.path}; both runs are judged, and that one alone votes"
            findings.append(result.finding("peers", ExitCode.CONFORMS, message))
        else:
            message = f"the same GPU is in {voter.path}, as {voter.node}'s: a copied file, or a card that was moved"
            findings.append(result.finding("peers", ExitCode.NOT_JUDGED, message))
    return findings


def group_by_kind(results: Iterable[DeviceResult]) -> dict[str, dict[Setup, list[DeviceResult]]]:
    """Group results by model, and then by setup with the commonest first."""
    models: dict[str, dict[Setup, list[DeviceResult]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        models[result.model][tuple(sorted(result.setup.items()))].append(result)
    return {
        model: dict(sorted(kinds.items(), key=lambda kind: -voters(kind[1]))) for model, kinds in sorted(models.items())
    }


def voters(results: Iterable[DeviceResult]) -> int:
    return sum(result.votes for result in results)


def setup_outliers(models: Mapping[str, Mapping[Setup, Sequence[DeviceResult]]]) -> Iterator[FleetFinding]:
    for model, kinds in models.items():
        usual, *others = kinds
        most = f"{voters(kinds[usual]):,} of {sum(map(voters, kinds.values())):,} {model}"
        for setup in others:
            message = f"{_difference(setup, usual)} on {most}, so it is not compared with them"
            for node, result in {result.node: result for result in kinds[setup]}.items():
                yield FleetFinding("stack", ExitCode.NOT_JUDGED, node, message, path=str(result.path))
    firsts = {model: next(iter(kinds.values()))[0] for model, kinds in models.items()}
    stacks = {model: tuple(result.stack_without_vulkan.items()) for model, result in firsts.items()}
    for model in list(stacks)[1:]:
        if difference := _difference(stacks[model], stacks[first := next(iter(stacks))]):
            yield FleetFinding("stack", ExitCode.CONFORMS, None, f"{model} has {difference} on {first}")


def _difference(setup: Setup, usual: Setup) -> str:
    ours, theirs = dict(setup), dict(usual)
    names = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    sides = (", ".join(f"{name} {side.get(name, 'absent')}" for name in names) for side in (ours, theirs))
    return ", against ".join(sides) if names else ""


def too_few_gpus(results: Iterable[DeviceResult], slurm_gpus: Mapping[str, int]) -> Iterator[FleetFinding]:
    """Find nodes with results of fewer GPUs than Slurm lists for them, or else than most other nodes have."""
    by_model: dict[str, dict[str, set[object]]] = defaultdict(lambda: defaultdict(set))
    by_backend: dict[str, dict[str, set[object]]] = {}
    with_mig = set()
    for result in results:
        device, backends = result.summary.device, by_backend.setdefault(result.node, defaultdict(set))
        if device.is_gpu:
            by_model[result.model][result.node].add(result.card)
            backends[device.kind].add(result.card)
        if device.hardware.mig_profile:
            with_mig.add(result.node)

    def shortfall(node: str, message: str) -> FleetFinding:
        if node in with_mig:
            message += "; it has MIG on, so the rest may be divided otherwise or hidden from CUDA"
            return FleetFinding("gpus", ExitCode.NOT_JUDGED, node, message)
        return FleetFinding("gpus", ExitCode.UNFIT, node, message, drain=True)

    counts = {node: len(cards.get("cuda") or cards.get("vulkan", ())) for node, cards in by_backend.items()}
    with_gpus = sum(map(bool, counts.values()))
    for node, count in counts.items():
        if count < slurm_gpus.get(node, 0):
            yield shortfall(node, f"has results of {count} GPUs, where Slurm lists {slurm_gpus[node]}")
        elif with_gpus and not count:
            message = f"judged no GPU, only its CPU, where {with_gpus:,} of {len(counts):,} nodes judged GPUs"
            # Where most have none, it may be a fleet of CPUs with a few GPUs.
            most = 2 * with_gpus >= len(counts)
            yield shortfall(node, message) if most else FleetFinding("gpus", ExitCode.NOT_JUDGED, node, message)
    for model, nodes in by_model.items():
        usual, peers = _mode(map(len, nodes.values()))
        for node, found in nodes.items():
            if len(found) < usual and node not in slurm_gpus:
                most_have = f"{peers:,} of {len(nodes):,} nodes have {usual}"
                yield shortfall(node, f"has results of {len(found)} {model}, where {most_have}")


def _mode(numbers: Iterable[int]) -> tuple[int, int]:
    """Return the commonest number and how often it occurs. The larger wins a tie."""
    return max(Counter(numbers).items(), key=lambda item: item[::-1])
