// sums += a * transposed b, for operands in shared memory: rows of 64 16-bit numbers, from a multiple of 1024 bytes on.
// Warp w takes rows 16 w to 16 w + 15 of a, and all 2 * COUNT rows of b. A lane's sums 4 i to 4 i + 3 are those of
// mma.m16n8k16 for rows 8 i to 8 i + 7 of b.
//
// With USE_WGMMA it is Hopper's wgmma, which runs until it is waited for. Otherwise it is mma, for sm_80 and later.

#include "../../../device/warpgroups.cuh"

constexpr int ROW_BYTES = SWIZZLED_ROW_BYTES;

// SS: both operands are in shared memory.
#define WGMMA_SS_OF(types, n, count, operands)                                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." types " {" NAMES_##count "}, " operands \
               ", 1, 1, 1, 0, 0;"                                                                      \
               : SUMS_##count(0)                                                                       \
               : "l"(a), "l"(b))
#define WGMMA_SS(n, count, operands)                                                  \
  if constexpr (COUNT == count && BF16) WGMMA_SS_OF("bf16.bf16", n, count, operands); \
  if constexpr (COUNT == count && !BF16) WGMMA_SS_OF("f16.f16", n, count, operands)

template <int COUNT>
__device__ inline void wgmma(float (&sums)[COUNT], unsigned long long a, unsigned long long b) {
  static_assert(COUNT == 16 || COUNT == 24 || COUNT == 28 || COUNT == 48 || COUNT == 56 || COUNT == 72 ||
                COUNT == 96 || COUNT == 100);
  WGMMA_SS(32, 16, "%16, %17");
  WGMMA_SS(48, 24, "%24, %25");
  WGMMA_SS(56, 28, "%28, %29");
  WGMMA_SS(96, 48, "%48, %49");
  WGMMA_SS(112, 56, "%56, %57");
  WGMMA_SS(144, 72, "%72, %73");
  WGMMA_SS(192, 96, "%96, %97");
  WGMMA_SS(200, 100, "%100, %101");
}

__device__ inline void fence_copies_for_wgmma() {
  if constexpr (USE_WGMMA) show_writes_to_async_units();
}

template <int COUNT>
__device__ inline void start_product(float (&sums)[COUNT], Address a, Address b) {
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, int(threadIdx.x / 32), 0);
  if constexpr (USE_WGMMA) {
    before_wgmma();
#pragma unroll
    for (int k = 0; k < 4; ++k)
      wgmma(sums, descriptor_of(a + warp / 4 * 64 * ROW_BYTES, k * 32), descriptor_of(b, k * 32));
    commit_wgmma();
  } else {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const uint4 rows = load_fragments(a + swizzled_offset(warp * 16 + lane % 16, 2 * k + lane / 16));
      const Half2 fragment[4] = {rows.x, rows.y, rows.z, rows.w};
#pragma unroll
      for (int i = 0; i < COUNT; i += 8) {
        const uint4 columns =
            load_fragments(b + swizzled_offset(2 * i + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
        mma(reinterpret_cast<float(&)[4]>(sums[i]), fragment, columns.x, columns.y);
        mma(reinterpret_cast<float(&)[4]>(sums[i + 4]), fragment, columns.z, columns.w);
      }
    }
  }
}

template <int IN_FLIGHT, int COUNT>
__device__ inline void wait_for_products(float (&sums)[COUNT]) {
  if constexpr (USE_WGMMA) wait_for_wgmma<IN_FLIGHT>();
  if constexpr (USE_WGMMA && !IN_FLIGHT)
#pragma unroll
    for (int i = 0; i < COUNT; ++i) pin(sums[i]);
}
