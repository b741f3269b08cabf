// Reads a buffer of 16-byte vectors once and does nothing with it: no product of those weights can be faster.
//
// The grid strides through the buffer, with four loads of each thread in flight. Launched with `overlap`, it reads
// while earlier kernels still run, as a product may read its weights, and waits for them only before it ends.

#include "../../device/overlap.cuh"

extern "C" __global__ void read_floor(const uint4* __restrict__ vectors, long long count, unsigned* sink) {
  let_next_kernel_start();
  const long long stride = (long long)gridDim.x * blockDim.x;
  unsigned mixed = 0;
#pragma unroll 1
  for (long long first = (long long)blockIdx.x * blockDim.x + threadIdx.x; first < count; first += 4 * stride) {
    uint4 v[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (first + i * stride < count) v[i] = __ldcs(vectors + first + i * stride);
#pragma unroll
    for (int i = 0; i < 4; ++i) mixed ^= v[i].x ^ v[i].y ^ v[i].z ^ v[i].w;
  }
  wait_for_earlier_kernels();
  // The compiler cannot know how seldom this holds, so it must keep the loads.
  if (mixed == 0x5bd1e995u) *sink = mixed;
}
