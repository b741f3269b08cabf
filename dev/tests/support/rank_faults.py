"""Functions for ranks to call, which must be importable in their processes. Only `plant` needs torch."""

import os
import signal

from gpuconform.device.ranks import begin_step

_originals = {}


def plant(number, faulty_rank, fault):
    """Puts a fault into one rank's operations, and takes any earlier one out."""
    from gpuconform.workloads.collectives import rank

    issue = _originals.setdefault("issue", rank.issue)

    def faulty(exchange, number, source, target):
        return (
            fault(lambda data=source: [w.wait() for w in issue(exchange, number, data, target)], source, target) or []
        )

    rank.issue = faulty if number == faulty_rank else issue


def flips_what_it_sends(run, source, target):
    data = source if source is target else source.clone()
    data[1:2] ^= 1 << 30
    run(data)


def flips_what_it_receives(run, source, target):
    run()
    target[1:2] ^= 1


def flips_its_input_once(run, source, target):
    if _originals.setdefault("once", source) is source:
        source[1:2] ^= 4
    run()


def flips_its_memory(run, source, target):
    run()
    source[1:2] ^= 1


def sends_zeros(run, source, target):
    run(source.zero_() if source is target else source * 0)


def swaps_two_senders(run, source, target):
    run()
    target.copy_(target.roll(len(target) // 3))


def writes_nothing(run, source, target):
    before = target.clone()
    run()
    target.copy_(before)


def raises(run, source, target):
    raise RuntimeError("NCCL error: unhandled system error")


def loses_its_gpu(run, source, target):
    raise RuntimeError("CUDA error: unspecified launch failure")


def step(number, faulty_rank, fault):
    """Stands for a collective in which all ranks wait for one."""
    begin_step("starting")
    if number == faulty_rank:
        fault()
    begin_step("waiting")
    signal.pause()


def exits():
    os._exit(3)


def freezes():
    begin_step("waiting")
    os.kill(os.getpid(), signal.SIGSTOP)


def divides_by_zero():
    return 1 / 0
