// Divides tiles among blocks, where each tile is a sum over `chunks` chunks. stream_k.py makes the schedule.
//
// The first blocks make a whole tile each. The tiles that would leave the last wave part empty are split, as in
// stream-K: the remaining blocks each take an equal run of their chunks and store partial sums, which a second kernel
// adds up in a fixed order.

#include "../../device/overlap.cuh"

struct Schedule {
  int whole_tiles, split_tiles, split_blocks, chunks;
};

// A block's work: `remaining` chunks, from `chunk` of `tile` on. A block that makes a whole tile has no `slot`.
// A block may span several tiles and a tile several blocks, but no two such pairs have the same sum of indices.
struct Run {
  Offset tile;
  int chunk, remaining, slot;

  __device__ explicit Run(const Schedule& s) : tile(blockIdx.x), chunk(0), remaining(s.chunks), slot(-1) {
    if (tile < s.whole_tiles) return;
    const Offset block = tile - s.whole_tiles, all_chunks = Offset(s.split_tiles) * s.chunks;
    tile = block * all_chunks / s.split_blocks;
    remaining = int((block + 1) * all_chunks / s.split_blocks - tile);
    chunk = divmod(tile, s.chunks);
    slot = int(block + tile);
    tile += s.whole_tiles;
  }

  __device__ int chunks_of_tile(const Schedule& s) const { return min(remaining, s.chunks - chunk); }

  __device__ void to_next_tile(const Schedule& s) { remaining -= chunks_of_tile(s), chunk = 0, ++tile, ++slot; }
};

// Adds up COUNT of this thread's sums of a split tile. A slot is [SUMS, THREADS], and `first` points into slot 0.
template <int SUMS, int THREADS, int COUNT>
__device__ inline void add_slots(const float* first, int split_tile, const Schedule& s, float (&sums)[COUNT]) {
  const Offset start = Offset(split_tile) * s.chunks, all_chunks = Offset(s.split_tiles) * s.chunks;
  const int last = int(((start + s.chunks) * s.split_blocks - 1) / all_chunks);
  int split_block = int(((start + 1) * s.split_blocks - 1) / all_chunks);
  wait_for_earlier_kernels();
#pragma unroll 4
  for (; split_block <= last; ++split_block)
#pragma unroll
    for (int i = 0; i < COUNT; ++i) sums[i] += first[(Offset(split_block + split_tile) * SUMS + i) * THREADS];
}
