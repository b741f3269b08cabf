"""What the adapters to cuDNN and Inductor decide before any kernel runs."""

import sys
from types import SimpleNamespace

import pytest
import torch

from gpuconform import Arithmetic, Fft, Winograd
from gpuconform.core.levels import Level
from gpuconform.core.outcomes import Inconclusive, NotApplicable
from gpuconform.numerics.draws import RandomSource
from gpuconform.operators.conv2d.case import ConvCase, random_inputs
from gpuconform.operators.conv2d.reference import reference
from gpuconform.operators.conv2d.vendors import cudnn_algorithms, cudnn_plans, inductor
from gpuconform.operators.conv2d.vendors.cudnn_algorithms import ALGORITHMS, NCHW, NHWC, CudnnError, Layout

CASE = ConvCase(2, 4, 6, (7, 9), (3, 3), padding=(1, 1), bias=False)


@pytest.fixture
def inputs():
    return random_inputs(CASE, torch.float32, RandomSource(0, CASE, torch.device("cpu")))


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def test_importing_the_adapters_loads_no_vendor_code(python):
    script = (
        "import sys; from gpuconform.operators.conv2d.vendors import cudnn_algorithms, cudnn_plans, inductor; "
        "assert not {'cudnn', 'torch._inductor.kernel.conv'} & set(sys.modules)"
    )
    assert python("-c", script).returncode == 0


def test_algorithms_are_numbered_as_in_cudnn():
    assert [algorithm.number for algorithm in ALGORITHMS] == list(range(8))
    assert len({algorithm.name for algorithm in ALGORITHMS}) == len(ALGORITHMS)


def test_a_view_is_described_by_its_own_strides(inputs):
    view = torch.zeros(2, 4, 7, 18)[..., ::2]
    assert Layout.of(inputs) == Layout.plain(CASE)
    assert Layout.of(inputs._replace(x=view)).x_strides == view.stride()


def test_channels_last_operands_get_a_channels_last_output(inputs):
    x, y = channels_last(inputs.x), channels_last(torch.empty(CASE.out_shape))
    assert Layout.of(inputs._replace(x=x, weight=channels_last(inputs.weight))) == Layout(x.stride(), NHWC, y.stride())


def test_a_filter_that_is_dense_in_both_formats_follows_x(inputs):
    pointwise = inputs._replace(weight=torch.zeros(6, 4, 1, 1))
    assert Layout.of(pointwise).filter_format == NCHW
    assert Layout.of(pointwise._replace(x=channels_last(inputs.x))).filter_format == NHWC


def test_layouts_that_cudnn_cannot_describe_are_refused(inputs):
    with pytest.raises(ValueError, match="dense NCHW or NHWC filters"):
        Layout.of(inputs._replace(weight=inputs.weight.transpose(2, 3)))
    with pytest.raises(ValueError, match="positive 32-bit strides"):
        Layout.of(inputs._replace(x=inputs.x[:1].expand(CASE.x_shape)))


@pytest.mark.parametrize("subject", [ALGORITHMS[0], inductor.Tile(64, 64, 32, 4, 2)], ids=lambda subject: subject.name)
def test_host_addresses_never_reach_a_kernel(subject, inputs):
    with pytest.raises(ValueError, match="on one GPU"):
        subject(*inputs)


@pytest.mark.parametrize(
    ("status", "is_view", "takes_plain", "outcome"),
    [
        pytest.param(3000, False, False, NotApplicable, id="geometry"),
        pytest.param(3000, True, False, NotApplicable, id="geometry-of-a-view"),
        pytest.param(3004, True, True, ValueError, id="layout"),
        pytest.param(2000, False, True, CudnnError, id="bad-parameter"),
        pytest.param(5000, True, True, CudnnError, id="execution"),
    ],
)
def test_only_an_unsupported_geometry_is_not_applicable(status, is_view, takes_plain, outcome, inputs, monkeypatch):
    def call(function, *arguments):
        asks_size = function == "cudnnGetConvolutionForwardWorkspaceSize"
        if function == "cudnnConvolutionForward" or (asks_size and not takes_plain):
            raise CudnnError(function, status, "a status")

    monkeypatch.setattr(cudnn_algorithms, "_call", call)
    monkeypatch.setattr(cudnn_algorithms, "_handle", lambda index: None)
    monkeypatch.setattr(cudnn_algorithms, "require_fp32_on_one_gpu", lambda inputs: None)
    monkeypatch.setattr(torch.cuda, "device", torch.device)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    with pytest.raises(outcome):
        ALGORITHMS[0](*inputs._replace(x=channels_last(inputs.x) if is_view else inputs.x))


