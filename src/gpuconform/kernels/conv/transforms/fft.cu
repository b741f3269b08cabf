// The data movement of overlap-save FFT convolution; cuFFT makes the transforms and cuBLAS the products.
// Tiles are [tiles, channels or filters, tile height, tile width]. The other layouts are those of shape.cuh.
//
// Every kernel has one thread for each element that it writes.

#include "../shape.cuh"

extern "C" __global__ void cut_tiles(const float* __restrict__ x, float* __restrict__ tiles, const Shape s,
                                     const Tiling t) {
  Offset sample = thread_index();
  const int j = divmod(sample, t.width), i = divmod(sample, t.height), channel = divmod(sample, s.channels);
  const int tile_column = divmod(sample, t.columns), tile_row = divmod(sample, t.rows);
  if (sample >= s.batch) return;
  tiles[thread_index()] = padded_pixel(plane_of(x, s, sample, channel), s, tile_row * t.step_y + i - s.padding_y,
                                 tile_column * t.step_x + j - s.padding_x);
}

// Spreads each filter, dilated, over the top left of a tile of zeros: [filters, channels / groups, height, width].
extern "C" __global__ void pad_filters(const float* __restrict__ weight, float* __restrict__ tiles, const Shape s,
                                       const Tiling t) {
  Offset filter = thread_index();
  const int j = divmod(filter, t.width), i = divmod(filter, t.height);
  if (filter >= Offset(s.filters) * (s.channels / s.groups)) return;
  const int row = i / s.dilation_y, column = j / s.dilation_x;
  const bool on_tap =
      i % s.dilation_y == 0 && j % s.dilation_x == 0 && row < s.filter_height && column < s.filter_width;
  tiles[thread_index()] = on_tap ? weight[(filter * s.filter_height + row) * s.filter_width + column] : 0.0f;
}

// Keeps the outputs that did not wrap around their tile and that the stride asks for, and adds the bias.
extern "C" __global__ void join_tiles(const float* __restrict__ tiles, const float* __restrict__ bias,
                                      float* __restrict__ y, const Shape s, const Tiling t) {
  Offset sample = thread_index();
  const int column = divmod(sample, s.out_width) * s.stride_x, row = divmod(sample, s.out_height) * s.stride_y;
  const int filter = divmod(sample, s.filters);
  if (sample >= s.batch) return;
  const Offset tile = (sample * t.rows + row / t.step_y) * t.columns + column / t.step_x;
  const float value = tiles[((tile * s.filters + filter) * t.height + row % t.step_y) * t.width + column % t.step_x];
  y[thread_index()] = value + (bias ? bias[filter] : 0.0f);
}
