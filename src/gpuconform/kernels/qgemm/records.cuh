// The packed weights of narrow.cu and wgmma.cu: records of 64 rows by a step of 128 columns, [n / 64, k / 128] of them.
//
// A record holds [4 tiles of 16 rows, STEP_VECTORS, 32 lanes] vectors of A fragments, then scales [GROUPS, 4 tiles, 8]
// pairs for rows r and r + 8, then zeros alike if ZEROS.

#include "fragments.cuh"

constexpr int GROUPS = 128 / GROUP, CODE_BYTES = 64 * 128 * BITS / 8, TABLE_BYTES = GROUPS * 64 * 2;
constexpr int RECORD_BYTES = CODE_BYTES + TABLE_BYTES * (1 + ZEROS);

// One lane's part of one tile of a record.
struct LaneWeights {
  uint4 codes[STEP_VECTORS];
  Half2 scales[GROUPS], zeros[GROUPS];
};

__device__ inline const uint4* codes_in(const char* record, int tile, int lane) {
  return reinterpret_cast<const uint4*>(record) + tile * STEP_VECTORS * 32 + lane;
}

__device__ inline const Half2* tables_in(const char* record, int tile, int row) {
  return reinterpret_cast<const Half2*>(record + CODE_BYTES) + tile * 8 + row;
}

template <bool FROM_GLOBAL>
__device__ inline LaneWeights load_weights(const char* record, int tile, int lane) {
  LaneWeights weights;
#pragma unroll
  for (int v = 0; v < STEP_VECTORS; ++v) {
    // Weights are read once, and should not push the activations out of the caches.
    if constexpr (FROM_GLOBAL) weights.codes[v] = __ldcs(codes_in(record, tile, lane) + v * 32);
    else weights.codes[v] = codes_in(record, tile, lane)[v * 32];
  }
#pragma unroll
  for (int g = 0; g < GROUPS; ++g) {
    weights.scales[g] = tables_in(record, tile, lane / 4)[g * 32];
    weights.zeros[g] = ZEROS ? tables_in(record, tile, lane / 4)[(GROUPS + g) * 32] : BOTH_MIDPOINT;
  }
  return weights;
}
