"""The translator keeps Python's meaning in 32 bits, and points at whatever it cannot translate."""

import importlib.util
import sys
import textwrap

import numpy as np
import pytest
from system_programs import software_adapter

from gpuconform.device.cuda import compile_cubin
from gpuconform.workloads.spiking.engines import HostEngine, cuda_source
from gpuconform.workloads.spiking.translate.parse import parse
from gpuconform.workloads.spiking.translate.source import TranslationError
from gpuconform.workloads.spiking.vulkan import VulkanEngine

HEADER = """\
import math
from gpuconform.workloads.spiking.translate.subset import *

TABLE = [1, 2]

class Cell:
    x: float
    y: float
    i: int
    on: bool

class World:
    cells: Array[Cell]
    total: Array[int]

"""
TAKES_ODD = "def f(odd: Odd) -> None:\n    pass\n"


@pytest.fixture
def translate(tmp_path, monkeypatch):
    def run(body, helpers=""):
        path = tmp_path / "toy_model.py"
        signature = '\n@stage(over="cells")\ndef step(world: World, index: int) -> None:\n    c = world.cells[index]\n'
        path.write_text(HEADER + textwrap.dedent(helpers) + signature + textwrap.indent(textwrap.dedent(body), "    "))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        monkeypatch.setitem(sys.modules, path.stem, importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules[path.stem])
        return parse([sys.modules[path.stem].step])

    return run


def run_on(program, threads=2, vulkan=False, **fields):
    cells = np.zeros(len(next(iter(fields.values()))), dict(program.buffers.elements)["cells"].dtype)
    for name, values in fields.items():
        cells[name] = values
    state = {"cells": cells, "total": np.zeros(2, np.int32)}
    engine = VulkanEngine(program, state, 1, software_adapter()) if vulkan else HostEngine(program, state, 1, threads)
    engine.run("step")
    assert vulkan or compile_cubin(cuda_source(program), "sm_90")
    return engine.read("cells"), engine.read("total")


def test_every_operation_rounds_to_binary32_and_keeps_subnormals(translate):
    x = np.append(np.random.default_rng(0).standard_normal(2000), 1e-41).astype(np.float32)
    cells, _ = run_on(translate("c.y = c.x * 0.1 + 1 / 3 * c.x - abs(-c.x) / 7"), x=x)
    f32 = np.float32
    assert cells["y"].tobytes() == (x * f32(0.1) + f32(1) / f32(3) * x - abs(x) / f32(7)).tobytes()
    assert cells["y"][-1] > 0


