// What the checking kernels found, since the host last cleared it. log.py reads it.

#include "../../device/multiprocessor.cuh"

using Word = unsigned long long;

struct Mismatch {
  Word address, expected, got;
  long long writer, reader;  // multiprocessors, or UNKNOWN
};

// Right values are counted as well as wrong ones, so that a kernel which skips its work cannot pass.
struct Log {
  Word right, wrong, logged;
  Mismatch mismatches[MAX_MISMATCHES];
};

// One thread's counts. It logs only its first mismatch, so that the few slots go to different threads.
struct Counts {
  unsigned right = 0, wrong = 0;

  __device__ void mismatch(Log* log, const void* address, Word expected, Word got, long long writer) {
    if (wrong++) return;
    const Word slot = atomicAdd(&log->logged, Word(1));
    if (slot < MAX_MISMATCHES) log->mismatches[slot] = {Word(address), expected, got, writer, multiprocessor()};
  }

  // Every lane of the warp must come here.
  __device__ void add_to(Log* log) {
    if (wrong) atomicAdd(&log->wrong, Word(wrong));
    for (int distance = 16; distance; distance /= 2) right += __shfl_xor_sync(~0u, right, distance);
    if (threadIdx.x % 32 == 0) atomicAdd(&log->right, Word(right));
  }
};
