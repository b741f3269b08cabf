"""What `fleet run` asks of Slurm for one node."""

import math
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuconform.core.outcomes import FatalError, escaped
from gpuconform.fleet.slurm import Node

LOG_NAME = "slurm.log"
OUR_SBATCH_OPTIONS = (
    *("--array", "--clusters", "--error", "--job-name", "--nodefile", "--nodelist", "--nodes", "--output"),
    *("--partition", "--requeue", "--test-only", "--time", "--wait", "--wrap"),
)


@dataclass(frozen=True)
class Request:
    """The options of `fleet run`. `arguments` are passed on to `gpuconform run`."""

    out: Path
    time_limit_s: float
    queue_limit_s: float
    sbatch_options: Sequence[str] = ()
    arguments: Sequence[str] = ()

    def __post_init__(self) -> None:
        for option in self.sbatch_options:
            name = option.partition("=")[0]
            if not name.startswith("--") or " " in name:
                raise FatalError(
                    escaped(f"--sbatch={option}: give one long option each time, as in --sbatch=--account=ops")
                )
            # sbatch takes any prefix of an option for the whole.
            if any(ours.startswith(name) for ours in OUR_SBATCH_OPTIONS):
                raise FatalError(escaped(f"--sbatch={option}: `fleet run` decides that itself; see its --help"))
        if self._argument("--out") is not None:
            raise FatalError("each node's --out is chosen for it; give --out before the `--`")
        if "\\" in str(self.out.absolute()):
            raise FatalError(escaped(f"--out={self.out}: Slurm cannot write a log to a path with a backslash"))

    @property
    def takes_all_gpus(self) -> bool:
        """Whether a job gets `--gpus=all`, so that a node whose GPUs are gone cannot pass on its CPU."""
        return self._argument("--gpus") is None and self._argument("--device") != "cpu"

    def options(self, node: Node, name: str, folder: Path) -> list[str]:
        """List sbatch's options. It takes the later of two equal ones, so a user's follow those they may change."""
        users_options = [option.partition("=")[0] for option in self.sbatch_options]
        wants_gres = node.gpus and not any(option.startswith("--gpus") for option in users_options)
        return [
            "--exclusive",
            *([f"--gres=gpu:{node.gpus}"] if wants_gres else []),
            *([] if {"--mem-per-cpu", "--mem-per-gpu"} & set(users_options) else ["--mem=0"]),
            *self.sbatch_options,
            f"--job-name={name}",
            f"--partition={node.partition}",
            f"--nodelist={node.name}",
            "--nodes=1",
            "--no-requeue",
            # Slurm's limit ends the job even if this process is gone.
            f"--time={math.ceil(self.time_limit_s / 60)}",
            f"--output={str(folder / LOG_NAME).replace('%', '%%')}",
        ]

    def script(self, folder: Path) -> str:
        ours = [f"--out={folder}", *(["--gpus=all"] if self.takes_all_gpus else [])]
        return f"#!/bin/sh\nexec {shlex.join([sys.executable, '-m', 'gpuconform', 'run', *ours, *self.arguments])}\n"

    def _argument(self, option: str) -> str | None:
        value = None
        for argument, following in zip(self.arguments, [*self.arguments[1:], ""], strict=False):
            if argument.partition("=")[0] == option:
                value = argument.partition("=")[2] or following
        return value
