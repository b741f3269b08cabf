// The rotary embedding and the cache update as kernels of their own, for a prompt and for steps that are not fused.
//
// Layout: queries, keys and values are [sequences * count, heads * head_size], each with its own stride from row to
// row. A sequence's rows start at its entry of `positions`. `rotate` writes dense queries and then dense keys. The
// cache holds keys and then values; its strides count elements, and its heads are numbered through all sequences.
// Work: a block for each row. A thread of `rotate` takes single elements, and one of `append` 8 neighbours.

#include "../../device/half.cuh"
#include "../../device/overlap.cuh"
#include "lanes.cuh"
#include "rotary.cuh"

extern "C" __global__ void rotate(const Half* queries, const Half* keys, const long long* positions,
                                  const CosSin* cos_sin, Half* y, long long query_stride, long long key_stride,
                                  long long count, long long capacity, long long heads, long long head_size,
                                  long long rotary, long long interleaved) {
  let_next_kernel_start();
  wait_for_earlier_kernels();

  const long long row = blockIdx.x, position = positions[blockIdx.x / unsigned(count)] + blockIdx.x % unsigned(count);
  if (position >= capacity) return;
  const int size = head_size, width = heads * head_size;
  for (int at = threadIdx.x; at < width; at += blockDim.x) {
    const int i = at % size;
    const Rotation rotation = rotation_of(i, cos_sin, position, rotary, interleaved);
    const Half query = rotated(queries + row * query_stride + at - i, i, rotation);
    const Half key = rotated(keys + row * key_stride + at - i, i, rotation);
    y[row * width + at] = query;
    y[(gridDim.x + row) * width + at] = key;
  }
}

extern "C" __global__ void append(const Vector* keys, const Vector* values, const long long* positions, Vector* cache,
                                  long long key_stride, long long value_stride, long long count, long long capacity,
                                  long long heads, long long head_size, long long kind_stride, long long head_stride,
                                  long long position_stride) {
  let_next_kernel_start();
  wait_for_earlier_kernels();

  const long long row = blockIdx.x, sequence = blockIdx.x / unsigned(count);
  const long long position = positions[sequence] + blockIdx.x % unsigned(count);
  if (position >= capacity) return;
  const int vectors = head_size / VECTOR;
  for (int at = threadIdx.x; at < heads * vectors; at += blockDim.x) {
    const Vector key = keys[row * (key_stride / VECTOR) + at], value = values[row * (value_stride / VECTOR) + at];
    const long long start = (sequence * heads + at / vectors) * head_stride + position * position_stride;
    cache[start / VECTOR + at % vectors] = key;
    cache[(kind_stride + start) / VECTOR + at % vectors] = value;
  }
}
