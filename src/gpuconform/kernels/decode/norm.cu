// RMS norm, or layer norm if there is a `shift`.
//
// Layout: x and y are dense [rows, width]; gain and shift are [width]. The width is a multiple of 8, up to 8192.
// Work: a block for each row, in whole warps. A thread keeps 8 neighbours in registers, so the row is read once.

#include "../../device/half.cuh"
#include "../../device/overlap.cuh"
#include "lanes.cuh"

struct Epsilon {
  float value;
};

__device__ inline float sum_over_block(float value, float (&warp_sums)[32]) {
  const unsigned lane = threadIdx.x % 32;
  value = sum_over_lanes<1, 32>(value);
  if (lane == 0) warp_sums[threadIdx.x / 32] = value;
  __syncthreads();
  return sum_over_lanes<1, 32>(lane < blockDim.x / 32 ? warp_sums[lane] : 0.0f);
}

extern "C" __global__ void __launch_bounds__(1024)
    normalize(const Vector* x, const Vector* gain, const Vector* shift, Vector* y, long long width, Epsilon epsilon) {
  __shared__ float sums[32], squares[32];
  let_next_kernel_start();
  const bool inside = threadIdx.x < width / VECTOR;
  const long long at = blockIdx.x * (width / VECTOR) + threadIdx.x;
  Vector input = {}, gains = {}, shifts = {};
  if (inside) {
    gains = gain[threadIdx.x];
    if (shift) shifts = shift[threadIdx.x];
  }
  wait_for_earlier_kernels();
  if (inside) input = x[at];

  float values[VECTOR], sum = 0, square = 0;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) sum += values[i] = element_of(input, i);
  const float mean = shift ? sum_over_block(sum, sums) / float(width) : 0.0f;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    values[i] -= mean;
    square += values[i] * values[i];
  }
  const float scale = rsqrtf(sum_over_block(inside ? square : 0.0f, squares) / float(width) + epsilon.value);
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) values[i] = values[i] * scale * element_of(gains, i) + element_of(shifts, i);
  if (inside) y[at] = rounded_vector(values);
}
