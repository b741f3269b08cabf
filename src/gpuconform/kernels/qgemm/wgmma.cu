// y [m, n] = x [m, k] times quantized weights [n, k], on Hopper's warpgroup tensor cores. Compiles for sm_90a only;
// gemm.cu is the portable kernel. It takes the records of records.cuh. k is a multiple of 8.
//
// A block makes WARPGROUPS * 64 outputs for each of ROWS rows of x; a warpgroup is four warps. TMA keeps STAGES steps
// of weights and activations in shared memory, and the warps take turns to ask it for the next. Weights are scaled,
// and so rounded once, in registers, for CHUNK instructions at a time while the previous ones run. The `split` blocks
// of a cluster divide k and add their sums in a fixed order, so results repeat bit for bit.

#include "hopper.cuh"
#include "../../device/overlap.cuh"
#include "records.cuh"

constexpr int WARPS = WARPGROUPS * 4, OUTPUTS = WARPGROUPS * 64, BOX_BYTES = ROWS * 128, MAX_SPLIT = 8;
// Four floats of padding put the lanes of a warp into different banks.
constexpr int PARTIALS_WIDTH = OUTPUTS + 4;

union Shared {
  struct {
    char boxes[STAGES][2][BOX_BYTES];
    char records[STAGES][WARPGROUPS][RECORD_BYTES];
  } stages;
  float partials[ROWS][PARTIALS_WIDTH];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && STAGES >= 2);

// The cluster's threads divide the tile into runs of four outputs.
__device__ inline void write_outputs(const Shared& shared, const Half* bias, const Half* residual, Half* y,
                                     Offset first_x, Offset first_output, Offset m, Offset n, int rank, int split) {
  const int runs = int(min(Offset(ROWS), m - first_x)) * (OUTPUTS / 4);
  for (int run = rank * WARPS * 32 + threadIdx.x; run < runs; run += split * WARPS * 32) {
    const float* const own = &shared.partials[run / (OUTPUTS / 4)][run % (OUTPUTS / 4) * 4];
    const Offset row = first_x + run / (OUTPUTS / 4), column = first_output + run % (OUTPUTS / 4) * 4;
    float4 parts[MAX_SPLIT] = {};
    if (split == 1) parts[0] = *reinterpret_cast<const float4*>(own);
#pragma unroll
    for (int r = 0; r < MAX_SPLIT; ++r)
      if (split > 1 && r < split) parts[r] = read_from_rank(own, r);
    float sums[4] = {parts[0].x, parts[0].y, parts[0].z, parts[0].w};
    if (split > 1)
#pragma unroll
      for (int r = 1; r < MAX_SPLIT; ++r)
        sums[0] += parts[r].x, sums[1] += parts[r].y, sums[2] += parts[r].z, sums[3] += parts[r].w;

    unsigned rounded[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      rounded[i] = to_half(with_addends(sums[i], bias, residual, row, min(column + i, n - 1), n));
    if (n % 4 == 0 && column < n) {
      *reinterpret_cast<uint2*>(y + row * n + column) = {rounded[0] | rounded[1] << 16, rounded[2] | rounded[3] << 16};
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (column + i < n) y[row * n + column + i] = Half(rounded[i]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, RESIDENT_BLOCKS)
wgmma_product(const __grid_constant__ TensorMap x, const char* __restrict__ records, const Half* bias,
              const Half* residual, Half* y, Offset m, Offset n, Offset k, Offset cluster_size) {
  extern __shared__ __align__(1024) char memory[];
  __shared__ Barrier full[STAGES], empty[STAGES];
  Shared& shared = *reinterpret_cast<Shared*>(memory);

  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, int(threadIdx.x / 32), 0);
  const int split = int(cluster_size), rank = blockIdx.x % unsigned(split), all_steps = int((k + 127) / 128);
  const int first_step = all_steps * rank / split, steps = all_steps * (rank + 1) / split - first_step;
  const unsigned tile = blockIdx.x / unsigned(split), batches = unsigned((m + ROWS - 1) / ROWS);
  const int first_x = tile % batches * ROWS;
  const Offset first_record = Offset(tile / batches) * WARPGROUPS;

  const auto fetch_weights = [&](int step, int stage) {
    arrive_expecting(full[stage], WARPGROUPS * RECORD_BYTES + 2 * BOX_BYTES);
#pragma unroll
    for (int r = 0; r < WARPGROUPS; ++r)
      copy_bytes(address_of(shared.stages.records[stage][r]),
                 records + ((first_record + r) * all_steps + first_step + step) * RECORD_BYTES, RECORD_BYTES,
                 full[stage]);
  };
  const auto fetch_activations = [&](int step, int stage) {
#pragma unroll
    for (int box = 0; box < 2; ++box)
      copy_box(address_of(shared.stages.boxes[stage][box]), x, (first_step + step) * 128 + box * 64, first_x,
               full[stage]);
  };

  let_next_kernel_start();
  if (threadIdx.x < STAGES) {
    start_barrier(full[threadIdx.x], 1);
    start_barrier(empty[threadIdx.x], WARPS * 32);
    show_writes_to_async_units();
  }
  if (threadIdx.x == 32) prefetch_map(x);
  __syncthreads();
  for (int step = warp; step < min(steps, STAGES); step += WARPS)
    if (elected()) fetch_weights(step, step);
  wait_for_earlier_kernels();
  for (int step = warp; step < min(steps, STAGES); step += WARPS)
    if (elected()) fetch_activations(step, step);

  float sums[ROWS / 2] = {};
  int tries_left = MAX_TRIES;
  Half2 midpoint_offsets = offsets_of(BOTH_MIDPOINT);
  pin(midpoint_offsets);
#pragma unroll 1
  for (int step = 0, stage = 0, round = 0, previous = 0; step < steps; ++step) {
    wait_on(full[stage], round, tries_left);
    const LaneWeights weights = load_weights<false>(shared.stages.records[stage][warp / 4], warp % 4, lane);
    const Address boxes = address_of(shared.stages.boxes[stage]);

#pragma unroll
    for (int first = 0; first < 8; first += CHUNK) {
      Half2 a[CHUNK][4];
#pragma unroll
      for (int c = 0; c < CHUNK; ++c) {
        const int g = (first + c) * 16 / GROUP;
        dequantize(weights.codes, first + c, ZEROS ? offsets_of(weights.zeros[g]) : midpoint_offsets, a[c]);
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
    if (step > 0 && step - 1 + STAGES < steps && warp == step % WARPS) {
      wait_on(empty[previous], round - (stage == 0), tries_left);
      if (elected()) fetch_weights(step - 1 + STAGES, previous), fetch_activations(step - 1 + STAGES, previous);
    }
    previous = stage;
    if (++stage == STAGES) stage = 0, ++round;
  }
  wait_for_wgmma<0>();
  if (tries_left <= 0) __trap();

  __syncthreads();
#pragma unroll
  for (int i = 0; i < ROWS / 2; ++i) {
    pin(sums[i]);
    shared.partials[i / 4 * 8 + lane % 4 * 2 + i % 2][warp * 16 + i % 4 / 2 * 8 + lane / 4] = sums[i];
  }
  if (split > 1) cluster_sync();
  else __syncthreads();
  write_outputs(shared, bias, residual, y, first_x, first_record * 64, m, n, rank, split);
  // A block's shared memory must outlast the others' reads of it.
  __syncwarp();
  if (split > 1) cluster_sync();
}
