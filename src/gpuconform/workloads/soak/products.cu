// A product that says which multiprocessor made each tile. It uses mma.sync, or wgmma if the constant WGMMA is set.
//
// a is [m, k] and b is [n, k] in FORMAT, and y is [m, n] in 32 bits. m and n are multiples of TILE, and a row of a is a
// multiple of 128 bytes. writers is [m / TILE, n / TILE].
//
// A block makes one tile. Each of its eight warps has 64 rows by 32 columns, or with wgmma 16 by 128. A step is a row
// of 128 swizzled bytes in shared memory. The copies of STAGES - 1 steps are under way at once.

#include "../../device/tensor_cores.cuh"
#include "log.cuh"

constexpr int THREADS = 256, ROW_BYTES = SWIZZLED_ROW_BYTES, STAGE_BYTES = 2 * TILE * ROW_BYTES;
// A warp's sums are 16 fragments of 16 rows by 8 columns, and this many lie side by side.
constexpr int ACROSS = WGMMA ? 16 : 4;
static_assert(TILE == 128);

__device__ inline void step_by_mma_sync(unsigned (&sums)[64], Address stage, int warp_row, int warp_column) {
  const int lane = threadIdx.x % 32;
  auto& fragments = reinterpret_cast<unsigned(&)[4][4][4]>(sums);
#pragma unroll
  for (int vector = 0; vector < 8; vector += 2) {
    uint4 columns[2];
#pragma unroll
    for (int j = 0; j < 2; ++j)
      columns[j] = load_fragments(stage + swizzled_offset(TILE + warp_column + j * 16 + lane % 16, vector + lane / 16));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 loaded = load_fragments(stage + swizzled_offset(warp_row + i * 16 + lane % 16, vector + lane / 16));
      const unsigned rows[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        mma_sync(fragments[i][2 * j], rows, columns[j].x, columns[j].z);
        mma_sync(fragments[i][2 * j + 1], rows, columns[j].y, columns[j].w);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
multiply(const uint4* __restrict__ a, const uint4* __restrict__ b, unsigned* __restrict__ y, int* writers, Offset n,
         Offset row_bytes) {
  extern __shared__ __align__(1024) char memory[];
  const unsigned began_on = multiprocessor();
  const int across = n / TILE, first_row = blockIdx.x / across * TILE, first_column = blockIdx.x % across * TILE;
  const int vectors = row_bytes / 16, steps = row_bytes / ROW_BYTES, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int warp_row = WGMMA ? warp * 16 : warp / 4 * 64, warp_column = WGMMA ? 0 : warp % 4 * 32;
  const Address stages = address_of(memory), own = stages + swizzled_offset(threadIdx.x / 8, threadIdx.x % 8);

  a += Offset(first_row + threadIdx.x / 8) * vectors + threadIdx.x % 8;
  b += Offset(first_column + threadIdx.x / 8) * vectors + threadIdx.x % 8;
  const auto fetch = [&](int step) {
    if (step < steps) {
#pragma unroll
      for (int row = 0; row < TILE; row += THREADS / 8) {
        const Address to = own + step % STAGES * STAGE_BYTES + row * ROW_BYTES;
        start_copy<16>(to, a + (row * vectors + step * 8));
        start_copy<16>(to + TILE * ROW_BYTES, b + (row * vectors + step * 8));
      }
    }
    commit_copies();
  };
  for (int step = 0; step < STAGES - 1; ++step) fetch(step);

  unsigned sums[64] = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    wait_for_groups<STAGES - 2>();
    if constexpr (WGMMA) show_writes_to_async_units();
    // Past this, the step has arrived whole, and no warp still multiplies the stage that is fetched into next.
    __syncthreads();
    fetch(step + STAGES - 1);
    const Address stage = stages + step % STAGES * STAGE_BYTES;
    if constexpr (WGMMA) wgmma_and_wait<4>(sums, stage + warp / 4 * 64 * ROW_BYTES, stage + TILE * ROW_BYTES, 0);
    else step_by_mma_sync(sums, stage, warp_row, warp_column);
  }

  y += (first_row + warp_row + lane / 4) * n + first_column + warp_column + lane % 4 * 2;
#pragma unroll
  for (int pair = 0; pair < 32; ++pair) {
    const int fragment = pair / 2, row = fragment / ACROSS * 16 + pair % 2 * 8, column = fragment % ACROSS * 8;
    *reinterpret_cast<uint2*>(y + row * n + column) = make_uint2(sums[2 * pair], sums[2 * pair + 1]);
  }
  // A block that was preempted may have gone on elsewhere, and then neither multiprocessor can be blamed.
  __syncthreads();
  if (threadIdx.x == 0) writers[blockIdx.x] = multiprocessor() == began_on ? int(began_on) : UNKNOWN;
}
