"""Ranks that die, hang, corrupt one word or send slowly. Each is caught only if the failure names its rank."""

import functools
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import Tensor

from gpuconform.core.finding import Finding
from gpuconform.core.outcomes import JudgeError
from gpuconform.device.discovery import Device
from gpuconform.mutants.mutant import Kind, Mutant, name_of
from gpuconform.workloads.collectives import group, rank
from gpuconform.workloads.collectives.words import Exchange

Fault = Callable[[Exchange, Tensor], None]
"""What the faulty rank does to its input just before it starts an operation."""

FAULTY_RANK = 1
HANG_LIMIT_S = 3.0

MUTANTS: list[Mutant] = []
_join = rank.join


def mutant(kind: Kind, keyword: str, named: str, ranks: int = 3) -> Callable[[Fault], Fault]:
    def add(fault: Fault) -> Fault:
        applied = functools.partial(_applied, fault, named, HANG_LIMIT_S if kind is Kind.HANG else None)
        options = (f"--ranks={ranks}",)
        MUTANTS.append(Mutant("collectives", name_of(fault), kind, applied, "cpu", keyword=keyword, options=options))
        return fault

    return add


@contextmanager
def _applied(fault: Fault, named: str, limit_s: float | None, device: Device) -> Iterator[None]:
    # The ranks import this module too, and have no use for pytest.
    from gpuconform.runner.check_log import CheckLog

    check = CheckLog.check

    def check_naming(log: CheckLog, findings: Finding | list[Finding]) -> None:
        for finding in findings if isinstance(findings, list) else [findings]:
            if finding.failure and named not in finding.failure:
                raise JudgeError(f"the failure does not say {named!r}: {finding.failure}")
        check(log, findings)

    with (
        patch.object(rank, "join", functools.partial(_join_with, fault)),
        patch.object(group, "EXCHANGE_LIMIT_S", limit_s or group.EXCHANGE_LIMIT_S),
        patch.object(CheckLog, "check", check_naming),
    ):
        yield


def _join_with(fault: Fault, number: int, *arguments: Any) -> None:
    """Plant the fault in the rank's own process, where it stays until that ends."""
    issue = rank.issue

    def faulty(exchange: Exchange, number: int, source: Tensor, target: Tensor) -> Any:
        fault(exchange, source)
        return issue(exchange, number, source, target)

    if number == FAULTY_RANK:
        patch.object(rank, "issue", faulty).start()
    _join(number, *arguments)


@mutant(Kind.DEATH, "exactly and all-gather", "bytes, rank 1 was ended by SIGKILL", ranks=8)
def rank_dies(exchange: Exchange, source: Tensor) -> None:
    if len(source) > 1000:
        os.kill(os.getpid(), signal.SIGKILL)


@mutant(Kind.HANG, "exactly and all-to-all", "bytes, rank 1 gave no answer", ranks=4)
def rank_hangs(exchange: Exchange, source: Tensor) -> None:
    if len(source) > 1000:
        signal.pause()


@mutant(Kind.CORRUPTION, "exactly and all-reduce", "words from rank 1 are corrupted", ranks=5)
def rank_corrupts_one_word(exchange: Exchange, source: Tensor) -> None:
    if len(source) > 1000:
        source[777] ^= 1 << 13


@mutant(Kind.SLOW, "among_its_peers", "GB/s: rank 1 to rank 2 at")
def pair_is_slow(exchange: Exchange, source: Tensor) -> None:
    if exchange.pair == (FAULTY_RANK, 2):
        time.sleep(0.08)
