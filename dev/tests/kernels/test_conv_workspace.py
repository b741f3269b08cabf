"""The workspace that each algorithm declares, the splitting that caps it, and the marks of the stages."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from gpuconform.built_in import our_convolutions
from gpuconform.core.levels import Level
from gpuconform.device.cuda import Source
from gpuconform.kernels.conv import stages, stream_k
from gpuconform.kernels.conv.algorithm import ConvAlgorithm
from gpuconform.kernels.conv.spatial import direct, im2col
from gpuconform.kernels.conv.transforms import fft, winograd
from gpuconform.kernels.conv.workspace import CAP_BYTES, split
from gpuconform.measure.memory import LiveTensors
from gpuconform.measure.readings import ALLOCATOR
from gpuconform.numerics.checks import within_bounds
from gpuconform.numerics.draws import RandomSource
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs, integer_inputs, random_inputs
from gpuconform.operators.conv2d.layers import timed_cases
from gpuconform.operators.conv2d.operator import Conv
from gpuconform.operators.conv2d.probe_cases import ALIGNED, GENERAL, RAGGED
from gpuconform.operators.conv2d.reference import reference

MODULES = {"direct": direct, "im2col": im2col, "fft": fft, "winograd": winograd}
GROUPED = replace(RAGGED, in_channels=6, out_channels=15, groups=3)


class DeclaredWorkspace:
    """Declares these bytes for each element of x, weight and output, but holds only its channels-last output."""

    def __init__(self, *bytes_each):
        self.bytes_each, self.cases = bytes_each, []

    def workspace_bytes(self, case):
        shapes = case.x_shape, case.weight_shape, case.out_shape
        return sum(size * math.prod(shape) for size, shape in zip(self.bytes_each, shapes, strict=True))

    def on_cpu(self, inputs):
        self.cases.append(inputs.case)
        x = inputs.x.contiguous(memory_format=torch.channels_last)
        return functional.conv2d(x, *inputs[1:]).contiguous(memory_format=torch.channels_last)


class AsOnCuda:
    """Runs an implementation's `on_cuda` on CPU tensors."""

    def __init__(self, implementation):
        self.on_cpu, self.workspace_bytes = implementation.on_cuda, implementation.workspace_bytes


@pytest.fixture
def launches(monkeypatch):
    names = []
    monkeypatch.setattr(Source, "launch", lambda source, kernel, *arguments, **options: names.append(kernel))
    monkeypatch.setattr(stream_k, "multiprocessors_of", lambda device: 132)
    return names


def operands(case, dtype=torch.float32):
    return random_inputs(case, dtype, RandomSource(0, case, torch.device("cpu")))


def held_bytes(function, inputs):
    with LiveTensors() as meter:
        # The meter counts a storage from the first time that it sees it.
        seen = [tensor.detach() for tensor in inputs[:3] if tensor is not None]
        before = meter.settled()[ALLOCATOR]
        y = function(*inputs)
        del seen
        return meter.peak()[ALLOCATOR] - before - y.nbytes


def smallest_cap(implementation, case):
    with pytest.raises(ValueError, match=r"a single output of ConvCase.* needs .* over the cap of 0") as refusal:
        split(implementation.workspace_bytes, case, 4, True, 0)
    return int(str(refusal.value).split(" needs ")[1].split()[0].replace(",", ""))


@st.composite
def cases(draw):
    def pair(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * 2))

    batch, groups, channels, filters = (draw(st.integers(1, 3)) for _ in range(4))
    geometry = pair(5, 8), pair(1, 3), pair(1, 3), pair(0, 4), pair(1, 2)
    return ConvCase(batch, groups * channels, groups * filters, *geometry, groups, draw(st.booleans()))


def test_the_cap_is_the_least_power_of_two_that_splits_no_timed_case(h100):
    pairs = itertools.product(MODULES.values(), timed_cases(h100, Level.DEEP))
    timed = [(module, case) for module, case in pairs if not (module is winograd and winograd.why_not(case))]
    assert CAP_BYTES.bit_count() == 1
    assert max(implementation.workspace_bytes(case) for implementation, case in timed) > CAP_BYTES / 2
    assert all(split(f.workspace_bytes, case, 4, False, CAP_BYTES).extents == case.out_shape for f, case in timed)


@pytest.mark.parametrize("case", [ALIGNED, GROUPED, replace(GROUPED, batch=1)], ids=["aligned", "groups", "one sample"])
@pytest.mark.parametrize("name", MODULES)
def test_the_declared_workspace_is_what_the_cuda_implementation_holds(launches, name, case):
    implementation = MODULES[name]
    held = held_bytes(ConvAlgorithm(AsOnCuda(implementation)), operands(case))
    declared = implementation.workspace_bytes(case)
    # The meter cannot see cuFFT's scratch.
    assert declared / 2 < held <= declared if implementation is fft else held == declared


