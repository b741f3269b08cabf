"""Calling Slurm's commands, each with a time limit and without a shell."""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass

from gpuconform.core.outcomes import FatalError, escaped
from gpuconform.device.processes import ProcessHung, run_captured

PROGRAMS = ("sinfo", "sbatch", "squeue", "scancel", "scontrol")
COMMAND_LIMIT_S = 60
# These environment variables would filter what we are shown or cancel, or make a submission block or multiply.
_DROPPED_VARIABLES = ("SINFO_", "SQUEUE_", "SCANCEL_", "SBATCH_WAIT", "SBATCH_ARRAY_INX")
# A star marks a node that does not respond.
_OUT_OF_SERVICE = re.compile(r"down|drain|fail|inval|unknown|future|\*")


class SlurmError(FatalError):
    """A command failed or gave no answer."""


@dataclass(frozen=True)
class Node:
    name: str
    partition: str
    state: str
    gpus: int

    @property
    def in_service(self) -> bool:
        return not _OUT_OF_SERVICE.search(self.state.replace("powered_down", "").replace("powering_down", ""))


def require_slurm() -> None:
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        raise FatalError(
            f"`fleet run` needs Slurm, and the PATH lacks {', '.join(missing)}. Run it on a login node; or run "
            "`gpuconform run --gpus=all --out=DIR` on each node by other means, and then `gpuconform fleet merge`"
        )


def list_nodes(partition: str | None) -> dict[str, Node]:
    """List the nodes by name. One in several partitions gets the default partition, or else its first."""
    which = [f"--partition={partition}"] if partition else ["--all"]
    nodes: dict[str, Node] = {}
    for line in _call("sinfo", "--noheader", "--Node", "--format=%N|%P|%T|%G", *which).splitlines():
        if len(fields := line.strip().split("|", 3)) == 4 and (fields[0] not in nodes or fields[1].endswith("*")):
            nodes[fields[0]] = Node(fields[0], fields[1].rstrip("*"), fields[2].lower(), gpus_in(fields[3]))
    return nodes


def gpus_in(gres: str) -> int:
    """Count the GPUs in generic resources such as `gpu:h100:8(S:0-1),shard:32`."""
    resources = (resource.split(":") for resource in re.sub(r"\([^)]*\)", "", gres).split(","))
    return sum(int(parts[-1]) if parts[-1].isdecimal() else 1 for parts in resources if parts[0] == "gpu")


def submit(options: Sequence[str], script: str) -> str:
    """Submit a job, and return its id."""
    answer = _call("sbatch", "--parsable", *options, script=script)
    if not (match := re.search(r"^([0-9]+)(;.*)?$", answer, re.MULTILINE)):
        raise SlurmError(escaped(f"sbatch gave no job id: {answer[:200]}"))
    return match[1]


def job_states(name: str) -> dict[str, tuple[str, str]]:
    """Map the id of each job with this name to its state and reason. Slurm forgets a job some minutes after its end."""
    lines = _call("squeue", "--noheader", "--all", "--states=all", f"--name={name}", "--format=%i|%T|%r").splitlines()
    return {fields[0]: (fields[1], fields[2]) for line in lines if len(fields := line.strip().split("|", 2)) == 3}


def exit_of(job: str) -> tuple[int, int] | None:
    """Return a job's exit code and signal, if Slurm still knows."""
    try:
        match = re.search(r"\bExitCode=([0-9]+):([0-9]+)", _call("scontrol", "--oneliner", "show", "job", job))
    except SlurmError:
        return None
    return (int(match[1]), int(match[2])) if match else None


def cancel(name: str, jobs: Sequence[str] = ()) -> None:
    """Cancel this user's jobs of that name: all of them, or those among `jobs`."""
    _call("scancel", "--quiet", f"--user={os.getuid()}", f"--name={name}", *jobs)


def _call(*command: str, script: str = "") -> str:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_DROPPED_VARIABLES)}
    try:
        done = run_captured(command, environment, script, COMMAND_LIMIT_S)
    except ProcessHung:
        raise SlurmError(f"{command[0]} gave no answer in {COMMAND_LIMIT_S} s") from None
    except OSError as error:
        raise SlurmError(f"{command[0]} cannot be started: {error.strerror}") from error
    if done.status:
        said = "; ".join(done.stderr.strip().splitlines())
        raise SlurmError(escaped(f"{command[0]} failed: {said[:500]}"))
    return done.stdout
