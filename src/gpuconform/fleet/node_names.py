"""Matching the names that users and hosts give to one node."""

from collections import defaultdict
from collections.abc import Iterable

from gpuconform.core.outcomes import FatalError, escaped


class NodeNames:
    """Two names are one node's if they differ only in letter case, or by a domain that one of them lacks."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_host: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self._by_host[_labels(name)[0]].append(name)

    def aliases(self, name: str) -> list[str]:
        labels = _labels(name)
        candidates = self._by_host.get(labels[0], ())
        return [other for other in candidates if all(map(str.__eq__, labels, _labels(other)))]

    def spelling_of(self, name: str) -> str:
        """Spell a name as these names do, if they have it. Raises FatalError if it could be either of two nodes."""
        if name in (aliases := self.aliases(name)) or not aliases:
            return name
        longest = max(aliases, key=len)
        if others := set(aliases) - set(self.aliases(longest)):
            raise FatalError(escaped(f"the node {name} could be {longest} or {min(others)}; name it in full"))
        return aliases[0]


def _labels(name: str) -> list[str]:
    return name.casefold().rstrip(".").split(".")
