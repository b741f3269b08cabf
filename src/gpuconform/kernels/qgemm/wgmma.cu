// y [m, n] = x [m, k] times quantized weights [n, k], on Hopper's warpgroup tensor cores. Compiles for sm_90a only;
// gemm.cu is the portable kernel. It takes the records of records.cuh. k is a multiple of 8, and n of 2.
//
// A tile is ROWS rows of x by up to WARPGROUPS times 64 outputs; a warpgroup is four warps. Tiles differ in width by
// one warpgroup, so that their number can suit the GPU, and a block takes one after another. Two more warps have TMA
// keep STAGES steps of weights and activations in shared memory, across tiles. Weights are scaled, and so rounded once,
// in registers, for CHUNK instructions at a time while the previous ones run. If there are few tiles, the `split`
// blocks of a cluster divide the k of one, and add their sums in a fixed order, so results repeat bit for bit.

#include "../../device/overlap.cuh"
#include "hopper.cuh"
#include "outputs.cuh"
#include "records.cuh"

constexpr int MAX_WARPS = WARPGROUPS * 4, BOX_BYTES = ROWS * 128, CHUNK = 4;

// A lane's sums come in patches of two rows by two outputs, one in every eight rows.
constexpr int PATCHES = ROWS / 8, PATCHES_AT_ONCE = ROWS < 256 ? 4 : 8;

// The widest instruction needs more registers than an even share, and gets those of a whole warpgroup of fetchers.
constexpr bool TRADES_REGISTERS = FETCHING_WARPS == 4;
static_assert(!TRADES_REGISTERS || WARPGROUPS == 2, "each thread starts with 168 registers");

union Shared {
  struct {
    char boxes[STAGES][2][BOX_BYTES];
    char records[STAGES][MAX_WARPS][RECORD_BYTES];
  } stages;
  float4 partials[PATCHES + MAX_SPLIT - 1][MAX_WARPS * 32];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && STAGES >= 2);

// Each of the `batches` of rows has `columns` tiles. The first `wider` of them have one warpgroup more than `width`.
struct Tiling {
  unsigned batches, columns, width, wider, split;
};

struct Tile {
  int first_x, warps;
  Offset first_record;
};

__device__ inline Tile tile_at(unsigned index, const Tiling& tiling) {
  const unsigned column = index / tiling.batches;
  return {int(index % tiling.batches * ROWS), int(tiling.width + (column < tiling.wider)) * 4,
          Offset(column * tiling.width + min(column, tiling.wider)) * 4};
}

// Eight lanes fill a sector of 32 bytes, so the outputs need not pass through shared memory.
__device__ inline void write_all(ColumnPair to, float (&sums)[PATCHES * 4], bool with_addends) {
  if (!with_addends) {
#pragma unroll
    for (int p = 0; p < PATCHES; ++p, to.skip(8))
      to.write(0, sums[p * 4], sums[p * 4 + 2]), to.write(1, sums[p * 4 + 1], sums[p * 4 + 3]);
    return;
  }
  // The sums move down after each round, since unrolling this loop would double the time to compile.
  const Half2 bias = to.bias();
#pragma unroll 1
  for (; to.rows > 0; to.skip(PATCHES_AT_ONCE * 8)) {
    Half2 residuals[2 * PATCHES_AT_ONCE];
#pragma unroll
    for (int i = 0; i < 2 * PATCHES_AT_ONCE; ++i) residuals[i] = to.residual(i / 2 * 8 + i % 2);
#pragma unroll
    for (int i = 0; i < 2 * PATCHES_AT_ONCE; ++i) {
      float* const pair = sums + i / 2 * 4 + i % 2;
      add(pair[0], pair[2], bias), add(pair[0], pair[2], residuals[i]);
      to.write(i / 2 * 8 + i % 2, pair[0], pair[2]);
    }
#pragma unroll
    for (int i = PATCHES_AT_ONCE * 4; i < PATCHES * 4; ++i) sums[i - PATCHES_AT_ONCE * 4] = sums[i];
  }
}

// Each block of a cluster owns a run of patches. It gets the others' sums for those, adds them and writes them.
// Patch p from block r is number p * split + r of a sequence in which each block's part begins PATCHES after the last.
__device__ inline void add_across_cluster(const ColumnPair& to, const float (&sums)[PATCHES * 4], Shared& shared,
                                          unsigned rank, unsigned split) {
  const unsigned first = (rank * PATCHES + split - 1) / split;
  const Half2 bias = to.bias();
  cluster_sync<false>();
#pragma unroll
  for (unsigned p = 0; p < PATCHES; ++p)
    write_to_rank(shared.partials[p * split % PATCHES + rank][threadIdx.x], p * split / PATCHES,
                  {sums[4 * p], sums[4 * p + 1], sums[4 * p + 2], sums[4 * p + 3]});
  Half2 next[2] = {to.residual(first * 8), to.residual(first * 8 + 1)};
  cluster_sync<true>();
#pragma unroll 1
  for (unsigned p = first; p * split / PATCHES == rank; ++p) {
    const Half2 residuals[2] = {next[0], next[1]};
    next[0] = to.residual(p * 8 + 8), next[1] = to.residual(p * 8 + 9);
    const auto* const parts = shared.partials + p * split % PATCHES;
    float4 total = parts[0][threadIdx.x];
#pragma unroll 1
    for (unsigned r = 1; r < split; ++r) {
      const float4 part = parts[r][threadIdx.x];
      total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
    }
    add(total.x, total.z, bias), add(total.x, total.z, residuals[0]), to.write(p * 8, total.x, total.z);
    add(total.y, total.w, bias), add(total.y, total.w, residuals[1]), to.write(p * 8 + 1, total.y, total.w);
  }
}

