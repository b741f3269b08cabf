// y [m, n] = x [m, k] times quantized weights [n, k] for up to BATCH * 8 rows, where reading the weights is all the
// work. It takes the records of records.cuh, on mma.m16n8k16 (sm_80 and later). k is a multiple of 8.
//
// A block makes TILES * 16 outputs, and its warps divide the steps of k. Each loads its weights one step early,
// and has that step's activations copied to shared memory of its own. An earlier prefetch into L2 gains nothing.
// Each group's sum is scaled in fp32, and the warps' sums are added in a fixed order, so results repeat bit for bit.

#include "../../device/overlap.cuh"
#include "records.cuh"

// Sixteen bytes of padding put the rows of one ldmatrix, and the lanes that store their sums, into different banks.
constexpr int ROW_BYTES = 128 * 2 + 16;

union WarpStorage {
  char activations[BATCH * 8][ROW_BYTES];
  float sums[BATCH * 8][TILES * 16 + 4];
};
static_assert(WARPS * sizeof(WarpStorage) <= SHARED_BYTES);

// Copies sixteen bytes, of which all but the first `bytes` are not read and become zeros. It is predicated, since a
// branch would cost more than the copy.
__device__ inline void start_copy_if(bool wanted, Address shared, const void* global, int bytes) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.ca.shared.global [%0], [%1], 16, %2; }" ::"r"(shared),
               "l"(global), "r"(bytes), "r"(int(wanted))
               : "memory");
}

__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

extern "C" __global__ void __launch_bounds__(WARPS * 32, RESIDENT_BLOCKS)
narrow(const Half* x, const char* __restrict__ records, const Half* bias, const Half* residual, Half* y, Offset rows,
       Offset n, Offset columns) {
  extern __shared__ __align__(16) char memory[];
  WarpStorage* const storage = reinterpret_cast<WarpStorage*>(memory);
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, int(threadIdx.x / 32), 0);
  const int m = int(rows), k = int(columns), steps = (k + 127) / 128;
  const Offset first_tile = Offset(blockIdx.x) * TILES;
  static_assert(4 % TILES == 0, "a block's tiles lie in one record");
  const char* const first_record = records + first_tile / 4 * steps * RECORD_BYTES;
  const int tile = int(first_tile % 4);

  const auto fetch_weights = [&](int step, LaneWeights (&weights)[TILES]) {
    if (step >= steps) return;
#pragma unroll
    for (int t = 0; t < TILES; ++t)
      weights[t] = load_weights<true>(first_record + Offset(step) * RECORD_BYTES, tile + t, lane);
  };
  // Half a warp copies a row. Rows past m are never copied, and the last one is multiplied in their place.
  const Address own = address_of(storage[warp].activations), copy_to = own + lane / 16 * ROW_BYTES + lane % 16 * 16;
  int column = warp * 128 + lane % 16 * 8;
  const Half* copy_from = x + Offset(lane / 16) * k + column;
  const auto fetch_activations = [&](int step) {
    if (step >= steps) return;
    const Half* from = copy_from;
#pragma unroll
    for (int row = 0; row < BATCH * 8; row += 2, from += 2 * Offset(k)) {
      if (row == 2 && m <= 2) break;
      start_copy_if(row < m - lane / 16, copy_to + row * ROW_BYTES, from, column < k ? 16 : 0);
    }
    column += WARPS * 128, copy_from += WARPS * 128;
  };

  float sums[TILES][BATCH][4] = {};
  const auto multiply = [&](int step, const LaneWeights (&weights)[TILES], LaneWeights (&next)[TILES]) {
    uint4 activations[BATCH][4];
    wait_for_copies();
    __syncwarp();
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
      const Address row = own + min(b * 8 + lane % 8, m - 1) * ROW_BYTES + lane / 8 * 16;
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) activations[b][pair] = load_fragments(row + pair * 64);
    }
    __syncwarp();
    fetch_activations(step + WARPS);
    fetch_weights(step + WARPS, next);
#pragma unroll
    for (int t = 0; t < TILES; ++t)
#pragma unroll
      for (int g = 0; g < GROUPS; ++g)
        add_group<4 / GROUPS>(sums[t], weights[t].codes, g, weights[t].scales[g],
                              ZEROS ? weights[t].zeros[g] : BOTH_MIDPOINT, activations);
  };

  // Two sets of registers take turns: copying one to the other would wait for loads that are still under way.
  LaneWeights even[TILES] = {}, odd[TILES] = {};
  let_next_kernel_start();
  fetch_weights(warp, even);
  wait_for_earlier_kernels();
  fetch_activations(warp);
#pragma unroll 1
  for (int step = warp; step < steps; step += 2 * WARPS) {
    multiply(step, even, odd);
    if (step + WARPS >= steps) break;
    multiply(step + WARPS, odd, even);
  }

#pragma unroll
  for (int t = 0; t < TILES; ++t)
#pragma unroll
    for (int b = 0; b < BATCH; ++b)
#pragma unroll
      for (int i = 0; i < 4; ++i)
        storage[warp].sums[b * 8 + lane % 4 * 2 + i % 2][t * 16 + i / 2 * 8 + lane / 4] = sums[t][b][i];
  __syncthreads();
  for (int i = threadIdx.x; i < m * TILES * 16; i += WARPS * 32) {
    const int row = i / (TILES * 16), output = i % (TILES * 16);
    const Offset y_column = first_tile * 16 + output;
    if (y_column >= n) continue;
    float sum = 0;
#pragma unroll
    for (int w = 0; w < WARPS; ++w) sum += storage[w].sums[row][output];
    y[row * n + y_column] = to_half(with_addends(sum, bias, residual, row, y_column, n));
  }
}
