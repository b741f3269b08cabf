"""The predictor of memory, against what an H100 measured and against torch's known behaviour on CUDA."""

import contextlib
import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from gpuconform.core.levels import Level
from gpuconform.device.architectures import architecture_named
from gpuconform.device.discovery import cpu_device
from gpuconform.measure.readings import ALLOCATOR, NVML
from gpuconform.results.baselines.storage import stored_entries
from gpuconform.workloads.vram.free_memory import CUT_JOB_BYTES, GIB
from gpuconform.workloads.vram.job import Attention, Job, Optimizer, Precision, built_in_config
from gpuconform.workloads.vram.phi import footprint
from gpuconform.workloads.vram.phi.case import PARTS, SMALL, models
from gpuconform.workloads.vram.phi.training import train_step
from gpuconform.workloads.vram.prediction import recorder as recording
from gpuconform.workloads.vram.prediction.allocator import CachingAllocator
from gpuconform.workloads.vram.prediction.capacity import largest_batch
from gpuconform.workloads.vram.prediction.predict import Role, fits, predict
from gpuconform.workloads.vram.prediction.recorder import AllocationRecorder
from gpuconform.workloads.vram.prediction.shape_only import Unpredictable
from gpuconform.workloads.vram.prediction.target_gpu import TargetGpu
from gpuconform.workloads.vram.prediction.trace import Allocation

MIB = 2**20
H100 = TargetGpu(architecture_named("sm_90"), 132, 2048, (2, 11), 91900)
"""The versions of torch and cuDNN are those of the shipped baseline."""
A100, T4, B200, RTX_5060 = (
    replace(H100, architecture=architecture_named(name)) for name in ("sm_80", "sm_75", "sm_100", "sm_120")
)
PHI = Job("phi", built_in_config("phi-1_5", **SMALL), 2, 512, Precision.MIXED_BF16, Optimizer.MOMENTUM, Attention.EAGER)


@contextlib.contextmanager
def recorded(gpu=H100):
    recorder = AllocationRecorder(gpu, computed_elements=64)
    with recorder.recording():
        yield recorder.events


def made(events, operation):
    return [event for event in events if isinstance(event, Allocation) and operation in event.operation]


class PredictedMeter:
    """Reads a recording as CudaMeter reads a GPU, with reserved memory for NVML's."""

    def __init__(self, events):
        self.events, self.allocator = events, CachingAllocator()

    def peak(self):
        highest = self.allocator.requested_bytes
        for event in self.events:
            self.allocator.apply(event)
            highest = max(highest, self.allocator.requested_bytes)
        self.events.clear()
        return {ALLOCATOR: highest, NVML: self.allocator.reserved_bytes}

    def settled(self):
        self.peak()
        self.allocator.empty_cache()
        return self.peak()


@pytest.fixture
def predicted_meter(monkeypatch):
    """Makes the footprint read a prediction for an H100 in place of a meter."""

    @contextlib.contextmanager
    def metered(device):
        with recorded() as events:
            yield PredictedMeter(events)

    def step_with_a_finite_loss(*arguments):
        train_step(*arguments)
        return torch.tensor(0.0)

    monkeypatch.setattr(footprint, "metered", metered)
    monkeypatch.setattr(footprint, "train_step", step_with_a_finite_loss)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_89"])
def test_the_cut_phi_fits_its_limit_and_has_its_closed_forms(h100, architecture, predicted_meter):
    (case,) = models(replace(h100, architecture=architecture, memory_bytes=8 * GIB), Level.STANDARD)
    predicted = footprint.footprint_here(case, cpu_device())
    expected = case.closed_forms(predicted.buffer_bytes)
    assert {part: predicted.bytes_of(part, ALLOCATOR) for part in expected} == expected
    assert predicted.bytes_of("peak_step2", NVML) <= CUT_JOB_BYTES


def test_what_an_h100_measured_is_predicted_to_the_byte(root, h100, predicted_meter):
    (case,), entries = models(h100, Level.STANDARD), stored_entries([root / "baselines"], h100.hardware)
    predicted = footprint.footprint_here(case, cpu_device()).parts

    def measured(part, meter):
        return entries[f"vram/memory/{case.id}-{part}-{meter}"].value

    assert {part: predicted[part][ALLOCATOR] for part in PARTS} == {part: measured(part, ALLOCATOR) for part in PARTS}
    outside = measured("context", NVML) + measured("workspaces", NVML) - predicted["workspaces"][NVML]
    for part in ("peak_step1", "peak_step2"):
        assert predicted[part][NVML] == pytest.approx(measured(part, NVML) - outside, rel=0.02)


