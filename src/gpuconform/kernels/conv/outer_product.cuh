// The inner step of our fp32 products, written so that each scheduler can start an FMA on every clock.
//
// Registers lie in two banks, by the parity of their numbers, and each bank gives one operand a clock. An FMA has
// three, so it runs at full rate only if it shares one with the FMA before, and the other two lie in different banks.

#include "../../device/shared.cuh"

// sums[i][j] += a[i] * b[j], row by row or else column by column. In serpentine order, each product shares an operand
// with the one before.
template <bool BY_ROWS = true, int A, int B>
__device__ inline void add_outer_product(const float* a, const float* b, float (&sums)[A][B]) {
  constexpr int LENGTH = BY_ROWS ? B : A;
#pragma unroll
  for (int n = 0; n < A * B; ++n) {
    const int line = n / LENGTH, along = line % 2 ? LENGTH - 1 - n % LENGTH : n % LENGTH;
    const int i = BY_ROWS ? line : along, j = BY_ROWS ? along : line;
    sums[i][j] = fmaf(a[i], b[j], sums[i][j]);
  }
}

// Reads COUNT floats, 2 or 4, from shared memory at once.
template <int COUNT>
__device__ inline void load_floats(Address from, float* values) {
  const void* place = __cvta_shared_to_generic(from);
  if constexpr (COUNT == 4) {
    const float4 v = *static_cast<const float4*>(place);
    values[0] = v.x, values[1] = v.y, values[2] = v.z, values[3] = v.w;
  } else {
    const float2 v = *static_cast<const float2*>(place);
    values[0] = v.x, values[1] = v.y;
  }
}

// Makes the compiler keep an address in a register. Otherwise it would work it out anew among the products.
__device__ inline Address kept(Address address) {
  asm volatile("" : "+r"(address));
  return address;
}
