// y [m, n] = x [m, k] times quantized weights [n, k], in fp32 FMA with no tensor cores.
//
// codes is [n, k] of BITS bits, the first in the lowest. scales and zeros are [n, groups]; GROUP is 0 for one
// group a row. k is a multiple of 128, and the tables are padded to whole blocks of rows.
//
// A warp makes ROWS outputs for each of BATCH rows of x. Each lane takes 32 consecutive columns at a time, which
// is one or two 16-byte loads and never spans two groups. Codes become exact integers, the scale multiplies
// their sum, and the lanes' sums are added in a fixed order, so results repeat bit for bit.

#include "../../device/half.cuh"

// Converts by a magic number: a code that is ORed into the fraction of 2^(23 - bit), at that bit, adds its own value.
__device__ constexpr unsigned magic_bits(int bit) { return unsigned(127 + 23 - bit) << 23; }
__device__ constexpr float magic(int bit) { return float(1 << (23 - bit)); }

extern "C" __global__ void __launch_bounds__(WARPS * 32)
gemv(const uint4* __restrict__ codes, const Half* __restrict__ scales, const Half* __restrict__ zeros,
     const uint4* __restrict__ x, Half* __restrict__ y, Offset m, Offset n, Offset k, const Half* bias,
     const Half* residual) {
  const int lane = threadIdx.x % 32, vectors = int(k / 32), groups = GROUP ? int(k) / (GROUP ? GROUP : 1) : 1;
  const unsigned batches = unsigned((m + BATCH - 1) / BATCH);
  const Offset first_x = Offset(blockIdx.x % batches) * BATCH;
  const Offset first_row = (Offset(blockIdx.x / batches) * WARPS + threadIdx.x / 32) * ROWS;

  float sums[BATCH][ROWS] = {};
#pragma unroll UNROLL
  for (int vector = lane; vector < vectors; vector += 32) {
    const int group = GROUP ? vector / (GROUP ? GROUP / 32 : 1) : 0;
    unsigned words[ROWS][BITS];
    float scale[ROWS], zero[ROWS], partial[BATCH][ROWS] = {};
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
#pragma unroll
      for (int v = 0; v < BITS / 4; ++v) {
        const uint4 q = __ldcs(codes + ((first_row + r) * vectors + vector) * (BITS / 4) + v);
        words[r][4 * v] = q.x, words[r][4 * v + 1] = q.y, words[r][4 * v + 2] = q.z, words[r][4 * v + 3] = q.w;
      }
      scale[r] = to_float(scales[(first_row + r) * groups + group]);
      zero[r] = ZEROS ? to_float(zeros[(first_row + r) * groups + group]) : float(1 << (BITS - 1));
    }
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      float activations[BATCH][8];
#pragma unroll
      for (int b = 0; b < BATCH; ++b) {
        const uint4 v = x[(min(first_x + b, m - 1) * vectors + vector) * 4 + w];
        const Half2 pairs[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
        for (int i = 0; i < 8; ++i) activations[b][i] = to_float(Half(pairs[i / 2] >> i % 2 * 16));
      }
#pragma unroll
      for (int r = 0; r < ROWS; ++r)
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int position = (w * 8 + i) * BITS, bit = position % 16;
          const unsigned half_word = words[r][position / 32] >> position % 32 / 16 * 16;
          const unsigned bits = mask_and_set(half_word, ((1u << BITS) - 1) << bit, magic_bits(bit));
          const float weight = __uint_as_float(bits) - (magic(bit) + zero[r]);
#pragma unroll
          for (int b = 0; b < BATCH; ++b) partial[b][r] = fmaf(activations[b][i], weight, partial[b][r]);
        }
    }
#pragma unroll
    for (int b = 0; b < BATCH; ++b)
#pragma unroll
      for (int r = 0; r < ROWS; ++r) sums[b][r] = fmaf(partial[b][r], scale[r], sums[b][r]);
  }

#pragma unroll
  for (int b = 0; b < BATCH; ++b)
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      float sum = sums[b][r];
      for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
      if (lane == 0 && first_x + b < m && first_row + r < n) {
        if (FUSED) sum = with_addends(sum, bias, residual, first_x + b, first_row + r, n);
        y[(first_x + b) * n + first_row + r] = to_half(sum);
      }
    }
}
