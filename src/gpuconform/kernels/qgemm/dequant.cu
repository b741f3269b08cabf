// dense [n, k] = the quantized weights, each rounded once, for cuBLAS to multiply.
//
// The layout is that of gemv.cu. A thread makes eight consecutive columns, which is one 16-byte store.

#include "../../device/half.cuh"

extern "C" __global__ void dequant(const unsigned* __restrict__ codes, const Half* __restrict__ scales,
                                   const Half* __restrict__ zeros, uint4* __restrict__ dense, Offset vectors) {
  const Offset vector = Offset(blockIdx.x) * blockDim.x + threadIdx.x;
  if (vector >= vectors) return;
  const Offset entry = vector / (GROUP / 8);
  const float scale = to_float(scales[entry]), zero = ZEROS ? to_float(zeros[entry]) : float(1 << (BITS - 1));
  Half2 pairs[4] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const unsigned code = codes[vector * (BITS / 4) + i * BITS / 32] >> i * BITS % 32 & ((1 << BITS) - 1);
    pairs[i / 2] |= unsigned(to_half((float(code) - zero) * scale)) << i % 2 * 16;
  }
  dense[vector] = {pairs[0], pairs[1], pairs[2], pairs[3]};
}
