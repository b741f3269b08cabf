"""The files that `gpuconform fleet` writes: the merged fleet, and the nodes to drain."""

import json
from dataclasses import asdict
from pathlib import Path

from gpuconform.core.files import clear_path, write_bytes
from gpuconform.fleet.findings import FleetReport

FILE_NAME, DRAIN_NAME = "fleet.json", "drain.txt"


def clear_outputs(out: Path) -> None:
    for name in (FILE_NAME, DRAIN_NAME):
        clear_path(out / name)


def write_fleet(out: Path, fleet: FleetReport) -> None:
    write_bytes(out / DRAIN_NAME, "".join(f"{node}\n" for node in fleet.drain).encode())
    write_bytes(out / FILE_NAME, json.dumps(asdict(fleet), indent=1, sort_keys=True).encode() + b"\n")
