"""Naming a subject that has changed torch's global settings."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from gpuconform.core.finding import TORCH_CHANGED, Finding
from gpuconform.operators.subjects import Subject
from gpuconform.runner.evidence import evidence_of


@contextmanager
def naming_changes(item: pytest.Item) -> Iterator[None]:
    """Adds a remark to a test of such a subject, however the test ends."""
    try:
        yield
    finally:
        subject = getattr(item, "funcargs", {}).get("subject")
        if isinstance(subject, Subject) and subject.torch_changes:
            changes = subject.torch_changes.items()
            settings = ", ".join(name if value is None else f"{name} = {value}" for name, value in changes)
            text = f"{subject.operator} {subject.id} sets {settings}; that holds for its own calls only"
            evidence_of(item).findings.append(Finding(TORCH_CHANGED + text, remark=True))
