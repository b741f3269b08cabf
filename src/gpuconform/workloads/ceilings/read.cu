// Reads memory as fast as it can be read, and leaves proof that it did.
//
// words is [warps, LOADS, 32] vectors of four. A warp adds up its part, modulo 2^32, into one of the sums. No
// load depends on another, so each thread has several under way.

extern "C" __global__ void add_up(const uint4* __restrict__ words, unsigned* __restrict__ sums) {
  const long long warp = (long long)blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  uint4 loaded[LOADS];
#pragma unroll
  for (int i = 0; i < LOADS; ++i) loaded[i] = words[(warp * LOADS + i) * 32 + lane];
  unsigned sum = 0;
#pragma unroll
  for (int i = 0; i < LOADS; ++i) sum += loaded[i].x + loaded[i].y + loaded[i].z + loaded[i].w;
#pragma unroll
  for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  if (lane == 0) sums[warp] = sum;
}
