"""Saving a simulation between two trials, and resuming it on any engine.

The file is a ZIP archive of `header.json` and the raw bytes of each buffer that changes. The wiring is not in it but
made anew from the network, because the translated code checks no index.
"""

import hashlib
import io
import json
import zipfile
from pathlib import Path

import numpy as np

from gpuconform.core.files import write_atomically
from gpuconform.core.outcomes import FatalError, escaped
from gpuconform.workloads.spiking.construction import initial_state
from gpuconform.workloads.spiking.engines import EngineFactory
from gpuconform.workloads.spiking.network import Network
from gpuconform.workloads.spiking.schedule import TRIAL_CYCLES, model_program
from gpuconform.workloads.spiking.simulation import Simulation

FORMAT, VERSION = "gpuconform spiking snapshot", 1
HEADER, MAX_HEADER_BYTES = "header.json", 4096
INDEXES = (("neurons", "layer"), ("neurons", "pool"), ("pools", "layer"))


def save(simulation: Simulation, path: Path) -> None:
    if simulation.engine.read("clock")["cycle"][0] % TRIAL_CYCLES:
        raise ValueError("a simulation is saved between two trials, not during one")
    header = {"format": FORMAT, "version": VERSION, "network": _digest(simulation.network)}
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(HEADER, json.dumps(header | {"learning_trials": simulation.learning_trials}))
        for name in _mutable_buffers():
            archive.writestr(name, simulation.engine.read(name).tobytes())
        archive.writestr("goal", simulation.adaptation.goal.tobytes())
        archive.writestr("average", simulation.adaptation.average.tobytes())
    write_atomically(path, content.getvalue())


def resume(path: Path, network: Network, engine: EngineFactory) -> Simulation:
    try:
        with zipfile.ZipFile(path) as archive:
            return _resume(archive, network, engine)
    except (OSError, _InvalidSnapshot) as error:
        problem = getattr(error, "strerror", None) or str(error)
    except (zipfile.BadZipFile, EOFError, NotImplementedError) as error:
        problem = f"it is cut short, damaged or no snapshot ({error})"
    raise FatalError(escaped(f"cannot resume from {path}: {problem}"))


class _InvalidSnapshot(Exception):
    pass


def _resume(archive: zipfile.ZipFile, network: Network, engine: EngineFactory) -> Simulation:
    learning_trials, fresh = _read_header(archive, network), initial_state(network, seed=0)

    def read(name: str, dtype: np.dtype[np.generic], count: int) -> np.ndarray:
        if len(content := _member(archive, name, dtype.itemsize * count)) != dtype.itemsize * count:
            raise _InvalidSnapshot(f"its {name} is too short")
        return np.frombuffer(content, dtype).copy()

    saved = {name: read(name, fresh[name].dtype, len(fresh[name])) for name in _mutable_buffers()}
    if saved["clock"]["t"][0] < 0 or any((saved[name][field] != fresh[name][field]).any() for name, field in INDEXES):
        raise _InvalidSnapshot("its clock or its indexes are out of range")
    goal, average = (read(name, np.dtype(np.float32), network.neuron_count) for name in ("goal", "average"))
    simulation = Simulation(network, engine, state=fresh | saved)
    simulation.adaptation.goal, simulation.adaptation.average = goal, average
    simulation.learning_trials = learning_trials
    return simulation


def _read_header(archive: zipfile.ZipFile, network: Network) -> int:
    try:
        header = json.loads(_member(archive, HEADER, MAX_HEADER_BYTES))
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise _InvalidSnapshot("it is no snapshot")
    if header.get("version") != VERSION:
        raise _InvalidSnapshot(
            f"it has format version {header.get('version')!r}, and this release reads version {VERSION}"
        )
    if header.get("network") != _digest(network):
        raise _InvalidSnapshot(f"it is of another network than {network.id}, or of another release of the model")
    if type(trials := header.get("learning_trials")) is not int or trials < 0:
        raise _InvalidSnapshot("it has no count of learning trials")
    return trials


def _member(archive: zipfile.ZipFile, name: str, max_bytes: int) -> bytes:
    if name not in archive.namelist():
        raise _InvalidSnapshot(f"it holds no {name}, so it is no snapshot")
    member = archive.getinfo(name)
    if member.compress_type != zipfile.ZIP_STORED or member.flag_bits & 1 or member.file_size > max_bytes:
        raise _InvalidSnapshot(f"its {name} is compressed, encrypted or longer than {max_bytes:,} bytes")
    return archive.read(member)


def _mutable_buffers() -> list[str]:
    program = model_program()
    return sorted({"pattern", *(name for stage in program.stages for name in program.buffers_written_by(stage))})


def _digest(network: Network) -> str:
    """Hash the network's description and the buffers' layout, which a snapshot must share with its reader."""
    layout = [(name, of.dtype.descr) for name, of in model_program().buffers.elements]
    return hashlib.sha256(repr((network, layout)).encode()).hexdigest()
