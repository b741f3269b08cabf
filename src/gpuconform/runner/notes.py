"""Lines that tests add to the end of a run's output, under a topic of their choice."""

from collections import defaultdict

import pytest

PROPERTY = "gpuconform-note"


def add_note(item: pytest.Item, topic: str, line: str, key: str | None = None) -> None:
    """Add a line, which travels with the test's reports. Of lines with the same text or `key`, one is shown."""
    item.user_properties.append((PROPERTY, (topic, key or line, line)))


def print_notes(terminal: pytest.TerminalReporter) -> None:
    topics: dict[str, dict[str, str]] = defaultdict(dict)
    for report in (report for group in terminal.stats.values() for report in group):
        for topic, key, line in (note for name, note in getattr(report, "user_properties", ()) if name == PROPERTY):
            topics[topic][key] = line
    for topic, lines in sorted(topics.items()):
        terminal.write_sep("=", topic)
        terminal.write_line("\n".join(lines.values()))
