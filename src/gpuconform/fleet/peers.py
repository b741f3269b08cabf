"""How a node differs from its peers in what it has and what it runs on."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from gpuconform.core.outcomes import ExitCode
from gpuconform.fleet.findings import FleetFinding
from gpuconform.fleet.members import Member

Setup = tuple[tuple[str, str], ...]


def settle_duplicates(members: Sequence[Member]) -> list[FleetFinding]:
    """Leaves each device one vote, that of its latest run."""
    latest: dict[tuple[str, ...], Member] = {}
    findings = []
    for member in sorted(members, key=lambda member: member.run.started, reverse=True):
        voter = latest.setdefault(member.card, member)
        if voter is member:
            continue
        member.votes = False
        if voter.node == member.node:
            message = f"also in {voter.path}; both runs are judged, and that one alone votes"
            findings.append(member.finding("peers", ExitCode.CONFORMS, message))
        else:
            message = f"the same GPU is in {voter.path}, as {voter.node}'s: a copied file, or a card that was moved"
            findings.append(member.finding("peers", ExitCode.NOT_JUDGED, message))
    return findings


def by_kind(members: Iterable[Member]) -> dict[str, dict[Setup, list[Member]]]:
    """By model, and then by setup with the commonest first."""
    models: dict[str, dict[Setup, list[Member]]] = defaultdict(lambda: defaultdict(list))
    for member in members:
        models[member.model][tuple(sorted(member.setup.items()))].append(member)
    return {
        model: dict(sorted(kinds.items(), key=lambda kind: -voters(kind[1]))) for model, kinds in sorted(models.items())
    }


def voters(members: Iterable[Member]) -> int:
    return sum(member.votes for member in members)


def odd_setups(models: Mapping[str, Mapping[Setup, Sequence[Member]]]) -> Iterator[FleetFinding]:
    for model, kinds in models.items():
        usual, *others = kinds
        most = f"{voters(kinds[usual]):,} of {sum(map(voters, kinds.values())):,} {model}"
        for setup in others:
            message = f"{_difference(setup, usual)} on {most}, so it is not compared with them"
            for node, member in {member.node: member for member in kinds[setup]}.items():
                yield FleetFinding("stack", ExitCode.NOT_JUDGED, node, message, path=str(member.path))
    firsts = {model: next(iter(kinds.values()))[0] for model, kinds in models.items()}
    stacks = {model: tuple(member.stack_without_vulkan.items()) for model, member in firsts.items()}
    for model in list(stacks)[1:]:
        if difference := _difference(stacks[model], stacks[first := next(iter(stacks))]):
            yield FleetFinding("stack", ExitCode.CONFORMS, None, f"{model} has {difference} on {first}")


def _difference(setup: Setup, usual: Setup) -> str:
    ours, theirs = dict(setup), dict(usual)
    names = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    sides = (", ".join(f"{name} {side.get(name, 'absent')}" for name in names) for side in (ours, theirs))
    return ", against ".join(sides) if names else ""


def too_few_gpus(members: Iterable[Member], promised: Mapping[str, int]) -> Iterator[FleetFinding]:
    """Against what a scheduler has `promised` of a node, or else against the other nodes."""
    by_model: dict[str, dict[str, set[object]]] = defaultdict(lambda: defaultdict(set))
    by_back_end: dict[str, dict[str, set[object]]] = {}
    with_mig = set()
    for member in members:
        device, back_ends = member.summary.device, by_back_end.setdefault(member.node, defaultdict(set))
        if device.is_gpu:
            by_model[member.model][member.node].add(member.card)
            back_ends[device.kind].add(member.card)
        if device.hardware.mig_profile:
            with_mig.add(member.node)

    def shortfall(node: str, message: str) -> FleetFinding:
        if node in with_mig:
            message += "; it has MIG on, so the rest may be divided otherwise or hidden from CUDA"
            return FleetFinding("gpus", ExitCode.NOT_JUDGED, node, message)
        return FleetFinding("gpus", ExitCode.UNFIT, node, message, drain=True)

    counts = {node: len(cards.get("cuda") or cards.get("vulkan", ())) for node, cards in by_back_end.items()}
    with_gpus = sum(map(bool, counts.values()))
    for node, count in counts.items():
        if count < promised.get(node, 0):
            yield shortfall(node, f"has results of {count} GPUs, where Slurm lists {promised[node]}")
        elif with_gpus and not count:
            message = f"judged no GPU, only its CPU, where {with_gpus:,} of {len(counts):,} nodes judged GPUs"
            # Where most have none, it may be a fleet of CPUs with a few GPUs.
            most = 2 * with_gpus >= len(counts)
            yield shortfall(node, message) if most else FleetFinding("gpus", ExitCode.NOT_JUDGED, node, message)
    for model, nodes in by_model.items():
        usual, peers = _commonest(map(len, nodes.values()))
        for node, found in nodes.items():
            if len(found) < usual and node not in promised:
                most_have = f"{peers:,} of {len(nodes):,} nodes have {usual}"
                yield shortfall(node, f"has results of {len(found)} {model}, where {most_have}")


def _commonest(numbers: Iterable[int]) -> tuple[int, int]:
    """And how often it occurs. The larger wins a tie."""
    return max(Counter(numbers).items(), key=lambda item: item[::-1])