extern "C" __global__ void __launch_bounds__((MAX_WARPS + FETCHING_WARPS) * 32, 1)
wgmma_product(const __grid_constant__ TensorMap x, const char* __restrict__ records, const Half2* bias,
              const Half2* residual, Half2* y, Offset m, Offset pairs, Offset k, Offset step_bytes,
              const __grid_constant__ Tiling tiling) {
  extern __shared__ __align__(1024) char memory[];
  __shared__ Barrier full[STAGES], empty[STAGES];
  Shared& shared = *reinterpret_cast<Shared*>(memory);

  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, int(threadIdx.x / 32), 0);
  const int warps = blockDim.x / 32 - FETCHING_WARPS;
  const int split = tiling.split, rank = blockIdx.x % tiling.split, all_steps = int((k + 127) / 128);
  const int first_step = all_steps * rank / split, steps = all_steps * (rank + 1) / split - first_step;
  const unsigned first_index = blockIdx.x / tiling.split, tiles = tiling.batches * tiling.columns;
  int stage = 0, round = 0, tries_left = MAX_TRIES;
  const auto next_stage = [&] {
    if (++stage == STAGES) stage = 0, ++round;
  };

  let_next_kernel_start();
  if (threadIdx.x < STAGES) {
    start_barrier(full[threadIdx.x], 2);
    start_barrier(empty[threadIdx.x], warps * 32);
    show_writes_to_async_units();
  }
  if (threadIdx.x == 32) prefetch_map(x);
  __syncthreads();

  if (warp >= warps) {
    if constexpr (TRADES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    // One warp fetches the weights, which need not wait for earlier kernels, and the next the activations.
    if (warp == warps + 1) wait_for_earlier_kernels();
#pragma unroll 1
    for (unsigned index = first_index; index < tiles && warp < warps + 2; index += gridDim.x) {
      const Tile tile = tile_at(index, tiling);
#pragma unroll 1
      for (int step = first_step; step < first_step + steps; ++step, next_stage()) {
        wait_on(empty[stage], round - 1, tries_left);
        if (!elected()) continue;
        if (warp == warps) {
          arrive_expecting(full[stage], tile.warps * RECORD_BYTES);
          copy_bytes(address_of(shared.stages.records[stage]),
                     records + step * step_bytes + tile.first_record * RECORD_BYTES, tile.warps * RECORD_BYTES,
                     full[stage]);
        } else {
          arrive_expecting(full[stage], 2 * BOX_BYTES);
#pragma unroll
          for (int box = 0; box < 2; ++box)
            copy_box(address_of(shared.stages.boxes[stage][box]), x, step * 128 + box * 64, tile.first_x, full[stage]);
        }
      }
      if (tries_left <= 0) fault();
      else tries_left = MAX_TRIES;
    }
    __syncwarp();
    if (split > 1) cluster_sync<false>(), cluster_sync<false>();
  } else {
    if constexpr (TRADES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    wait_for_earlier_kernels();
#pragma unroll 1
    for (unsigned index = first_index; index < tiles; index += gridDim.x) {
      const Tile tile = tile_at(index, tiling);
      float sums[PATCHES * 4] = {};
      if (warp >= tile.warps) {
#pragma unroll 1
        for (int step = 0; step < steps; ++step, next_stage())
          wait_on(full[stage], round, tries_left), arrive(empty[stage]);
      } else {
        int previous = 0;
#pragma unroll 1
        for (int step = 0; step < steps; ++step, previous = stage, next_stage()) {
          wait_on(full[stage], round, tries_left);
          const LaneWeights weights = load_weights<false>(shared.stages.records[stage][warp], lane);
          const Address boxes = address_of(shared.stages.boxes[stage]);
#pragma unroll
          for (int first = 0; first < 8; first += CHUNK) {
            Half2 a[CHUNK][4];
#pragma unroll
            for (int c = 0; c < CHUNK; ++c) {
              const int g = (first + c) * 16 / GROUP;
              dequantize(weights.codes, first + c, offsets_of(weights.zeros[g]), a[c]);
#pragma unroll
              for (int i = 0; i < 4; ++i)
                pin(a[c][i] = fma2(a[c][i], broadcast_half(weights.scales[g], i % 2), BOTH_MINUS_ZERO));
            }
            before_wgmma();
#pragma unroll
            for (int c = 0; c < CHUNK; ++c)
              wgmma(sums, a[c], descriptor_of(boxes, (first + c) / 4 * BOX_BYTES + (first + c) % 4 * 32));
            commit_wgmma();
            wait_for_wgmma<1>();
            // Only now has the last instruction of the previous step read its activations.
            // Every lane arrives: racecheck does not let one lane answer for the reads of its warp.
            if (first == 0 && step > 0) arrive(empty[previous]);
          }
        }
        wait_for_wgmma<0>();
        arrive(empty[previous]);
      }
#pragma unroll
      for (float& sum : sums) pin(sum);
      if (tries_left <= 0) fault();
      else tries_left = MAX_TRIES;

      const ColumnPair to({bias, residual, y, m, pairs}, tile.first_x + lane % 4 * 2,
                          (tile.first_record + warp) * 8 + lane / 4, warp < tile.warps ? ROWS : 0);
      if (MAX_SPLIT > 1 && split > 1) add_across_cluster(to, sums, shared, rank, split);
      else write_all(to, sums, bias || residual);
      __syncwarp();
    }
  }
}
