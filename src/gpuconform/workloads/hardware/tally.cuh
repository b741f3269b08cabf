// What one thread found. Every block repeats the same work, so its results are compared where they arise: kept
// whole, they would take gigabytes.

#include "../../device/multiprocessor.cuh"

using Offset = long long;

// Right results are counted as well as wrong ones, so that a kernel which skips its work cannot pass.
struct Tally {
  unsigned sm = multiprocessor(), right = 0, wrong = 0, first_index = 0, first_bits = 0;
  // It covers every result, right or wrong, so that threads can also be compared with each other.
  unsigned digest = 0;

  __device__ void compare(unsigned bits, const unsigned* expected, Offset index) {
    digest = (digest ^ digest >> 15 ^ bits) * 0x9e3779b1u;
    if (bits == expected[index]) {
      ++right;
    } else if (wrong++ == 0) {
      first_index = unsigned(index);
      first_bits = bits;
    }
  }

  __device__ void store(Tally* tallies) const { tallies[Offset(blockIdx.x) * blockDim.x + threadIdx.x] = *this; }
};
