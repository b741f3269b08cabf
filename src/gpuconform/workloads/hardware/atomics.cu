// Many threads update a few unsigned words.
//
// values and fetched are [groups, updates, CELLS]: what each update brings, and what it found in its cell. cells
// is [groups, 2, CELLS], the starting words on entry and the final ones on exit. Every update is made twice: in
// row 0 with its result used, and in row 1 with it ignored, which compiles to another instruction.
//
// A thread makes ROUNDS updates, and 32 / CELLS lanes of a warp contend for each cell. Lanes differ in their address,
// so the compiler cannot merge a warp's updates into one. In global memory the whole grid is one group; in shared
// memory each block is.

using Offset = long long;

enum Update { ADD, MAX, MIN, XOR, OR };

template <class Word>
__device__ inline Word apply(Offset update, Word* cell, Word value) {
  switch (update) {
    case ADD: return atomicAdd(cell, value);
    case MAX: return atomicMax(cell, value);
    case MIN: return atomicMin(cell, value);
    case XOR: return atomicXor(cell, value);
    default: return atomicOr(cell, value);
  }
}

template <class Word>
__device__ inline void in_place(Word* cells, const Word* values, Word* fetched, Offset update) {
  for (int round = 0; round < ROUNDS; ++round) {
    const Offset i = (Offset(blockIdx.x) * ROUNDS + round) * blockDim.x + threadIdx.x;
    fetched[i] = apply(update, cells + i % CELLS, values[i]);
    apply(update, cells + CELLS + i % CELLS, values[i]);
  }
}

template <class Word>
__device__ inline void in_shared(Word* cells, const Word* values, Word* fetched, Offset update) {
  __shared__ Word copy[2 * CELLS];
  const Offset mine = Offset(blockIdx.x) * 2 * CELLS + threadIdx.x;
  if (threadIdx.x < 2 * CELLS) copy[threadIdx.x] = cells[mine];
  __syncthreads();
  in_place(copy, values, fetched, update);
  __syncthreads();
  if (threadIdx.x < 2 * CELLS) cells[mine] = copy[threadIdx.x];
}

#define KERNEL(name, Word, body)                                                                    \
  extern "C" __global__ void name(Word* cells, const Word* values, Word* fetched, Offset update) { \
    body(cells, values, fetched, update);                                                           \
  }

KERNEL(global_32, unsigned, in_place)
KERNEL(global_64, unsigned long long, in_place)
KERNEL(shared_32, unsigned, in_shared)
KERNEL(shared_64, unsigned long long, in_shared)
