"""Probes that vary the shape, the parameters and the layout."""

from gpuconform.probes.bench import Bench
from gpuconform.probes.layouts import layouts_of


def typical_cases(bench: Bench) -> None:
    for case in bench.fitted(bench.cases.typical):
        bench.put(bench.random(case))
        bench.put(bench.sharpest(case))


def several_tiles(bench: Bench) -> None:
    for case in bench.fitted(bench.cases.several_tiles):
        bench.put(bench.sharpest(case))


def tile_tails(bench: Bench) -> None:
    for case in bench.fitted(bench.cases.tails)[:: bench.thinning]:
        bench.put(bench.sharpest(case))


def parameter_combinations(bench: Bench) -> None:
    for case in bench.fitted(bench.cases.combinations)[:: bench.thinning]:
        bench.put(bench.random(case))


def past_the_grid(bench: Bench) -> None:
    for case in bench.fitted(bench.cases.past_the_grid):
        bench.put(bench.sharpest(case))


def views(bench: Bench) -> None:
    """Each operand in each layout, and then all of them in the same one."""
    for case in bench.fitted(bench.cases.typical[:4])[:: bench.thinning]:
        trial = bench.sharpest(case)
        # A refusal counts as one only from a subject that takes the same values when they are dense.
        bench.put(trial)
        possible = {name: layouts_of(tensor) for name, tensor in trial.operands.items()}
        singly = [{name: layout} for name, layouts in possible.items() for layout in layouts]
        shared = dict.fromkeys(layout for layouts in possible.values() for layout in layouts if "expand" not in layout)
        together = [{name: layout for name in possible if layout in possible[name]} for layout in shared]
        for layouts in singly + together:
            bench.put(trial, layouts)