@pytest.mark.parametrize("strided", [False, True], ids=["contiguous", "strided"])
@pytest.mark.parametrize("cap_bytes", [12_000, 25_000])
@pytest.mark.parametrize("name", MODULES)
def test_a_split_call_stays_under_the_cap_with_its_copies(launches, name, cap_bytes, strided):
    inputs = operands(replace(GROUPED, size=(21, 19)))
    if strided:
        inputs = inputs._replace(x=inputs.x.mT.contiguous().mT, weight=inputs.weight.mT)
    assert held_bytes(ConvAlgorithm(AsOnCuda(MODULES[name]), cap_bytes=cap_bytes), inputs) <= cap_bytes
    assert len(launches) > 3 or name == "direct"


@given(case=cases(), bytes_each=st.tuples(*[st.sampled_from([0, 4, 64])] * 3), part=st.integers(2, 30), data=st.data())
def test_pieces_fit_and_make_up_the_whole(case, bytes_each, part, data):
    implementation = DeclaredWorkspace(*bytes_each)
    inputs = integer_inputs(case, torch.float32, RandomSource(0, case, torch.device("cpu")), 100)
    cap_bytes = max(implementation.workspace_bytes(case) // part, smallest_cap(implementation, case))
    y = ConvAlgorithm(implementation, data.draw(st.booleans()), cap_bytes)(*inputs)
    assert torch.equal(y.double(), reference(inputs).value)
    assert max(map(implementation.workspace_bytes, implementation.cases)) <= cap_bytes
    assert sum(math.prod(piece.out_shape) for piece in implementation.cases) == y.numel()


@pytest.mark.parametrize(
    ("case", "cut"),
    [
        (ConvCase(4096, 64, 64, (56, 56), (3, 3)), {0}),
        (ConvCase(2, 64, 64, (9000, 9000), (3, 3)), {0, 2, 3}),
        (ConvCase(1, 64, 8, (3, 2**24), (3, 3)), {3}),
        (ConvCase(4, 1024, 2**18, (3, 3), (3, 3)), {1}),
        (ConvCase(1, 2**23, 2**23, (3, 3), (3, 3), groups=2**20), {1}),
    ],
    ids=["samples", "image", "row", "filters", "groups"],
)
@pytest.mark.parametrize("name", ["fft", "winograd"])
def test_a_huge_case_is_cut_along_what_makes_it_huge(name, case, cut):
    pieces = split(MODULES[name].workspace_bytes, case, 4, False, CAP_BYTES)
    assert CAP_BYTES / 4 < pieces.workspace_bytes == ConvAlgorithm(MODULES[name]).workspace_bytes(case, torch.float32)
    assert pieces.workspace_bytes <= CAP_BYTES
    assert {axis for axis, extent in enumerate(pieces.extents) if extent < case.out_shape[axis]} <= cut


def test_a_last_piece_that_needs_more_is_counted():
    assert split(lambda case: 10**6 * (case.batch in (7, 3)), replace(RAGGED, batch=7), 4, False, 10**5).extents[0] == 2


def test_a_split_output_stays_channels_last():
    implementation = DeclaredWorkspace(64, 0, 0)
    y = ConvAlgorithm(implementation, True, implementation.workspace_bytes(RAGGED) // 2)(
        *operands(RAGGED, torch.bfloat16)
    )
    assert (len(implementation.cases), y.dtype) == (3, torch.bfloat16)
    assert y.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(("name", "case"), [("im2col", GENERAL), ("fft", GENERAL), ("winograd", GROUPED)])
def test_a_split_call_conforms_repeats_and_keeps_a_nan_in_its_reach(cpu, name, case):
    subject = next(s for s in our_convolutions(cpu, Level.STANDARD) if s.function.implementation is MODULES[name])
    case = replace(case, batch=2)
    function, inputs = ConvAlgorithm(MODULES[name], cap_bytes=MODULES[name].workspace_bytes(case) // 16), operands(case)
    y = function(*inputs)
    assert not any(finding.failure for finding in within_bounds(y, reference(inputs), subject))
    assert torch.equal(y, function(*inputs))
    inputs.x[(index := (1, 2, 4, 7))] = math.nan
    hit, spoiled = reference(inputs).value.isnan(), function(*inputs).isnan()
    assert hit.any()
    assert spoiled[hit].all()
    assert not spoiled[~Conv().nan_reach(case, subject, "x", index, hit)].any()


@pytest.mark.parametrize("cap_bytes", [CAP_BYTES, 12_000], ids=["whole", "split"])
@pytest.mark.parametrize("on_cuda", [False, True], ids=["cpu", "cuda"])
@pytest.mark.parametrize("name", MODULES)
def test_the_steps_are_all_of_the_work_once(launches, name, on_cuda, cap_bytes):
    class Work(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            idle = function.is_view or any(word in function.name() for word in ("empty", "view", "_to_copy"))
            launches.extend([] if idle else [function.name()])
            return function(*args, **(kwargs or {}))

    inputs = ConvInputs(*operands(replace(GROUPED, batch=2, size=(7, 9))))
    with stages.recording() as steps, Work():
        ConvAlgorithm(AsOnCuda(MODULES[name]) if on_cuda else MODULES[name], cap_bytes=cap_bytes)(*inputs)
    whole = list(launches)
    launches.clear()
    with Work():
        for step in steps:
            step.repeat()
    assert launches == whole
    assert stages.ConvStage.CONVOLUTION in {step.stage for step in steps}