@pytest.mark.parametrize("vulkan", [False, True], ids=["host", "vulkan"])
def test_integers_and_control_flow_mean_what_they_do_in_python(translate, vulkan):
    helpers = """
        def split(i: int) -> tuple[int, int]:
            return i // 4, i % 4
    """
    body = """
        new, double = split(c.i)
        for k in range(1, double + 3, 2):
            new += 10 * k
        c.on = not 0 <= c.i < 5 or c.on
        c.i = new + int(c.x) + (c.i >> 1)
        c.y = max(c.y, 0)
    """
    values = range(-9, 9)
    cells, _ = run_on(translate(body, helpers), vulkan=vulkan, i=values, x=-1.7, y=-0.0)
    assert list(cells["i"]) == [i // 4 + 10 * sum(range(1, i % 4 + 3, 2)) - 1 + (i >> 1) for i in values]
    assert list(cells["on"]) == [not 0 <= i < 5 for i in values]
    assert np.signbit(cells["y"]).all()


def test_the_host_traps_on_no_division_and_compares_nan_as_python_does(translate):
    body = """
        c.on = c.x != c.x and not c.x <= c.x
        c.y = float(7 // c.i) + float(7 % c.i) / 8 if c.i != 0 else min(c.x, 1)
        c.i = (-2147483647 - 1) // c.i
    """
    cells, _ = run_on(translate(body), i=[-1, -2, 2, 0], x=[0, 0, 0, np.nan])
    assert list(cells["on"]) == [False, False, False, True]
    np.testing.assert_array_equal(cells["y"], [-7, -4 - 1 / 8, 3 + 1 / 8, np.nan])
    assert list(cells["i"][:3]) == [-(2**31), 2**30, -(2**30)]


@pytest.mark.parametrize("vulkan", [False, True], ids=["host", "vulkan"])
def test_atomics_lose_nothing_between_threads(translate, vulkan):
    program = translate("atomic_add(world.total[0], 1)\natomic_max(world.total[1], c.i)")
    assert list(run_on(program, threads=4, vulkan=vulkan, i=np.arange(2_000_000))[1]) == [2_000_000, 1_999_999]
    assert program.buffers_written_by("step") == ["total"]


@pytest.mark.parametrize(
    ("body", "helpers", "problem"),
    [
        ("while c.x > 0:  # here\n    c.x = 0", "", "While"),
        ("c.x = math.exp(c.x)  # here", "", "plain name"),
        ("c.x = pow(c.x, 2)  # here", "", "'pow' cannot be called"),
        ("c.x = c.x ** 2  # here", "", "Pow"),
        ("c.x = c.x + c.i  # here", "", "found float and int"),
        ("c.i = c.i / 2  # here", "", "all float"),
        ("c.i = 0.5  # here", "", "expected int, found float"),
        ("c.z = 0  # here", "", "Cell has no field 'z'"),
        ("c.x = world.other[0]  # here", "", "no buffer 'other'"),
        ("c.x = [1.0][0]  # here", "", "neither an element"),
        ("c.i = TABLE  # here", "", "is a list"),
        ("c.i = missing  # here", "", "not defined"),
        ("c.i = 4294967296  # here", "", "does not fit"),
        ("if c.x:  # here\n    pass", "", "expected bool"),
        ("if c.on:\n    k = 1\nc.i = k  # here", "", "may have no value"),
        ("for k in range(3):\n    pass\nc.i = k  # here", "", "may have no value"),
        ("for k in range(3):\n    k = 2  # here", "", "counter"),
        ("for k in range(3, 0, -1):  # here\n    pass", "", "upward"),
        ("for k in TABLE:  # here\n    pass", "", "For"),
        ("k = 1\nk = 1.5  # here", "", "expected int"),
        ("world.cells[0] = c  # here", "", "assigned whole"),
        ("atomic_add(c.x, 1)  # here", "", "expected int"),
        ("print(c.x)  # here", "", "'print' cannot be called"),
        ("c.x = f(c.x)", "def f(x: float) -> float:\n    return f(x)  # here\n", "calls itself"),
        ("c.x = f(c.x)", "def f(x) -> float:  # here\n    return x\n", "needs a type annotation"),
        ("c.x = f(c.x)", "def f(x: str) -> float:  # here\n    return 1\n", "is not float"),
        ("c.x = f(x=c.x)  # here", "def f(x: float) -> float:\n    return x\n", "by keyword"),
        ("c.x = f(c.x)", "def f(x: float) -> float:  # here\n    if x > 0:\n        return x\n", "without returning"),
        ("c.x = f(c)", "def f(c: Cell) -> float:  # here\n    c.x = 1\n    return 2\n", "changes state"),
        ("f(c)", "class Bad:\n    name: str  # here\ndef f(b: Bad) -> None:\n    pass\n", "field 'name'"),
        ("f(c)", f"class Odd:\n    a: int\n    b: float  # here\n{TAKES_ODD}", "'b' ends Odd at 8 bytes.*with 2 more"),
        ("f(c)", f"class Odd:\n    a: int\n    cell: Cell  # here\n{TAKES_ODD}", "field 'cell' must be"),
        ("f(c)", f"class Odd:\n    a: Array[Cell]\n    b: Array[Cell]  # here\n{TAKES_ODD}", "'b' holds Cell, as 'a'"),
    ],
)
def test_code_outside_the_subset_is_refused_with_file_and_line(translate, tmp_path, body, helpers, problem):
    with pytest.raises(TranslationError, match=problem) as error:
        translate(body, helpers)
    path = tmp_path / "toy_model.py"
    (line,) = (number for number, text in enumerate(path.read_text().splitlines(), 1) if "# here" in text)
    assert str(error.value).startswith(f"{path}:{line}: ")
