// y [m, n] = x [m, k] times quantized weights [n, k] for up to ROWS rows, which is 8 or 16, on Hopper. It takes the
// records of records.cuh, on mma.m16n8k16. k is a multiple of 8, and n of 2.
//
// A block makes TILES * 16 outputs, and its warps divide the steps of k. Each keeps two runs of tiles on their way to
// its registers, from before the earlier kernels end, and the activations of DEPTH steps on theirs to shared memory.
// Each group's sum is scaled in fp32, and the warps' sums are added in a fixed order, so results repeat bit for bit.

#include "../../device/overlap.cuh"
#include "../../device/tma.cuh"
#include "../../device/warpgroups.cuh"
#include "outputs.cuh"
#include "records.cuh"

constexpr int BATCH = ROWS / 8, RUN = TILES < 2 ? TILES : 2, RUNS = TILES / RUN;
static_assert(RUNS <= 2 && DEPTH <= 2, "what is in flight is of one step, or of two");

// A step's activations come by TMA, as two swizzled boxes. Padding puts the lanes that store sums into different banks.
constexpr int SLOT_BYTES = ROWS * 256, SUMS_WIDTH = TILES * 16 + 4;

// A thread writes one pair of outputs in every ROWS_APART rows.
constexpr int PAIRS = TILES * 8, ROWS_APART = WARPS * 32 / PAIRS, WRITES = (ROWS + ROWS_APART - 1) / ROWS_APART;

extern "C" __global__ void __launch_bounds__(WARPS * 32, RESIDENT_BLOCKS)
narrow(const __grid_constant__ TensorMap map, const char* __restrict__ records,
       const Half2* biases, const Half2* residual, Half2* y, Offset rows, Offset pairs, Offset columns,
       Offset step_bytes, Offset bytes_a_warp) {
  // Each warp has `warp_bytes` for its activations, and later for its sums. Their barriers follow.
  extern __shared__ __align__(1024) char memory[];
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, int(threadIdx.x / 32), 0);
  const int m = int(rows), k = int(columns), steps = (k + 127) / 128;
  const int warp_bytes = int(bytes_a_warp);
  const Address own = address_of(memory + warp * warp_bytes);
  Barrier* const arrived = reinterpret_cast<Barrier*>(memory + WARPS * warp_bytes) + warp * DEPTH;
  let_next_kernel_start();

  const char* weights_from = records + warp * step_bytes + Offset(blockIdx.x) * TILES * RECORD_BYTES;
  const auto fetch_weights = [&](int step, int run, LaneWeights (&weights)[RUN]) {
    if (step < steps)
#pragma unroll
      for (int t = 0; t < RUN; ++t) weights[t] = load_weights<true>(weights_from + (run * RUN + t) * RECORD_BYTES, lane);
    if (run == RUNS - 1) weights_from += WARPS * step_bytes;
  };
  const auto fetch_activations = [&](int step, int slot) {
    const Address to = own + slot * SLOT_BYTES;
    if (step >= steps || !elected()) return;
    arrive_expecting(arrived[slot], m * 256);
    copy_box(to, map, step * 128, 0, arrived[slot]);
    copy_box(to + SLOT_BYTES / 2, map, step * 128 + 64, 0, arrived[slot]);
  };

  // Two sets of registers take turns: copying one to the other would wait for loads that are still under way.
  LaneWeights weights[2][RUN] = {};
  fetch_weights(warp, 0, weights[0]);
  fetch_weights(warp + 1 / RUNS * WARPS, 1 % RUNS, weights[1]);
  if (threadIdx.x == 0) prefetch_map(map);
  if (lane < DEPTH) start_barrier(arrived[lane], 1);
  show_writes_to_async_units();
  __syncwarp();
  // Rows past m are whatever lies there. Their sums are never read.
  Address fragments = own + lane % 8 * 128 + (lane / 8 ^ lane % 8) * 16;
  pin(fragments);
  wait_for_earlier_kernels();