def test_tiles_come_from_the_installed_torch():
    assert "m1024n16k16w8s1" in [tile.name for tile in inductor.tiles()]


def test_a_forced_tile_is_inductors_only_candidate_until_the_block_ends():
    from torch._inductor.virtualized import V

    tile = inductor.tiles()[-1]
    with tile.forced():
        (config,) = V.choices.get_conv_configs("cuda").keywords["configs"]
    assert inductor.Tile(config.block_m, config.block_n, config.block_k, config.num_warps, config.num_stages) == tile
    assert len(V.choices.get_conv_configs("cuda").keywords["configs"]) > 1


def test_inductor_knows_every_option():
    from torch._inductor import config

    assert set(inductor.OPTIONS) <= set(config.get_config_copy())


def test_dilation_is_not_applicable_to_a_tile(inputs):
    with pytest.raises(NotApplicable, match="dilation"):
        inductor.Tile(64, 64, 32, 4, 2)(*inputs._replace(dilation=(2, 1)))


@pytest.mark.parametrize(
    ("notes", "dtype", "taps", "expected"),
    [
        ("", torch.float32, 3, Arithmetic()),
        ("TENSOR_CORE", torch.float32, 3, Arithmetic("tf32")),
        ("DOWN_CONVERT_INPUTS", torch.float32, 3, Arithmetic("tf32")),
        ("TENSOR_CORE", torch.float16, 3, Arithmetic()),
        ("REDUCED_PRECISION_REDUCTION", torch.float16, 3, Arithmetic(sums="16-bit")),
        ("FFT NONDETERMINISTIC", torch.float32, 3, Arithmetic(transform=Fft(), repeats_bitwise=False)),
        ("WINOGRAD", torch.float32, 3, Arithmetic(transform=Winograd(4, 3))),
        ("WINOGRAD WINOGRAD_TILE_4x4", torch.float32, 3, Arithmetic(transform=Winograd(2, 3))),
        ("WINOGRAD_TILE_6x6 WINOGRAD_TILE_13x13", torch.float32, 5, Arithmetic(transform=Winograd(9, 5))),
        ("WINOGRAD TENSOR_CORE", torch.float16, 3, Arithmetic("tf32", transform=Winograd(4, 3))),
    ],
)
def test_notes_declare_the_arithmetic(notes, dtype, taps, expected):
    assert cudnn_plans.declared_arithmetic(notes.split(), dtype, (taps, taps)) == expected


@pytest.mark.parametrize(("dtype", "conforms"), [(torch.float32, True), (torch.float16, False)], ids=str)
def test_a_plan_that_rounds_its_operands_without_a_note_fails(dtype, conforms, inputs, monkeypatch):
    y = torch.nn.functional.conv2d(inputs.x.to(dtype).float(), *inputs[1:])
    monkeypatch.setattr(cudnn_plans.Plan, "__call__", lambda plan, inputs: y)
    plan = cudnn_plans.Plan("eng1_k2=3", frozenset(), None, 0)
    finding = cudnn_plans.plan_within_bounds(plan, inputs, reference(inputs))
    assert finding.check == "plan eng1_k2=3"
    assert (finding.failure is None) == conforms


def test_a_missing_frontend_is_inconclusive(inputs, monkeypatch):
    monkeypatch.setitem(sys.modules, "cudnn", None)
    with pytest.raises(Inconclusive, match="nvidia-cudnn-frontend"):
        list(cudnn_plans.plans(inputs))


def test_plans_are_listed_only_in_a_deep_run_on_a_gpu():
    gpu, cpu = SimpleNamespace(is_gpu=True), SimpleNamespace(is_gpu=False)
    assert len(cudnn_plans.planned_cases(gpu, Level.DEEP)) == len(cudnn_plans.PLANNED_LAYERS)
    assert cudnn_plans.planned_cases(gpu, Level.STANDARD) == cudnn_plans.planned_cases(cpu, Level.DEEP) == []
