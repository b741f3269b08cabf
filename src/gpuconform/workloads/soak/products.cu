// A product on tensor cores that says which multiprocessor made each tile, and the check of any product's outputs.
//
// a is [m, k] and b is [n, k] in fp16, and y is [m, n] in fp32. m and n are multiples of TILE, and k of 64.
// writers is [m / TILE, n / TILE].
//
// A block makes one tile, and each of its eight warps 64 rows by 32 columns. A step is 64 terms: a row of 128 bytes in
// shared memory, whose vectors are swizzled by the row's number. The copies of STAGES - 1 steps are under way at once.

#include "../../device/half.cuh"
#include "log.cuh"

constexpr int THREADS = 256, ROW_BYTES = 128, STAGE_BYTES = 2 * TILE * ROW_BYTES;
static_assert(TILE == 128);

__device__ inline Address swizzled_offset(int row, int vector) { return row * ROW_BYTES + (vector ^ row % 8) * 16; }

extern "C" __global__ void __launch_bounds__(THREADS, 2)
multiply(const uint4* __restrict__ a, const uint4* __restrict__ b, float* __restrict__ y, int* writers, Offset n,
         Offset k) {
  extern __shared__ __align__(128) char memory[];
  const unsigned began_on = multiprocessor();
  const int across = n / TILE, first_row = blockIdx.x / across * TILE, first_column = blockIdx.x % across * TILE;
  const int vectors = k / 8, steps = k / 64, lane = threadIdx.x % 32;
  const int warp_row = threadIdx.x / 128 * 64, warp_column = threadIdx.x / 32 % 4 * 32;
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

  float sums[4][4][4] = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    wait_for_groups<STAGES - 2>();
    // Past this, the step has arrived whole, and no warp still multiplies the stage that is fetched into next.
    __syncthreads();
    fetch(step + STAGES - 1);
    const Address stage = stages + step % STAGES * STAGE_BYTES;
#pragma unroll
    for (int vector = 0; vector < 8; vector += 2) {
      uint4 columns[2];
#pragma unroll
      for (int j = 0; j < 2; ++j)
        columns[j] =
            load_fragments(stage + swizzled_offset(TILE + warp_column + j * 16 + lane % 16, vector + lane / 16));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4 loaded = load_fragments(stage + swizzled_offset(warp_row + i * 16 + lane % 16, vector + lane / 16));
        const Half2 rows[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          mma(sums[i][2 * j], rows, columns[j].x, columns[j].z);
          mma(sums[i][2 * j + 1], rows, columns[j].y, columns[j].w);
        }
      }
    }
  }

  y += (first_row + warp_row + lane / 4) * n + first_column + warp_column + lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < 8; ++i)
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float* const pair = &sums[i / 2][j][i % 2 * 2];
      *reinterpret_cast<float2*>(y + i * 8 * n + j * 8) = make_float2(pair[0], pair[1]);
    }
  // A block that was preempted may have gone on elsewhere, and then neither multiprocessor can be blamed.
  __syncthreads();
  if (threadIdx.x == 0) writers[blockIdx.x] = multiprocessor() == began_on ? int(began_on) : UNKNOWN;
}

// Output (i, j) must equal table[i % a_period, j % b_period], where b_period is a multiple of four. Each is replaced
// by NaN, so that the next product must write it anew. writers is null for a library's product. A block takes a row at
// a time, and a thread UNROLL vectors of four outputs.
extern "C" __global__ void check_outputs(float4* y, const float4* __restrict__ table, const int* writers, Offset m,
                                         Offset n, Offset a_period, Offset b_period, Log* log) {
  constexpr int UNROLL = 4;
  const float poison = __uint_as_float(~0u);
  const unsigned vectors = n / 4, period = b_period / 4;
  Counts counts;
  for (unsigned row = blockIdx.x; row < m; row += gridDim.x) {
    const float4* const answers = table + row % unsigned(a_period) * period;
    float4* const outputs = y + Offset(row) * vectors;
    for (unsigned first = threadIdx.x; first < vectors; first += UNROLL * blockDim.x) {
      // Several loads are under way together, and no store follows one until it has arrived.
      float4 read[UNROLL];
#pragma unroll
      for (int j = 0; j < UNROLL; ++j)
        if (first + j * blockDim.x < vectors) read[j] = outputs[first + j * blockDim.x];
#pragma unroll
      for (int j = 0; j < UNROLL; ++j) {
        const unsigned vector = first + j * blockDim.x;
        if (vector >= vectors) break;
        const float4 answer = answers[vector % period];
        const float got[4] = {read[j].x, read[j].y, read[j].z, read[j].w};
        const float expected[4] = {answer.x, answer.y, answer.z, answer.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          // As numbers: NaN equals nothing, and the sign of a zero sum depends on the order of its terms.
          if (got[i] == expected[i]) {
            ++counts.right;
          } else {
            const int writer = writers ? writers[row / TILE * (n / TILE) + vector * 4 / TILE] : UNKNOWN;
            counts.mismatch(log, &outputs[vector].x + i, __float_as_uint(expected[i]), __float_as_uint(got[i]), writer);
          }
        }
        outputs[vector] = make_float4(poison, poison, poison, poison);
      }
    }
  }
  counts.add_to(log);
}
