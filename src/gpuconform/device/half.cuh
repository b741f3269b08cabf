// Arithmetic in fp16, or in bf16 if the constant BF16 is set. It is inline PTX, so that compiling needs none of the
// toolkit's headers.
#ifndef HALF_CUH
#define HALF_CUH

#include "shared.cuh"

using Offset = long long;
using Half = unsigned short;  // the bits of one number
using Half2 = unsigned;       // the bits of two, the first in the low half

__device__ inline float to_float(Half h) {
  if constexpr (BF16) return __uint_as_float(unsigned(h) << 16);
  float f;
  asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h));
  return f;
}

__device__ inline Half to_half(float f) {
  Half h;
  if constexpr (BF16) asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(h) : "f"(f));
  else asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f));
  return h;
}

__device__ inline Half2 to_half2(float first, float second) {
  Half2 h;
  if constexpr (BF16) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(h) : "f"(first), "f"(second));
  else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(h) : "f"(first), "f"(second));
  return h;
}

__device__ inline Half2 fma2(Half2 a, Half2 b, Half2 c) {
  Half2 d;
  if constexpr (BF16) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

// Computes (word & mask) | bits in one instruction; the compiler makes two when both constants are immediate.
__device__ inline unsigned mask_and_set(unsigned word, unsigned mask, unsigned bits) {
  unsigned d;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(d) : "r"(word), "r"(mask), "r"(bits));
  return d;
}

#define MMA(types)                                                                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// sums [16, 8] += a [16, 16] * b [16, 8], with the fragments spread over a warp as PTX prescribes.
__device__ inline void mma(float (&sums)[4], const Half2 (&a)[4], Half2 b0, Half2 b1) {
  if constexpr (BF16) MMA("bf16.bf16");
#if __CUDA_ARCH__ >= 800
  else MMA("f16.f16");
#else
  // Turing takes eight terms at a time, from the same fragments.
  else
#pragma unroll
    for (int i = 0; i < 2; ++i)
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(i ? b1 : b0));
#endif
}

// Adds the bias and the residual to an element of y [m, n] before it is rounded. Either may be null.
__device__ inline float with_addends(float sum, const Half* bias, const Half* residual, Offset row, Offset column,
                                     Offset n) {
  if (bias) sum += to_float(bias[column]);
  if (residual) sum += to_float(residual[row * n + column]);
  return sum;
}

#endif
