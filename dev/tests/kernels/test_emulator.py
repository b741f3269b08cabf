"""The emulator sees the faults that it claims to see, and agrees with kernels that have run on a GPU."""

import emulator
import pytest
import torch

from gpuconform.built_in import our_convolutions
from gpuconform.core.levels import Level
from gpuconform.device import cuda
from gpuconform.numerics.checks import within_bounds
from gpuconform.operators.conv2d.probe_cases import GENERAL, RAGGED
from gpuconform.operators.conv2d.problems import problem

FAULTY = """
extern "C" __global__ void reverse(const float* x, float* y, long long fault) {
  __shared__ __align__(16) float staged[64];
  extern __shared__ float extra[];
  const int i = threadIdx.x;
  if (fault == 1) y[i + 1] = 0;
  if (fault == 2) y[i] = x[i - 1];
  if (fault == 3) y[i] = reinterpret_cast<const float2*>(x + 1)->y;
  if (fault == 4) extra[i] = 0;
  start_copy<4>(address_of(staged + i), x + i);
  commit_copies();
  if (fault != 5) wait_for_groups<0>();
  if (fault == 6) __syncwarp();
  else if (fault == 7 && i == 0) __syncwarp();
  else __syncthreads();
  y[i] = staged[63 - i];
  if (fault != 8) __syncthreads();
  staged[i] = 0;
}
"""
FAULTS = {
    1: "a write of 4 bytes outside",
    2: "a read of 4 bytes outside",
    3: "misaligned",
    4: "a write of 4 bytes outside",
    5: "while a copy into it is under way",
    6: "a race with thread",
    7: "different barriers",
    8: "a race with thread",
}


def reverse(root, fault):
    source = cuda.Source("reverse.cu", (root / "src/gpuconform/device/shared.cuh").read_text() + FAULTY)
    x, y = torch.arange(64.0), torch.empty(64)
    with emulator.emulated():
        source.launch("reverse", 2, 64, x, y, fault, shared_bytes=63 * 4)
    return y


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_and_the_next_launch_is_sound(root, fault):
    with pytest.raises(emulator.Fault, match=FAULTS[fault]):
        reverse(root, fault)
    assert reverse(root, 0).tolist() == list(range(63, -1, -1))


@pytest.mark.parametrize("name", ["direct", "im2col", "fft", "winograd"])
def test_the_plain_convolutions_conform(cpu, name):
    (subject,) = (emulator.as_subject(one) for one in our_convolutions(cpu, Level.SMOKE) if one.name == name)
    inputs, answer = problem(subject, RAGGED if name == "winograd" else GENERAL, cpu, seed=0)
    assert not any(finding.failure for finding in within_bounds(subject.function(*inputs), answer, subject))
