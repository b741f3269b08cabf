"""The collectives on real gloo ranks: sound ones pass, and a failure names the rank at fault."""

import ipaddress
import sys
from contextlib import closing
from pathlib import Path

import pytest
import rank_faults as faults

from gpuconform.core.outcomes import NotRun
from gpuconform.device import ranks
from gpuconform.results.record import read_run
from gpuconform.workloads.collectives import rank
from gpuconform.workloads.collectives.cases import Operation, Sizes
from gpuconform.workloads.collectives.group import Group
from gpuconform.workloads.collectives.judgement import Links
from gpuconform.workloads.collectives.node import Node

SIZES = Sizes("", (1, 199, 1024))


class Failed(Exception):
    pass


def links_of(group, suspects=None):
    def check(findings):
        if failures := [finding.failure for finding in findings if finding.failure]:
            raise Failed(*failures)

    return Links(group, check, ([] if suspects is None else suspects).append, print)


def plant(group, faulty_rank, fault):
    group._ranks.call(faults.plant, faulty_rank, fault, on=range(group.node.count), limit_s=60)


@pytest.fixture(scope="module")
def start(forking_commands):
    def start(count):
        group = Group(Node(count), seed=count)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "executable", str(forking_commands / "python"))
            links_of(group).exact_answers(Operation.ALL_REDUCE, Sizes("", (1,)))
        return closing(group)

    return start


@pytest.fixture(scope="module")
def three(start):
    with start(3) as group:
        yield group


@pytest.mark.parametrize("count", range(2, 9))
def test_sound_ranks_give_the_exact_answers_also_in_repeated_calls(count, start):
    with start(count) as group:
        links = links_of(group)
        for operation in Operation:
            assert links.exact_answers(operation, Sizes("", (199,)) if operation == "copy" else SIZES).failure is None
        assert links.time(Operation.ALL_REDUCE, Sizes("", (64,))).median_us > 0
    assert [pid for pid in group._ranks.pids if Path(f"/proc/{pid}").exists()] == []


@pytest.mark.parametrize(
    ("operation", "fault", "words"),
    [
        ("copy", faults.flips_what_it_sends, "words from rank 1 arrived wrong at rank 0: 1 wrong; word 1 "),
        ("copy", faults.flips_what_it_receives, "words from rank 0 arrived wrong at rank 1: 1 wrong"),
        ("copy", faults.writes_nothing, "at rank 1: 199 wrong; word 0 should be 0x.* and was never written"),
        ("all-gather", faults.flips_what_it_sends, "words from rank 1 arrived wrong at rank 0 and rank 1 and rank 2"),
        ("all-gather", faults.swaps_two_senders, "from rank 0 arrived wrong at rank 1.* is the word of rank 2"),
        ("all-to-all", faults.flips_what_it_sends, "words from rank 1 arrived wrong at rank 0: 1 wrong"),
        ("all-to-all", faults.flips_its_memory, "the input of rank 1 changed in its own memory"),
        ("all-reduce", faults.flips_what_it_sends, "words from rank 1 are corrupted"),
        ("all-reduce", faults.flips_what_it_receives, "words are corrupted at rank 1"),
        ("all-reduce", faults.sends_zeros, "the word of rank 1 was left out"),
        ("all-reduce", faults.flips_its_input_once, "not in a repeat, so no one rank can be named"),
        ("reduce-scatter", faults.flips_what_it_sends, "words from rank 1 are corrupted.* wrong on rank 0: 1 wrong"),
        ("reduce-scatter", faults.flips_what_it_receives, "words are corrupted at rank 1"),
    ],
)
def test_a_corrupted_word_is_traced_to_its_rank(operation, fault, words, three):
    plant(three, 1, fault)
    with pytest.raises(Failed, match=words):
        links_of(three).exact_answers(Operation(operation), Sizes("", (199,)))


def test_timed_calls_are_checked_too(three):
    plant(three, 2, faults.flips_what_it_receives)
    with pytest.raises(Failed, match="arrived wrong at rank 2"):
        links_of(three).time(Operation.ALL_GATHER, Sizes("", (64,)))


def test_a_wrong_word_is_found_in_any_chunk(monkeypatch):
    import torch

    monkeypatch.setattr(rank, "CHUNK_WORDS", 100)
    buffer = torch.arange(250, dtype=torch.int32)
    assert rank._wrong_words(buffer, lambda indexes: indexes) is None
    buffer[[130, 249]] = -1
    assert rank._wrong_words(buffer, lambda indexes: indexes) == rank.WrongWords(2, 130, -1, 130)


@pytest.mark.parametrize(("fault", "suspect"), [(faults.raises, "library"), (faults.loses_its_gpu, "card")])
def test_after_an_error_the_ranks_stay_stopped_and_later_tests_are_not_run(fault, suspect, start, monkeypatch):
    monkeypatch.setattr(ranks, "GRACE_S", 0.1)
    with start(2) as group:
        plant(group, 1, fault)
        links = links_of(group, suspects := [])
        with pytest.raises(Failed, match="in the all-reduce of 4 bytes, rank 1 raised RuntimeError"):
            links.exact_answers(Operation.ALL_REDUCE, SIZES)
        assert suspects == [suspect]
        with pytest.raises(NotRun, match="rank 1 raised"):
            links.exact_answers(Operation.COPY, SIZES)


def test_ranks_use_loopback_alone(three):
    sockets = {str(file.readlink()) for pid in three._ranks.pids for file in Path(f"/proc/{pid}/fd").iterdir()}
    tables = [path for name in ("tcp", "tcp6", "udp", "udp6") if (path := Path("/proc/net", name)).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    ours = [bytes.fromhex(row[1].partition(":")[0]) for row in rows if f"socket:[{row[9]}]" in sockets]
    # The kernel prints an address as words in the host's byte order.
    addresses = [ipaddress.ip_address(b"".join(one[i : i + 4][::-1] for i in range(0, len(one), 4))) for one in ours]
    assert addresses
    assert [address for address in addresses if not address.is_loopback] == []


def test_a_time_is_gated_by_the_baseline_of_its_own_number_of_ranks(cli, tmp_path):
    selection = ["tests/test_collectives.py", "--device=cpu", "-k", "latency and all-gather", "-n0", "--ranks=2"]
    ended = cli("run", *selection, "--require-baseline", "--out=out")
    (test,) = read_run(tmp_path / "out").tests
    assert (ended.returncode, test.measurement.key) == (6, "collectives/latency/all-gather-2ranks")
    assert "baseline refresh --device=cpu --ranks=2" in test.reason
    (rate,) = (finding.amount for finding in test.findings)
    assert rate == pytest.approx(2**18 / 2 / test.measurement.value / 1e3)
