"""Ranks that fail are named in bounded time, and none outlives its parent."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import rank_faults
from commands import is_running

from gpuconform.device import ranks
from gpuconform.device.ranks import Ranks, RanksFailed

KILLED = """
import os, signal, threading, rank_faults
from gpuconform.device.ranks import Ranks
ranks = Ranks(3, [], {}, 60)
print(*ranks.pids, flush=True)
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGKILL)).start()
ranks.call(rank_faults.step, 1, rank_faults.freezes, on=range(3), limit_s=60)
"""


@pytest.mark.parametrize(
    ("fault", "kind", "causes"),
    [
        (rank_faults.exits, "died", {2: "exited with status 3"}),
        (rank_faults.divides_by_zero, "raised", {2: "raised ZeroDivisionError: division by zero"}),
        (signal.pause, "hung", {2: "gave no answer in 1 s, and was starting"}),
        (rank_faults.freezes, "hung", {2: "gave no answer in 1 s, and its process is frozen"}),
        (int, "stalled", dict.fromkeys(range(4), "gave no answer in 1 s, and was waiting")),
    ],
)
def test_the_rank_at_fault_is_named_and_not_those_that_wait_for_it(fault, kind, causes, monkeypatch):
    monkeypatch.setattr(ranks, "GRACE_S", 0.1)
    group = Ranks(4, ["rank_faults"], {}, 60)
    assert group.call(pow, 2, on=[1, 3], limit_s=60) == {1: 1, 3: 9}
    with pytest.raises(RanksFailed) as failure:
        group.call(rank_faults.step, 2, fault, on=range(4), limit_s=1)
    assert (failure.value.kind, failure.value.causes) == (kind, causes)
    assert [pid for pid in group.pids if Path(f"/proc/{pid}").exists()] == []


def test_an_idle_rank_that_dies_is_named_too():
    with Ranks(3, [], {}, 60) as group:
        os.kill(group.pids[0], signal.SIGTERM)
        with pytest.raises(RanksFailed, match=r"^rank 0 was ended by SIGTERM$"):
            group.call(rank_faults.step, None, None, on=[1, 2], limit_s=60)


def test_stuck_and_frozen_ranks_end_when_their_parent_is_killed():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    ended = subprocess.run([sys.executable, "-c", KILLED], env=environment, stdout=subprocess.PIPE, timeout=60)
    pids, deadline = ended.stdout.decode().split(), time.monotonic() + 20
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert (ended.returncode, len(pids), list(filter(is_running, pids))) == (-signal.SIGKILL, 3, [])
