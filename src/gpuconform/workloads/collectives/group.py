"""The ranks of a node as the tests see them: starting them, making an exchange, and naming a rank that fails."""

import itertools
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TypeVar

from gpuconform.core.outcomes import JudgeError, NotRun, Suspect
from gpuconform.device.processes import ProcessCrashed, ProcessHung, Variables
from gpuconform.device.ranks import Ranks, RanksFailed
from gpuconform.workloads.collectives import rank
from gpuconform.workloads.collectives.cases import WORD_BYTES
from gpuconform.workloads.collectives.node import Node
from gpuconform.workloads.collectives.words import Exchange

T = TypeVar("T")

START_LIMIT_S = 240.0
EXCHANGE_LIMIT_S = 120.0
"""An exchange takes under a second, but in the first of each kind NCCL also sets up its connections."""

VARIABLES: Variables = {
    "OMP_NUM_THREADS": "1",
    # The ranks find each other through a file, and listen on loopback alone.
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_SOCKET_FAMILY": "AF_INET",
    "NCCL_COMM_ID": None,
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_IB_DISABLE": "1",
    "NCCL_OOB_NET_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
    # torch must neither end a rank that waits for a stuck one, nor hold up the host while it waits.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_DISTRIBUTED_DEBUG": None,
}

STALLED = (
    "None is behind the others, so a link between them may be down, or PCIe's ACS or the IOMMU may block peer-to-peer "
    "traffic."
)


class GroupFailed(Exception):
    """A rank died, raised or hung. `check` names which of those, and the message names the rank."""

    def __init__(self, check: str, message: str, suspect: Suspect) -> None:
        super().__init__(message)
        self.check, self.suspect = check, suspect


class Group:
    """The ranks of a node. They start with the first exchange, and never again once they have failed.

    `heartbeat` is called before each exchange, which has a time limit of its own.
    """

    def __init__(self, node: Node, seed: int, heartbeat: Callable[[], None] = lambda: None) -> None:
        self.node, self._heartbeat = node, heartbeat
        self._salts = itertools.count(seed * 1_000_003 + 1)
        self._stack = ExitStack()
        self._ranks: Ranks | None = None
        self._failure: str | None = None

    def exchange(self, exchange: Exchange) -> tuple[Exchange, dict[int, rank.RankResult]]:
        """Make the exchange on new data. Return it with that data's salt, and each rank's result."""
        self.require_ranks()
        self._heartbeat()
        if self._ranks is None:
            self._start()
        salted, on = replace(exchange, salt=next(self._salts)), sorted(set(exchange.pair or range(self.node.count)))
        return salted, self._call(self.describe(salted), on, EXCHANGE_LIMIT_S, rank.take_part, salted)

    def require_ranks(self) -> None:
        if self._failure:
            raise NotRun(f"the ranks were stopped by an earlier test's failure: {self._failure}")

    def describe(self, exchange: Exchange) -> str:
        text = f"the {exchange.operation} of {max(exchange.lengths) * WORD_BYTES:,} bytes"
        return f"{text} from {' to '.join(map(self.node.name, exchange.pair))}" if exchange.pair else text

    def close(self) -> None:
        self._stack.close()

    def _start(self) -> None:
        node, self._failure = self.node, "they did not start"
        folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="gpuconform-"))
        try:
            self._ranks = self._stack.enter_context(Ranks(node.count, [rank.__name__], _variables(node), START_LIMIT_S))
        except (ProcessCrashed, ProcessHung, OSError) as error:
            raise JudgeError(f"the ranks' processes could not be started: {error}") from error
        arguments = node.count, f"{folder}/store", bool(node.gpus)
        self._call("the start", range(node.count), START_LIMIT_S, rank.join, *arguments)
        self._failure = None

    def _call(
        self, what: str, on: Sequence[int], limit_s: float, function: Callable[..., T], *arguments: object
    ) -> dict[int, T]:
        assert self._ranks is not None
        try:
            return self._ranks.call(function, *arguments, on=on, limit_s=limit_s)
        except RanksFailed as failure:
            self._failure = f"{', '.join(map(self.node.name, failure.causes))} {failure.kind}"
            raise self._explain(failure, what) from failure

    def _explain(self, failure: RanksFailed, what: str) -> GroupFailed:
        by_cause: dict[str, list[str]] = {}
        for number, cause in failure.causes.items():
            by_cause.setdefault(" ".join(cause.split()), []).append(self.node.name(number))
        message = f"in {what}, " + "; ".join(f"{' and '.join(names)} {cause}" for cause, names in by_cause.items())
        if failure.kind == "stalled" and self.node.gpus:
            message += f". {STALLED}"
        # A library also raises for want of shared memory or a fitting driver, which says nothing against the cards.
        of_the_card = failure.kind != "raised" or ("CUDA error" in message and "out of memory" not in message)
        return GroupFailed(f"a rank {failure.kind}", message, "card" if of_the_card else "library")


def _variables(node: Node) -> Variables:
    """Each rank sees all GPUs, as NCCL needs for peer-to-peer traffic. No setting may steer that round NVLink."""
    variables = {**VARIABLES, "CUDA_VISIBLE_DEVICES": ",".join(node.uuids)}
    if node.nvlinked:
        turned_off = os.environ.get("NCCL_P2P_DISABLE") == "1" or os.environ.get("NCCL_P2P_LEVEL") in ("LOC", "0")
        variables |= {"NCCL_P2P_DISABLE": "0"} | ({"NCCL_P2P_LEVEL": "NVL"} if turned_off else {})
    return variables
