"""Telling from wrong words which rank is at fault."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from gpuconform.workloads.collectives.cases import Operation
from gpuconform.workloads.collectives.group import Group
from gpuconform.workloads.collectives.rank import RankResult, WrongWords
from gpuconform.workloads.collectives.words import MODULUS, UNWRITTEN, Exchange, signed


def describe_corruption(group: Group, exchange: Exchange, results: Mapping[int, RankResult]) -> str | None:
    """Describe the wrong words of an exchange, if it has any. A wrong sum takes further exchanges to trace."""
    name, what = group.node.name, f"in {group.describe(exchange)}"
    for rank, result in results.items():
        if result.input:
            return f"{what}, the input of {name(rank)} changed in its own memory: {_example(result.input)}"
    wrong = {rank: result.output for rank, result in results.items() if result.output}
    if not wrong:
        return None
    receiver, first = next(iter(wrong.items()))
    holders = " and ".join(map(name, wrong))
    if exchange.operation.sums:
        return f"{what}, {_trace_sum(group, exchange, wrong)}. The sum is wrong on {holders}: {_example(first)}"
    senders = sorted({_origin(exchange, rank, words)[0] for rank, words in wrong.items()})
    text = f"{what}, words from {' and '.join(map(name, senders))} arrived wrong at {holders}: {_example(first)}"
    sent = _sent_by_each(exchange, receiver, first)
    return text + (f", which is the word of {name(sent.index(first.got))}" if first.got in sent else "")


def _trace_sum(group: Group, exchange: Exchange, wrong: Mapping[int, WrongWords]) -> str:
    name = group.node.name
    receiver, first = next(iter(wrong.items()))
    for sender, word in enumerate(_sent_by_each(exchange, receiver, first)):
        for sign, how in ((-1, "left out"), (1, "added twice")):
            if first.got == signed(first.expected + sign * word):
                return f"the word of {name(sender)} was {how}"
    # A sum does not show whose term was wrong, so each rank in turn becomes the only one whose words count.
    recurs = {}
    for soloist in range(exchange.ranks):
        _, results = group.exchange(replace(exchange, soloist=soloist))
        if holders := {rank for rank, result in results.items() if result.output}:
            recurs[soloist] = holders
    if 0 < len(recurs) < exchange.ranks:
        return f"words from {' and '.join(map(name, recurs))} are corrupted, as a repeat with each sender alone shows"
    # All ranks get the same total from an all-reduce, so one that differs has spoilt its own.
    always_there = recurs and all(holders == {receiver} for holders in recurs.values())
    if len(wrong) == 1 and (always_there or exchange.operation is Operation.ALL_REDUCE):
        return f"words are corrupted at {name(receiver)}, or on their way there"
    if recurs:
        return "the words of every sender are corrupted, so no one rank can be named"
    return "words were corrupted once and not in a repeat, so no one rank can be named"


def _origin(exchange: Exchange, receiver: int, wrong: WrongWords) -> tuple[int, torch.Tensor]:
    sender, position = exchange.origins(receiver, torch.tensor([wrong.index], dtype=torch.int32))
    return int(sender), position


def _sent_by_each(exchange: Exchange, receiver: int, wrong: WrongWords) -> list[int]:
    """List each rank's word at the position that the wrong one should have come from."""
    _, position = _origin(exchange, receiver, wrong)
    return [int(exchange.sent(sender, position)) for sender in range(exchange.ranks)]


def _example(wrong: WrongWords) -> str:
    got = "was never written" if wrong.got == UNWRITTEN else f"is {wrong.got % MODULUS:#010x}"
    return f"{wrong.count:,} wrong; word {wrong.index:,} should be {wrong.expected % MODULUS:#010x} and {got}"
