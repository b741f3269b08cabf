// mma.sync and wgmma for operands in the constant FORMAT. Sums are held as bits: of int32 for int8, and else of fp32.
//
// Every format has the same layout in bytes. An instruction takes 32 bytes of each row of a and of each column of b.

#include "warpgroups.cuh"

enum Format { AS_FP16, AS_BF16, AS_TF32, AS_E4M3, AS_E5M2, AS_INT8 };

#define WORDS_4(i) "+r"(sums[i]), "+r"(sums[i + 1]), "+r"(sums[i + 2]), "+r"(sums[i + 3])
#define WORDS_16(i) WORDS_4(i), WORDS_4(i + 4), WORDS_4(i + 8), WORDS_4(i + 12)

#define MMA_SYNC_OF(k, types)                                                                                   \
  asm("mma.sync.aligned.m16n8k" #k ".row.col." types " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : WORDS_4(0)                                                                                              \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// sums [16, 8] += a times b, in one warp. Lane 4g + q holds words q and q + 4 of rows g and g + 8 of a, the same words
// of column g of b, and columns 2q and 2q + 1 of rows g and g + 8 of the sums.
__device__ inline void mma_sync(unsigned (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
  if constexpr (FORMAT == AS_FP16) MMA_SYNC_OF(16, "f32.f16.f16.f32");
  if constexpr (FORMAT == AS_BF16) MMA_SYNC_OF(16, "f32.bf16.bf16.f32");
  if constexpr (FORMAT == AS_TF32) MMA_SYNC_OF(8, "f32.tf32.tf32.f32");
  if constexpr (FORMAT == AS_E4M3) MMA_SYNC_OF(32, "f32.e4m3.e4m3.f32");
  if constexpr (FORMAT == AS_E5M2) MMA_SYNC_OF(32, "f32.e5m2.e5m2.f32");
  if constexpr (FORMAT == AS_INT8) MMA_SYNC_OF(32, "s32.s8.s8.s32");
#else
  // Turing takes 16 bytes at a time from the same fragments, and for int8 only eight rows.
  static_assert(FORMAT == AS_FP16 || FORMAT == AS_INT8);
#pragma unroll
  for (int i = 0; i < 2; ++i)
    if constexpr (FORMAT == AS_FP16)
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
          : WORDS_4(0)
          : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(i ? b1 : b0));
    else
#pragma unroll
      for (int rows = 0; rows < 2; ++rows)
        asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
            : "+r"(sums[2 * rows]), "+r"(sums[2 * rows + 1])
            : "r"(a[2 * i + rows]), "r"(i ? b1 : b0));
#endif
}

#define WGMMA_OF(k, types, switches)                                                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k" #k "." types " {" NAMES_64 "}, %64, %65, " switches \
               : WORDS_16(0), WORDS_16(16), WORDS_16(32), WORDS_16(48)                                    \
               : "l"(descriptor_of(a, 32 * step)), "l"(descriptor_of(b, 32 * step)))

// sums [64, 128] += a times b, in four warps, for the steps of 32 bytes from `first` on. Both operands are swizzled
// rows that start at a multiple of 1024 bytes. A warp has 16 rows, and each four of its sums lie as those of mma_sync.
template <int STEPS>
__device__ inline void wgmma_and_wait(unsigned (&sums)[64], Address a, Address b, int first) {
#pragma unroll
  for (int i = 0; i < 64; ++i) pin(sums[i]);
  before_wgmma();
#pragma unroll
  for (int step = first; step < first + STEPS; ++step) {
    if constexpr (FORMAT == AS_FP16) WGMMA_OF(16, "f32.f16.f16", "1, 1, 1, 0, 0;");
    if constexpr (FORMAT == AS_BF16) WGMMA_OF(16, "f32.bf16.bf16", "1, 1, 1, 0, 0;");
    if constexpr (FORMAT == AS_TF32) WGMMA_OF(8, "f32.tf32.tf32", "1, 1, 1;");
    if constexpr (FORMAT == AS_E4M3) WGMMA_OF(32, "f32.e4m3.e4m3", "1, 1, 1;");
    if constexpr (FORMAT == AS_E5M2) WGMMA_OF(32, "f32.e5m2.e5m2", "1, 1, 1;");
    if constexpr (FORMAT == AS_INT8) WGMMA_OF(32, "s32.s8.s8", "1;");
  }
  commit_wgmma();
  wait_for_wgmma<0>();
#pragma unroll
  for (int i = 0; i < 64; ++i) pin(sums[i]);
}