@pytest.mark.parametrize(
    ("sizes", "reserved"),
    [([1], 2), ([MIB, MIB], 2), ([MIB + 1], 20), ([9 * MIB] * 2, 20), ([9 * MIB] * 3, 40), ([10 * MIB + 1], 12)],
)
def test_segments_follow_the_size_of_a_request(sizes, reserved):
    allocator = CachingAllocator()
    for size in sizes:
        allocator.allocate(Allocation(size, "empty"))
    assert (allocator.requested_bytes, allocator.reserved_bytes) == (sum(sizes), reserved * MIB)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 2 * MIB) | st.integers(1, 30 * MIB), max_size=30), st.randoms())
def test_released_blocks_merge_into_whole_segments(sizes, random):
    allocator, held = CachingAllocator(), []
    for size in sizes:
        held.append(Allocation(size, "empty"))
        allocator.allocate(held[-1])
        if random.random() < 0.4:
            allocator.release(held.pop(random.randrange(len(held))))
        assert allocator.reserved_bytes >= allocator.requested_bytes
    for allocation in held:
        allocator.release(allocation)
    allocator.empty_cache()
    assert allocator.requested_bytes == allocator.reserved_bytes == 0


@pytest.mark.parametrize(
    ("gpu", "dtype", "key_heads", "masked", "backend"),
    [
        (H100, torch.bfloat16, 2, True, "cudnn"),
        (A100, torch.bfloat16, 2, False, "flash"),
        (A100, torch.float16, 4, True, "efficient"),
        (H100, torch.float32, 4, False, "efficient"),
        (H100, torch.float32, 2, False, "softmax"),
        (replace(H100, cudnn_version=91002), torch.bfloat16, 2, False, "flash"),
        (B200, torch.bfloat16, 2, False, "cudnn"),
        (RTX_5060, torch.bfloat16, 2, False, "flash"),
        (T4, torch.float16, 4, False, "efficient"),
        (T4, torch.float16, 2, False, "softmax"),
        (T4, torch.bfloat16, 4, False, "softmax"),
    ],
)
def test_attention_takes_the_backend_of_the_gpu(gpu, dtype, key_heads, masked, backend):
    with recorded(gpu) as events:
        query, key = (torch.empty(1, heads, 100, 64, dtype=dtype, requires_grad=True) for heads in (4, key_heads))
        mask = torch.ones(100, 100, dtype=torch.bool) if masked else None
        functional.scaled_dot_product_attention(query, key, key, mask, enable_gqa=True).sum().backward()
    assert made(events, backend)
    assert key.grad.shape == key.shape


@pytest.mark.parametrize(("version", "backend"), [((2, 13), "softmax"), ((2, 14), "efficient")])
@pytest.mark.parametrize(("key_heads", "enable_gqa"), [(2, True), (1, False)])
def test_efficient_attention_takes_grouped_heads_from_torch_2_14(version, backend, key_heads, enable_gqa):
    with recorded(replace(H100, torch_version=version)) as events:
        query, key = (torch.empty(1, heads, 100, 64) for heads in (4, key_heads))
        output = functional.scaled_dot_product_attention(query, key, key, is_causal=True, enable_gqa=enable_gqa)
    assert made(events, backend)
    assert output.shape == query.shape


@pytest.mark.parametrize(
    ("gpu", "version", "expected_kib"),
    [
        (H100, (2, 11), [32768, 1024]),
        (B200, (2, 11), [8320, 1024]),
        (RTX_5060, (2, 11), [8320, 1024]),
        (RTX_5060, (2, 12), [32768]),
        (A100, (2, 14), [8320]),
    ],
)
def test_workspaces_follow_the_gpu_and_the_version_of_torch(gpu, version, expected_kib):
    with recorded(replace(gpu, torch_version=version)) as events:
        matrix = torch.empty(64, 64)
        functional.linear(matrix, matrix, matrix[0])
    assert [block.size_bytes / 1024 for block in made(events, "workspace")] == expected_kib


def test_another_librarys_autocast_kernels_are_left_alone():
    """torchvision has some, and transformers imports it wherever it is installed."""
    with torch.library._scoped_library("other", "FRAGMENT") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: 2 * x, "AutocastCPU")
        with recorded() as events:
            torch.empty(128)
    assert made(events, "empty")


def test_a_dropout_that_drops_nothing_copies_nothing():
    with recorded():
        x = torch.empty(8, 128)
        assert functional.dropout(x, training=False) is functional.dropout(x, 0.0) is x


