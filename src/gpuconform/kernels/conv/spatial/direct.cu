// Direct convolution in fp32 FMA. The layout is that of shape.cuh.
//
// A block makes FILTERS filters of one group at THREADS * PIXELS consecutive output pixels, counted across the
// whole batch. A thread keeps FILTERS x PIXELS sums in registers. The block walks the taps (channel, row,
// column) in chunks whose weights and input offsets it stages in shared memory; inputs come through the cache.

#include "../shape.cuh"

constexpr int CHUNK = 64;

struct alignas(16) Tap {
  Offset offset;
  int row, column;
};

extern "C" __global__ void __launch_bounds__(THREADS)
direct(const float* __restrict__ x, const float* __restrict__ weight, const float* __restrict__ bias,
       float* __restrict__ y, const Shape s) {
  __shared__ __align__(16) float weights[CHUNK][FILTERS];
  __shared__ Tap taps[CHUNK];

  const int group_channels = s.channels / s.groups, group_filters = s.filters / s.groups;
  const int terms = group_channels * s.filter_height * s.filter_width;
  const Offset out_plane = Offset(s.out_height) * s.out_width;

  Offset block = blockIdx.x;
  const int first_in_group = divmod(block, (group_filters + FILTERS - 1) / FILTERS) * FILTERS;
  const int group = divmod(block, s.groups);
  const int first_filter = group * group_filters + first_in_group;
  const int filters = min(FILTERS, group_filters - first_in_group);

  int top[PIXELS], left[PIXELS];
  Offset corner[PIXELS], target[PIXELS];
#pragma unroll
  for (int p = 0; p < PIXELS; ++p) {
    const Offset pixel = (block * PIXELS + p) * THREADS + threadIdx.x;
    const bool exists = pixel < s.batch * out_plane;
    Offset sample = exists ? pixel : 0;
    const int column = divmod(sample, s.out_width), row = divmod(sample, s.out_height);
    top[p] = row * s.stride_y - s.padding_y;
    left[p] = column * s.stride_x - s.padding_x;
    corner[p] = ((sample * s.channels + group * group_channels) * s.height + top[p]) * s.width + left[p];
    target[p] = exists ? (sample * s.filters + first_filter) * out_plane + Offset(row) * s.out_width + column : -1;
  }

  float sums[PIXELS][FILTERS] = {};
  for (int first_tap = 0; first_tap < terms; first_tap += CHUNK) {
    const int count = min(CHUNK, terms - first_tap);
    for (int i = threadIdx.x; i < CHUNK * FILTERS; i += THREADS) {
      const int f = i % FILTERS, t = i / FILTERS;
      weights[t][f] = f < filters && t < count ? weight[Offset(first_filter + f) * terms + first_tap + t] : 0.0f;
    }
    for (int t = threadIdx.x; t < count; t += THREADS) {
      const int tap = first_tap + t, channel = tap / (s.filter_height * s.filter_width);
      const int row = tap / s.filter_width % s.filter_height * s.dilation_y;
      const int column = tap % s.filter_width * s.dilation_x;
      taps[t] = {(Offset(channel) * s.height + row) * s.width + column, row, column};
    }
    __syncthreads();
#pragma unroll 4
    for (int t = 0; t < count; ++t) {
      const Tap tap = taps[t];
#pragma unroll
      for (int p = 0; p < PIXELS; ++p) {
        const bool inside =
            unsigned(top[p] + tap.row) < unsigned(s.height) && unsigned(left[p] + tap.column) < unsigned(s.width);
        const float value = inside ? x[corner[p] + tap.offset] : 0.0f;
#pragma unroll
        for (int f = 0; f < FILTERS; ++f) sums[p][f] = fmaf(value, weights[t][f], sums[p][f]);
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int p = 0; p < PIXELS; ++p)
#pragma unroll
    for (int f = 0; f < FILTERS; ++f)
      if (target[p] >= 0 && f < filters)
        y[target[p] + f * out_plane] = sums[p][f] + (bias ? bias[first_filter + f] : 0.0f);
}
