// Vectors of 16-bit numbers, and reductions over lanes. Needs half.cuh.
//
// No pointer in the decoder's kernels is __restrict__: that would let a load move ahead of wait_for_earlier_kernels().

constexpr int VECTOR = 8;
constexpr unsigned ALL_LANES = 0xffffffffu;

struct alignas(16) Vector {
  Half2 pairs[VECTOR / 2];
};

__device__ inline float element_of(const Vector& vector, int i) {
  return to_float(Half(vector.pairs[i / 2] >> (i % 2 * 16)));
}

__device__ inline Vector rounded_vector(const float (&values)[VECTOR]) {
  Vector vector;
#pragma unroll
  for (int i = 0; i < VECTOR / 2; ++i) {
    vector.pairs[i] = Half2(to_half(values[2 * i])) | Half2(to_half(values[2 * i + 1])) << 16;
  }
  return vector;
}

// These reduce over the lanes whose numbers differ only in the bits of value FIRST to END / 2. All get the result.
template <int FIRST, int END>
__device__ inline float sum_over_lanes(float value) {
#pragma unroll
  for (int bit = FIRST; bit < END; bit *= 2) value += __shfl_xor_sync(ALL_LANES, value, bit);
  return value;
}

template <int FIRST, int END>
__device__ inline float max_over_lanes(float value) {
#pragma unroll
  for (int bit = FIRST; bit < END; bit *= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, bit));
  return value;
}
