"""How a node differs from its peers in what it has, what it runs on and what it ran."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from gpuconform.fleet.findings import FleetFinding
from gpuconform.fleet.members import Member
from gpuconform.outcomes import ExitCode, Verdict

Setup = tuple[tuple[str, str], ...]


def settle_duplicates(members: Sequence[Member]) -> list[FleetFinding]:
    """Leaves each device one vote, that of its latest run."""
    latest: dict[tuple[str, ...], Member] = {}
    findings = []
    for member in sorted(members, key=lambda member: member.run.started, reverse=True):
        device = member.summary.device
        voter = latest.setdefault((device.kind, device.uuid) if device.uuid else (member.node, device.id, ""), member)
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
    """Against what a scheduler has `promised` of a node, or else against most nodes with that model."""
    cards: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    totals: dict[str, set[str]] = defaultdict(set)
    for member in members:
        if (device := member.summary.device).is_gpu:
            cards[member.model][member.node].add(device.uuid or device.id)
        totals[member.node].update([device.uuid or device.id] if device.is_cuda else [])
    for node, count in promised.items():
        if 0 < len(totals.get(node, ())) < count:
            message = f"has results of {len(totals[node])} GPUs, where Slurm lists {count}"
            yield FleetFinding("gpus", ExitCode.UNFIT, node, message, drain=True)
    for model, nodes in cards.items():
        usual, peers = _commonest(map(len, nodes.values()))
        for node, found in nodes.items():
            if len(found) < usual and node not in promised:
                message = f"has results of {len(found)} {model}, where {peers:,} of {len(nodes):,} nodes have {usual}"
                yield FleetFinding("gpus", ExitCode.UNFIT, node, message, drain=True)


def too_few_tests(members: Sequence[Member]) -> Iterator[FleetFinding]:
    """Of members of one kind. A run with `-k` conforms on its own, and must not pass for a whole one."""
    tallies = [member.summary.tally.counts for member in members]
    counts = [sum(tally.values()) - tally.get(Verdict.NOT_APPLICABLE, 0) for tally in tallies]
    usual, _ = _commonest(counts)
    for member, count in zip(members, counts, strict=True):
        if count < usual:
            yield member.finding("peers", ExitCode.NOT_JUDGED, f"has {count:,} tests, where its kind has {usual:,}")


def _commonest(numbers: Iterable[int]) -> tuple[int, int]:
    """And how often it occurs. The larger wins a tie."""
    return max(Counter(numbers).items(), key=lambda item: item[::-1])
