// The packed weights of narrow.cu and wgmma.cu: records of a tile of 16 rows by a step of 128 columns,
// [k / 128, n / 16] of them, so that any run of tiles is one copy for each step.
//
// A record holds [STEP_VECTORS, 32 lanes] vectors of A fragments, then scales [GROUPS, 8] pairs, then zeros alike if
// ZEROS. Rows r and r + 8 of a fragment are rows 2r and 2r + 1 of the tile, so a lane's sums are of adjacent outputs.

#include "fragments.cuh"

constexpr int GROUPS = 128 / GROUP, CODE_BYTES = 16 * 128 * BITS / 8, TABLE_BYTES = GROUPS * 16 * 2;
constexpr int RECORD_BYTES = CODE_BYTES + TABLE_BYTES * (1 + ZEROS);

// One lane's part of a record.
struct LaneWeights {
  uint4 codes[STEP_VECTORS];
  Half2 scales[GROUPS], zeros[GROUPS];
};

// Weights in global memory are read once, and should not push the activations out of the caches.
template <bool FROM_GLOBAL, class T>
__device__ inline T load_once(const T* from) {
  if constexpr (FROM_GLOBAL) return __ldcs(from);
  else return *from;
}

template <bool FROM_GLOBAL>
__device__ inline LaneWeights load_weights(const char* record, int lane) {
  const Half2* const tables = reinterpret_cast<const Half2*>(record + CODE_BYTES) + lane / 4;
  LaneWeights weights;
#pragma unroll
  for (int v = 0; v < STEP_VECTORS; ++v)
    weights.codes[v] = load_once<FROM_GLOBAL>(reinterpret_cast<const uint4*>(record) + v * 32 + lane);
#pragma unroll
  for (int g = 0; g < GROUPS; ++g) {
    weights.scales[g] = load_once<FROM_GLOBAL>(tables + g * 8);
    weights.zeros[g] = ZEROS ? load_once<FROM_GLOBAL>(tables + (GROUPS + g) * 8) : BOTH_MIDPOINT;
  }
  return weights;
}
