// The MLP's activation, times `factor` if there is one.
//
// Layout: x and factor are [rows, width] with `stride` elements from row to row, so both can be halves of one product.
// y is dense. Width and stride are multiples of 8.
// Work: a thread for each 8 neighbours.

#include "../../device/half.cuh"
#include "../../device/overlap.cuh"
#include "lanes.cuh"

enum Kind { SILU, GELU, GELU_TANH };

__device__ inline float activated(float x, int kind) {
  if (kind == GELU) return 0.5f * x * (1.0f + erff(x * 0.70710678f));
  // (1 + tanh(z)) / 2 is the logistic function of 2z.
  const float argument = kind == SILU ? x : 1.59576912f * (x + 0.044715f * x * x * x);
  return x / (1.0f + expf(-argument));
}

extern "C" __global__ void activate(const Vector* x, const Vector* factor, Vector* y, long long rows, long long width,
                                    long long stride, long long kind) {
  let_next_kernel_start();
  wait_for_earlier_kernels();

  const unsigned vectors = width / VECTOR, at = blockIdx.x * blockDim.x + threadIdx.x, row = at / vectors;
  if (row >= rows) return;
  const long long from = row * (stride / VECTOR) + at % vectors;
  const Vector input = x[from];
  Vector factors = {};
  if (factor) factors = factor[from];
  float values[VECTOR];
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    values[i] = activated(element_of(input, i), kind) * (factor ? element_of(factors, i) : 1.0f);
  }
  y[at] = rounded_vector(values);
}