def test_heads_that_are_only_broadcast_take_unfused_attention():
    with recorded() as events:
        query, key = (torch.empty(1, heads, 100, 64, dtype=torch.float16) for heads in (4, 1))
        functional.scaled_dot_product_attention(query, key, key, is_causal=True)
    assert made(events, "softmax")


@pytest.mark.parametrize(
    ("dtype", "shape", "key_heads", "on_an_h100"),
    [
        (torch.float16, (8, 16, 512, 64), 16, 17_039_616),
        (torch.bfloat16, (2, 9, 512, 64), 3, 4_755_712),
        (torch.float32, (2, 64, 512, 96), 64, 33_570_816),
    ],
)
def test_the_workspace_of_attentions_backward_pass_is_as_measured(dtype, shape, key_heads, on_an_h100):
    with recorded() as events:
        shapes = shape, (shape[0], key_heads, *shape[2:])
        query, key = (torch.empty(one, dtype=dtype, requires_grad=True) for one in shapes)
        functional.scaled_dot_product_attention(query, key, key, is_causal=True, enable_gqa=True).sum().backward()
    assert max(block.size_bytes for block in made(events, "scratch")) == on_an_h100


def test_cuda_paths_are_taken_while_recording_and_only_then():
    def run():
        x = torch.empty(8, 128, dtype=torch.float16, requires_grad=True)
        with torch.autocast("cpu", torch.float16):
            return functional.dropout(x).grad_fn.name(), x.pow(2).dtype, x.softmax(-1).dtype

    before = run()
    with recorded() as events:
        assert run() == ("NativeDropoutBackward0", torch.float32, torch.float32) != before
    assert len(made(events, "_to_copy")) == 1, "softmax widens fp16 by itself"
    assert run() == before


def test_gradients_are_summed_in_place_where_autograd_really_does_so():
    def backward():
        x = torch.empty(256, 256, requires_grad=True)
        y = x.sin()
        (y.cos().sum() + y.exp().sum() + y.view(-1).tanh().sum()).backward()

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        backward()
    names = [event.name for event in profile.events() if event.cpu_parent and "autograd" in event.cpu_parent.name]
    with recorded() as events:
        backward()
    assert names.count("aten::add_") == 1
    assert len([one for one in made(events, "add") if one.shape]) == names.count("aten::add") == 1


@pytest.mark.parametrize("read", [torch.Tensor.item, lambda x: x.tolist(), torch.nonzero])
def test_a_read_of_values_that_were_never_computed_is_refused(read):
    expected = read(torch.ones(1) * 2)
    with recorded():
        assert read(torch.ones(1) * 2) == expected
        with pytest.raises(Unpredictable, match="reads weights or activations"):
            read(torch.empty(1) * 2)


def test_endless_and_enormous_programs_are_refused(monkeypatch):
    monkeypatch.setattr(recording, "MAX_EVENTS", 100)
    with recorded(), pytest.raises(Unpredictable, match="more than 100 times"):
        [torch.empty(1) for _ in range(200)]
    with recorded(), pytest.raises(Unpredictable, match=r"tensor of 16\.0 TiB"):
        torch.empty(2**42)


def test_roles_add_up_to_the_peak_and_equal_their_closed_forms():
    prediction = predict(replace(PHI, optimizer=Optimizer.ADAMW), H100)
    gradients = prediction.by_role(prediction.phases["backward 2"].held)
    assert gradients[Role.STATE] == 2 * gradients[Role.GRADIENTS]
    assert gradients[Role.WORKSPACES] == 65 * MIB
    assert sum(prediction.by_role(prediction.peak.held).values()) == prediction.peak.requested_bytes
    assert prediction.peak.phase == "backward 2"


def test_a_mixture_of_experts_is_predicted_in_any_precision():
    config = json.dumps(SMALL | {"model_type": "mixtral", "num_key_value_heads": 2})
    job = Job("experts", config, 1, 64, Precision.FP16, Optimizer.NONE, Attention.SDPA)
    fp16, bf16 = (predict(replace(job, precision=precision), H100) for precision in (Precision.FP16, Precision.BF16))
    assert fp16.phases["forward"].requested_bytes == bf16.phases["forward"].requested_bytes


def test_the_largest_batch_fits_and_the_next_does_not():
    job, limit = replace(PHI, optimizer=Optimizer.NONE), 400 * MIB
    known = predict(job, H100)
    batch = largest_batch(job, known, H100, limit, max_batch=1000)
    assert [fits(predict(replace(job, batch=size), H100).events, limit, H100) for size in (batch, batch + 1)] == [
        True,
        False,
    ]
    assert largest_batch(job, known, H100, limit, max_batch=job.batch) == job.batch
    assert largest_batch(job, known, H100, 30 * MIB, max_batch=1000) == 0
