// y [m, n] = x [m, k] times quantized weights [n, k], on tensor cores (mma.m16n8k16, sm_80 and later).
//
// Weights take the 16-row side of the instruction, so that a small m wastes only part of the 8-column side. They
// are cut into tiles of 16 rows by 128 columns: [n / 16, k / 128, BITS / 2, 32 lanes] vectors of A fragments (see
// fragments.cuh). Columns are ordered so that a lane's B fragments for two instructions are 16 consecutive bytes of x;
// such a pair covers 32 columns, and so never spans two groups.
// scales and zeros are [n / 16, groups, 8] pairs, for rows r and r + 8. GROUP is 0 for one group a row.
//
// A block makes TILES * 16 outputs for each of BATCH * 8 rows of x, and its warps divide k. Codes become exact
// integers, each group's sum is scaled in fp32, and the warps' sums are added in shared memory in a fixed order, so
// results repeat bit for bit. RESIDENT_BLOCKS blocks should fit on a multiprocessor, which limits the registers.

#include "fragments.cuh"

constexpr int PAIRS_PER_GROUP = GROUP ? GROUP / 32 : 4, GROUPS_PER_TILE = 4 / PAIRS_PER_GROUP;

// One lane's part of a block's weights, for 128 columns.
struct Step {
  uint4 codes[TILES][STEP_VECTORS];
  Half2 scales[TILES][GROUPS_PER_TILE], zeros[TILES][GROUPS_PER_TILE];
};

extern "C" __global__ void __launch_bounds__(WARPS * 32, RESIDENT_BLOCKS)
gemm(const uint4* __restrict__ codes, const Half2* __restrict__ scales, const Half2* __restrict__ zeros,
     const uint4* __restrict__ x, Half* __restrict__ y, Offset m, Offset n, Offset k, const Half* bias,
     const Half* residual) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, row = lane / 4, quad = lane % 4;
  const int steps = int(k / 128), groups = GROUP ? steps * GROUPS_PER_TILE : 1;
  const unsigned batches = unsigned((m + BATCH * 8 - 1) / (BATCH * 8));
  const Offset first_x = Offset(blockIdx.x % batches) * BATCH * 8, first_tile = Offset(blockIdx.x / batches) * TILES;

  // Weights are fetched a step ahead. Within one step the compiler would delay each load until it is needed.
  Step next = {};
  const auto fetch = [&](int step) {
    if (step >= steps) return;
#pragma unroll
    for (int t = 0; t < TILES; ++t) {
#pragma unroll
      for (int v = 0; v < STEP_VECTORS; ++v)
        next.codes[t][v] = __ldcs(codes + (((first_tile + t) * steps + step) * STEP_VECTORS + v) * 32 + lane);
#pragma unroll
      for (int g = 0; g < GROUPS_PER_TILE; ++g) {
        const Offset entry = ((first_tile + t) * groups + (GROUP ? step * GROUPS_PER_TILE + g : 0)) * 8 + row;
        next.scales[t][g] = scales[entry];
        if (ZEROS) next.zeros[t][g] = zeros[entry];
      }
    }
  };
  fetch(warp);

  float sums[TILES][BATCH][4] = {};
#pragma unroll 1
  for (int step = warp; step < steps; step += WARPS) {
    const Step weights = next;
    uint4 activations[BATCH][4];
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
      const Offset x_row = first_x + b * 8 + row;
#pragma unroll
      for (int pair = 0; pair < 4; ++pair)
        activations[b][pair] = x_row < m ? x[(x_row * steps + step) * 16 + pair * 4 + quad] : uint4{};
    }
    fetch(step + WARPS);
#pragma unroll
    for (int t = 0; t < TILES; ++t)
#pragma unroll
      for (int g = 0; g < GROUPS_PER_TILE; ++g)
        add_group<PAIRS_PER_GROUP>(sums[t], weights.codes[t], g, weights.scales[t][g],
                                   ZEROS ? weights.zeros[t][g] : BOTH_MIDPOINT, activations);
  }

  // Four floats of padding put the lanes of a warp into different banks.
  __shared__ float partials[WARPS][BATCH * 8][TILES * 16 + 4];
#pragma unroll
  for (int t = 0; t < TILES; ++t)
#pragma unroll
    for (int b = 0; b < BATCH; ++b)
#pragma unroll
      for (int i = 0; i < 4; ++i) partials[warp][b * 8 + quad * 2 + i % 2][t * 16 + i / 2 * 8 + row] = sums[t][b][i];
  __syncthreads();
  for (int i = threadIdx.x; i < BATCH * 8 * TILES * 16; i += WARPS * 32) {
    const int x_row = i / (TILES * 16), output = i % (TILES * 16);
    if (first_x + x_row >= m || first_tile * 16 + output >= n) continue;
    float sum = 0;
#pragma unroll
    for (int w = 0; w < WARPS; ++w) sum += partials[w][x_row][output];
    if (FUSED) sum = with_addends(sum, bias, residual, first_x + x_row, first_tile * 16 + output, n);
    y[(first_x + x_row) * n + first_tile * 16 + output] = to_half(sum);
  }
}
