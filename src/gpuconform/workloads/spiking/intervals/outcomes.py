"""Enumerating every result that rounding allows the threads of a launch."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuconform.workloads.spiking.intervals.interpreter import Interpreter
from gpuconform.workloads.spiking.intervals.memory import BufferField, StateBatch, ThreadMemory, Writes
from gpuconform.workloads.spiking.intervals.ranges import Column, Range, UnjudgeableError
from gpuconform.workloads.spiking.translate.program import Launch, Program, Task
from gpuconform.workloads.spiking.translate.subset import Order

MAX_CHOICES = 12
"""One thread may meet this many undecided comparisons. Each doubles its outcomes."""

THREADS_PER_BATCH = 2**14


class Outcomes:
    """The writes of every possible path. A write's `thread` numbers an outcome, and `owners` maps that to a thread."""

    def __init__(self) -> None:
        self.owners: list[Column] = [np.zeros(0, np.int64)]
        self.stores: dict[BufferField, list[Writes]] = defaultdict(list)
        self.atomics: dict[tuple[BufferField, str], list[Writes]] = defaultdict(list)
        self.appended: dict[tuple[BufferField, BufferField], list[Writes]] = defaultdict(list)
        self.thresholds = self.undecided = 0

    def add(self, owners: Column, memory: ThreadMemory) -> None:
        first = sum(map(len, self.owners))
        self.owners.append(owners)
        stores = {place: [writes] for place, writes in memory.stores.items()}
        logs: Any = ((self.stores, stores), (self.atomics, memory.atomics), (self.appended, memory.appended))
        for kept, new in logs:
            for key, parts in new.items():
                kept[key] += [writes._replace(thread=writes.thread + first) for writes in parts]


def outcomes_of(program: Program, launch: Launch, before: StateBatch, lanes: int) -> Outcomes:
    """Interpret a launch from each of several states. A fusion's stages are composed in the order that it claims."""
    outcomes, first = Outcomes(), 0
    with np.errstate(all="ignore"):
        for tasks in [[task] for task in launch.tasks] if launch.order is Order.ANY else [list(launch.tasks)]:
            serial = launch.order is Order.ONE_BLOCK
            counts = np.ones(len(before.states), np.int64) if serial else _index_counts(program, tasks[0], before)
            width = lanes if tasks[0].function.takes_lanes else 1
            state = np.repeat(np.arange(len(counts)), counts * width)
            index, lane = np.divmod(np.arange(len(state)) - np.searchsorted(state, state), width)
            pending = _in_batches(np.arange(len(state)) * np.array([[1], [0], [0]]))
            while pending:
                owners, choices, fixed = pending.pop()
                memory = ThreadMemory(before, state[owners])
                interpreter = Interpreter(program, memory, choices)
                _run(interpreter, tasks, before, None if serial else index[owners], [lane[owners], np.int64(width)])
                outcomes.add(first + owners, memory)
                outcomes.thresholds += int(interpreter.thresholds[fixed == 0].sum())
                outcomes.undecided += int(interpreter.undecided[fixed == 0].sum())
                pending += _in_batches(_other_choices(owners, choices, fixed, interpreter.chosen))
            first += len(state)
    return outcomes


def _index_counts(program: Program, task: Task, before: StateBatch) -> Column:
    states = np.arange(len(before.states))
    if task.limit is None:
        return np.full(len(states), before.count(task.over))
    limit = Interpreter(program, ThreadMemory(before, states), 0 * states).call(task.limit, states, [None])
    return np.broadcast_to(limit.exactly("a number of indexes"), states.shape)


def _run(
    interpreter: Interpreter, tasks: Sequence[Task], before: StateBatch, index: Column, lanes: list[Column]
) -> None:
    """Run the tasks. Without an `index`, one thread takes all, and so sees what each stage left for the next."""
    threads = np.arange(len(interpreter.chosen))
    for task in tasks:
        for one in np.arange(before.count(task.over)) if index is None else [index]:
            numbers = [one, *lanes] if task.function.takes_lanes else [one]
            interpreter.call(task.function, threads, [None, *(Range(number, number) for number in numbers)])


def _other_choices(owners: Column, choices: Column, fixed: Column, chosen: Column) -> Column:
    """Return the runs that are still to do.

    A run took its first `fixed` undecided comparisons from `choices`, and the rest as false. Each of those starts
    another run, in which it is true.
    """
    if chosen.max() > MAX_CHOICES:
        raise UnjudgeableError(f"one thread meets more than {MAX_CHOICES} undecided comparisons")
    positions = np.arange(chosen.max())
    run, position = np.nonzero((fixed[:, None] <= positions) & (positions < chosen[:, None]))
    return np.stack([owners[run], choices[run] | 1 << position, position + 1])


def _in_batches(runs: Column) -> list[Column]:
    return [runs[:, first : first + THREADS_PER_BATCH] for first in range(0, runs.shape[1], THREADS_PER_BATCH)]
