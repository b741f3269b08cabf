"""Lists and names of nodes. Slurm's hostlists are read without it, since results are often merged elsewhere."""

import csv
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpuconform.core.outcomes import FatalError, escaped
from gpuconform.core.reading import read_bytes

MAX_NODES = 100_000
# A shell, a path and scontrol all take such a name for one plain word.
PLAIN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,252}")
HEADINGS = ("nodelist", "nodename", "hostnames", "hostname", "node", "host", "name", "nodes", "hosts")
"""The headings of a column of nodes, in order of preference: in sinfo's tables, NODES is a count."""

_FILE_NAME = re.compile(
    r".*/.*|[^\s,]*(\.(txt|csv|tsv|dat|log|out|list|lst|conf|cfg|ini|json|ya?ml|xlsx?)|hosts|nodes"
    r"|(host|node|machine)[_-]?(file|list))",
    re.IGNORECASE,
)
_ITEM = re.compile(r"(?:\[[^\[\]]*\]|[^,\s])+")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_TABLE_HINT = "A table needs a first line that heads its column of nodes with NODELIST or node"


def nodes_in(given: str) -> list[str]:
    """Expand a hostlist, or the file that it names, which holds hostlists or a table, and `#` comments."""
    try:
        is_file = bool(_FILE_NAME.fullmatch(given)) or Path(given).is_file()
    except OSError:
        is_file = False
    if not is_file and "\n" not in given:
        return expand(given)
    # An argument of several lines is a command's output, as in --expect="$(sinfo -o %N)".
    text = read_bytes(Path(given)).decode("utf-8-sig", errors="replace") if is_file else given
    lines = {number: line.partition("#")[0] for number, line in enumerate(text.splitlines(), 1)}
    try:
        if "\0" in text:
            raise FatalError("not text in UTF-8; save it as that, and not as UTF-16 or a workbook")
        return expand(" ".join(_hostlists({number: line for number, line in lines.items() if line.strip(' \t,;"')})))
    except (FatalError, csv.Error) as error:
        raise FatalError(f"{escaped(given) if is_file else 'the list of nodes'}: {error}") from error


def _hostlists(lines: dict[int, str]) -> Iterator[str]:
    """Yield the column of nodes if the first line is a header, and otherwise all lines."""
    first = next(iter(lines.values()), "")
    separator = next((mark for mark in "\t;|," if mark in first.strip()), None)

    def cells(line: str, max_splits: int = -1) -> list[str]:
        split = next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if separator else None
        return [cell.strip().strip('"') for cell in split or line.split(maxsplit=max_splits)]

    header = [re.sub(r"[ _]", "", cell.casefold()) for cell in cells(first)]
    column = next((header.index(heading) for heading in HEADINGS if heading in header), None)
    if column is None:
        lines = {number: re.sub(r'[;"]', " ", line) for number, line in lines.items()}
        _require_no_table(lines)
        yield from lines.values()
        return
    for number, line in itertools.islice(lines.items(), 1, None):
        if len(row := cells(line, len(header) - 1)) != len(header):
            raise FatalError(f"line {number} has {len(row)} columns, and the header {len(header)}; # starts a comment")
        if row[column].casefold().rstrip(":") in ("total", "grand total", "sum"):
            raise FatalError(f"line {number} looks like a total, '{row[column]}', and not a node; put # before it")
        # The output of several commands, joined, repeats the header.
        if line != first:
            yield row[column]


def _require_no_table(lines: dict[int, str]) -> None:
    """Refuse a table with no header, whose title, states or partitions would be drained as nodes with no results."""
    rows = {number: _ITEM.findall(line) for number, line in lines.items()}
    for number, row in rows.items():
        if heading := next((item for item in row if item.casefold() in HEADINGS), None):
            raise FatalError(f"line {number} has the heading '{heading}'; put # before any lines above the header")
    for item, count in Counter(item for row in rows.values() for item in set(row[1:])).most_common(1):
        if count > 1:
            raise FatalError(f"'{escaped(item[:80])}' is on {count:,} lines, as in a column. {_TABLE_HINT}")


def expand(hostlist: str) -> list[str]:
    """List the nodes of a hostlist: `a[01-02,7],b` is a01, a02, a7 and b."""
    nodes: list[str] = []
    for item in _ITEM.findall(hostlist):
        if item.isdecimal():
            raise _syntax_error(item, f"a number is no node; ranges are written as gpu[01,08]. {_TABLE_HINT}")
        parts = re.split(r"\[([^\[\]]*)\]", item)
        choices = [_numbers(part, item) if index % 2 else [part] for index, part in enumerate(parts)]
        for pieces in itertools.product(*choices):
            nodes.append("".join(pieces))
            if not PLAIN_NAME.fullmatch(nodes[-1]):
                raise _syntax_error(
                    item, "a node's name has letters, digits and '_.-', and ranges are written as [01-08,12]"
                )
            _check_count(len(nodes), item)
    if not nodes:
        raise FatalError("the node list is empty")
    return list(dict.fromkeys(nodes))


def _numbers(ranges: str, item: str) -> list[str]:
    numbers: list[str] = []
    for text in ranges.split(","):
        if not (match := _RANGE.fullmatch(text)) or int(match[2] or match[1]) < int(match[1]):
            raise _syntax_error(item, "a range is a number, or two in rising order such as 01-08")
        first, last = int(match[1]), int(match[2] or match[1])
        _check_count(len(numbers) + last - first + 1, item)
        numbers += (str(number).zfill(len(match[1])) for number in range(first, last + 1))
    return numbers


def _check_count(count: int, item: str) -> None:
    if count > MAX_NODES:
        raise _syntax_error(item, f"more than the limit of {MAX_NODES:,} nodes")


def _syntax_error(item: str, why: str) -> FatalError:
    return FatalError(f"node list, at '{escaped(item[:80])}': {why}")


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
