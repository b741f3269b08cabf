// Writes a pattern of 64-bit words over memory, and checks it. patterns.py has the same patterns for the host.
//
// A word's value follows from its key, which is `origin` plus its offset in bytes. `inversion` is all ones or zero.
// The grid strides over pairs of words, of which a thread takes one at a time.

#include "log.cuh"

struct alignas(16) Pair {
  Word words[2];
};

__device__ inline Word pattern(Word key, long long kind, Word inversion) {
  if (kind == WALKING) key = Word(1) << (key / 8 % 64);
  if (kind == RANDOM) {
    // The output function of SplitMix64, by Steele, Lea and Flood.
    key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9;
    key = (key ^ key >> 27) * 0x94d049bb133111eb;
    key ^= key >> 31;
  }
  return key ^ inversion;
}

extern "C" __global__ void write_pattern(Pair* memory, Word pairs, long long kind, Word origin, Word inversion) {
  for (Word i = Word(blockIdx.x) * blockDim.x + threadIdx.x; i < pairs; i += Word(gridDim.x) * blockDim.x)
    memory[i] = {{pattern(origin + 16 * i, kind, inversion), pattern(origin + 16 * i + 8, kind, inversion)}};
}

extern "C" __global__ void check_pattern(const Pair* memory, Word pairs, long long kind, Word origin, Word inversion,
                                         Log* log) {
  Counts counts;
  for (Word i = Word(blockIdx.x) * blockDim.x + threadIdx.x; i < pairs; i += Word(gridDim.x) * blockDim.x) {
    const uint4 read = reinterpret_cast<const uint4*>(memory)[i];
    const Word got[2] = {Word(read.y) << 32 | read.x, Word(read.w) << 32 | read.z};
#pragma unroll
    for (int w = 0; w < 2; ++w) {
      const Word expected = pattern(origin + 16 * i + 8 * w, kind, inversion);
      if (got[w] == expected) ++counts.right;
      else counts.mismatch(log, &memory[i].words[w], expected, got[w], UNKNOWN);
    }
  }
  counts.add_to(log);
}
