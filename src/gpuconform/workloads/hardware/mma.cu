// Chains of mma.m16n8k16 with fp16 operands and fp32 accumulators.
//
// a is [chains, steps, 16 rows, 16] and b is [chains, steps, 8 columns, 16], both read as pairs of fp16. start is
// [chains, 16, 8], and expected is [chains, steps, 16, 8]: the accumulators after each instruction.
//
// Every warp of every block runs all the chains. A block's warps are spread over the four tensor cores of its
// multiprocessor. Each lane holds four accumulators, compares them after every step, and stores one tally.

#include "tally.cuh"

extern "C" __global__ void chains_of_mma(Tally* tallies, const unsigned* expected, const unsigned* a,
                                         const unsigned* b, const float* start, Offset chains, Offset steps) {
  // Lane 4g + q holds pairs q and q + 4 of rows g and g + 8 of a, the same pairs of column g of b, and columns
  // 2q and 2q + 1 of rows g and g + 8 of the sums.
  const int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
  const int owned[4] = {8 * g + 2 * q, 8 * g + 2 * q + 1, 8 * g + 2 * q + 64, 8 * g + 2 * q + 65};

  Tally tally;
  for (Offset chain = 0; chain < chains; ++chain) {
    float sums[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = start[chain * 128 + owned[i]];
    for (Offset step = chain * steps; step < (chain + 1) * steps; ++step) {
      const unsigned *row = a + step * 128 + 8 * g + q, *column = b + step * 64 + 8 * g + q;
      asm volatile(
          "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(row[0]), "r"(row[64]), "r"(row[4]), "r"(row[68]), "r"(column[0]), "r"(column[4]));
#pragma unroll
      for (int i = 0; i < 4; ++i) tally.compare(__float_as_uint(sums[i]), expected, step * 128 + owned[i]);
      __syncwarp();  // Lanes may diverge in the comparison, and the instruction needs them all.
    }
  }
  tally.store(tallies);
}
