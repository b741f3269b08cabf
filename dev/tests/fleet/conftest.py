"""Fixtures that save the runs of a fleet, and merge them."""

import pydantic
import pytest

from gpuconform.fleet.merging import merge
from gpuconform.results.record import RunRecord

RECORD = pydantic.TypeAdapter(RunRecord)


@pytest.fixture
def save(tmp_path):
    def save(*runs, folder=None):
        for run in runs:
            (place := tmp_path / (folder or run.host)).mkdir(parents=True, exist_ok=True)
            (place / "results.json").write_bytes(RECORD.dump_json(run))
        return place / "results.json"

    return save


@pytest.fixture
def merged(tmp_path):
    """Merge the saved runs, and give the exit code, the nodes to drain, and each finding's node and topic."""

    def merged(*expected, **more):
        fleet = merge([tmp_path], expected, **more)
        return fleet.exit_code, list(fleet.drain), sorted((f.node or "", f.topic) for f in fleet.findings)

    return merged