#pragma unroll
  for (int slot = 0; slot < DEPTH; ++slot) fetch_activations(warp + slot * WARPS, slot);

  const auto own_outputs = [&] {
    return ColumnPair({biases, residual, y, rows, pairs}, threadIdx.x / PAIRS,
                      Offset(blockIdx.x) * PAIRS + threadIdx.x % PAIRS, ROWS);
  };
  Half2 bias, residuals[WRITES];
  const auto fetch_addends = [&] {
    const ColumnPair to = own_outputs();
    bias = to.bias();
#pragma unroll
    for (int i = 0; i < WRITES; ++i) residuals[i] = to.residual(i * ROWS_APART);
  };
  // Only a block that has a multiprocessor to itself has the registers to hold its addends for so long.
  if (RESIDENT_BLOCKS == 1) fetch_addends();

  float sums[TILES][BATCH][4] = {};
  int tries_left = MAX_TRIES;
  const auto multiply = [&](int step, unsigned round, int odd) {
    const int slot = DEPTH == 1 ? 0 : RUNS == 1 ? odd : round % 2;
    wait_on(arrived[slot], round / DEPTH, tries_left);
    uint4 activations[BATCH][4];
    unsigned loaded = tries_left;
#pragma unroll
    for (int b = 0; b < BATCH; ++b)
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const Address row = fragments + slot * SLOT_BYTES + b * 8 * 128;
        activations[b][pair] = load_fragments((row ^ pair % 2 * 64) + pair / 2 * ROWS * 128);
        loaded |= activations[b][pair].w;
      }
    // A load can queue behind those of weights for so long that TMA overwrites its slot first. The vote holds
    // whenever tries are left, but needs every load's result, and so keeps the copy back until they are in.
    __syncwarp();
    if (__all_sync(~0u, loaded != 0)) fetch_activations(step + DEPTH * WARPS, slot);
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      auto& set = weights[run + odd];
#pragma unroll
      for (int t = 0; t < RUN; ++t)
#pragma unroll
        for (int g = 0; g < GROUPS; ++g)
          add_group<4 / GROUPS>(sums[run * RUN + t], set[t].codes, g, set[t].scales[g], set[t].zeros[g], activations);
      fetch_weights(step + 2 / RUNS * WARPS, run, set);
    }
  };
#pragma unroll 1
  for (int step = warp, round = 0; step < steps; step += WARPS, ++round) {
    multiply(step, round, 0);
    if constexpr (RUNS == 1) {
      if ((step += WARPS) >= steps) break;
      multiply(step, ++round, 1);
    }
  }
  if (tries_left <= 0) __trap();

  const auto sums_of = [&](int w, int row) {
    return reinterpret_cast<float2*>(memory + w * warp_bytes) + row * (SUMS_WIDTH / 2);
  };
#pragma unroll
  for (int b = 0; b < BATCH; ++b)
#pragma unroll
    for (int i = 0; i < 2; ++i)
#pragma unroll
      for (int t = 0; t < TILES; ++t)
        if (const int row = b * 8 + lane % 4 * 2 + i; row < m)
          sums_of(warp, row)[t * 8 + lane / 4] = {sums[t][b][i], sums[t][b][i + 2]};
  if (RESIDENT_BLOCKS > 1) fetch_addends();
  const ColumnPair to = own_outputs();
  __syncthreads();
  if (to.rows <= 0) return;
  float2 totals[WRITES] = {};
#pragma unroll
  for (int i = 0; i < WRITES; ++i)
#pragma unroll
    for (int w = 0; w < WARPS; ++w) {
      const float2 part = sums_of(w, min(i * ROWS_APART + int(threadIdx.x / PAIRS), m - 1))[threadIdx.x % PAIRS];
      totals[i].x += part.x, totals[i].y += part.y;
    }
#pragma unroll
  for (int i = 0; i < WRITES; ++i) {
    add(totals[i].x, totals[i].y, bias), add(totals[i].x, totals[i].y, residuals[i]);
    to.write(i * ROWS_APART, totals[i].x, totals[i].y);
  }
}
