// The check of any product's outputs, which are fp32 or, with `integers`, int32.

#include "log.cuh"

using Offset = long long;

// Output (i, j) must equal table[i % a_period, j % b_period], where b_period is a multiple of four. Each is replaced
// by POISON, which no sum can be, so that the next product must write it anew. writers is null for a library's product.
// A block takes a row at a time, and a thread UNROLL vectors of four outputs.
extern "C" __global__ void check_outputs(uint4* y, const uint4* __restrict__ table, const int* writers, Offset m,
                                         Offset n, Offset a_period, Offset b_period, Offset integers, Log* log) {
  constexpr int UNROLL = 4;
  // The sign of a zero sum depends on the order of its terms.
  const unsigned zero_mask = integers ? ~0u : ~0u >> 1;
  const unsigned vectors = n / 4, period = b_period / 4;
  Counts counts;
  for (unsigned row = blockIdx.x; row < m; row += gridDim.x) {
    const uint4* const answers = table + row % unsigned(a_period) * period;
    uint4* const outputs = y + Offset(row) * vectors;
    for (unsigned first = threadIdx.x; first < vectors; first += UNROLL * blockDim.x) {
      // Several loads are under way together, and no store follows one until it has arrived.
      uint4 read[UNROLL];
#pragma unroll
      for (int j = 0; j < UNROLL; ++j)
        if (first + j * blockDim.x < vectors) read[j] = outputs[first + j * blockDim.x];
#pragma unroll
      for (int j = 0; j < UNROLL; ++j) {
        const unsigned vector = first + j * blockDim.x;
        if (vector >= vectors) break;
        const uint4 answer = answers[vector % period];
        const unsigned got[4] = {read[j].x, read[j].y, read[j].z, read[j].w};
        const unsigned expected[4] = {answer.x, answer.y, answer.z, answer.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (got[i] == expected[i] || ((got[i] | expected[i]) & zero_mask) == 0) {
            ++counts.right;
          } else {
            const int writer = writers ? writers[row / TILE * (n / TILE) + vector * 4 / TILE] : UNKNOWN;
            counts.mismatch(log, &outputs[vector].x + i, expected[i], got[i], writer);
          }
        }
        outputs[vector] = make_uint4(POISON, POISON, POISON, POISON);
      }
    }
  }
  counts.add_to(log);
}
