// One kernel for each scalar operation.
//
// operands is [3, count] words of 64 bits, each with one operand in its low bits; rows that an operation does not
// take are zero. expected is [count]. A result whose bits under `magnitude` exceed `infinity` is a NaN, and is
// compared as `magnitude`. Both are zero for an integer result.
//
// Every block does all the operations, its threads taking them in turn, and each thread stores one tally.

#include "tally.cuh"

using Word = unsigned long long;

// Instructions are named in full, so that no compiler option changes them. They take and give plain bits.
#define INSTRUCTION(name, Result, Operand, text, result, ...)                    \
  __device__ inline Result name(Operand a, Operand b = 0, Operand c = 0) {       \
    Result d;                                                                    \
    asm(text : result(d) : __VA_ARGS__);                                         \
    return d;                                                                    \
  }

using Half = unsigned short;
INSTRUCTION(add32, float, float, "add.rn.f32 %0, %1, %2;", "=f", "f"(a), "f"(b))
INSTRUCTION(multiply32, float, float, "mul.rn.f32 %0, %1, %2;", "=f", "f"(a), "f"(b))
INSTRUCTION(fma32, float, float, "fma.rn.f32 %0, %1, %2, %3;", "=f", "f"(a), "f"(b), "f"(c))
INSTRUCTION(divide32, float, float, "div.rn.f32 %0, %1, %2;", "=f", "f"(a), "f"(b))
INSTRUCTION(sqrt32, float, float, "sqrt.rn.f32 %0, %1;", "=f", "f"(a))
INSTRUCTION(add16, Half, Half, "add.rn.f16 %0, %1, %2;", "=h", "h"(a), "h"(b))
INSTRUCTION(multiply16, Half, Half, "mul.rn.f16 %0, %1, %2;", "=h", "h"(a), "h"(b))
INSTRUCTION(fma16, Half, Half, "fma.rn.f16 %0, %1, %2, %3;", "=h", "h"(a), "h"(b), "h"(c))
INSTRUCTION(widen, float, Half, "cvt.f32.f16 %0, %1;", "=f", "h"(a))
INSTRUCTION(narrow, Half, float, "cvt.rn.f16.f32 %0, %1;", "=h", "f"(a))
INSTRUCTION(nearest_int, unsigned, float, "cvt.rni.s32.f32 %0, %1;", "=r", "f"(a))
INSTRUCTION(truncated_int, unsigned, float, "cvt.rzi.s32.f32 %0, %1;", "=r", "f"(a))
INSTRUCTION(from_int, float, unsigned, "cvt.rn.f32.s32 %0, %1;", "=f", "r"(a))
INSTRUCTION(from_double, float, double, "cvt.rn.f32.f64 %0, %1;", "=f", "d"(a))

__device__ inline float as_float(Word word) { return __uint_as_float(unsigned(word)); }
__device__ inline unsigned bits_of(float x) { return __float_as_uint(x); }
__device__ inline unsigned bits_of(Half x) { return x; }
__device__ inline unsigned bits_of(unsigned x) { return x; }

#define KERNEL(name, result)                                                                                   \
  extern "C" __global__ void name(Tally* tallies, const unsigned* expected, const Word* operands, Offset count, \
                                  Offset magnitude, Offset infinity) {                                         \
    Tally tally;                                                                                               \
    _Pragma("unroll 1") for (Offset i = threadIdx.x; i < count; i += blockDim.x) {                             \
      [[maybe_unused]] const Word a = operands[i], b = operands[count + i], c = operands[2 * count + i];       \
      const unsigned bits = bits_of(result);                                                                   \
      tally.compare((bits & magnitude) > infinity ? unsigned(magnitude) : bits, expected, i);                  \
    }                                                                                                          \
    tally.store(tallies);                                                                                      \
  }

KERNEL(fp32_add, add32(as_float(a), as_float(b)))
KERNEL(fp32_multiply, multiply32(as_float(a), as_float(b)))
KERNEL(fp32_fma, fma32(as_float(a), as_float(b), as_float(c)))
KERNEL(fp32_divide, divide32(as_float(a), as_float(b)))
KERNEL(fp32_sqrt, sqrt32(as_float(a)))

KERNEL(fp16_add, add16(Half(a), Half(b)))
KERNEL(fp16_multiply, multiply16(Half(a), Half(b)))
KERNEL(fp16_fma, fma16(Half(a), Half(b), Half(c)))
// fp16 has neither instruction. Rounding twice does no harm, since 24 bits are at least 2 * 11 + 2.
KERNEL(fp16_divide, narrow(divide32(widen(Half(a)), widen(Half(b)))))
KERNEL(fp16_sqrt, narrow(sqrt32(widen(Half(a)))))

KERNEL(fp16_to_fp32, widen(Half(a)))
KERNEL(fp32_to_fp16, narrow(as_float(a)))
#if __CUDA_ARCH__ >= 800
INSTRUCTION(to_bf16, Half, float, "cvt.rn.bf16.f32 %0, %1;", "=h", "f"(a))
KERNEL(fp32_to_bf16, to_bf16(as_float(a)))
#endif
KERNEL(fp64_to_fp32, from_double(__longlong_as_double(Offset(a))))
KERNEL(fp32_to_int32_nearest, nearest_int(as_float(a)))
KERNEL(fp32_to_int32_truncated, truncated_int(as_float(a)))
KERNEL(int32_to_fp32, from_int(unsigned(a)))
