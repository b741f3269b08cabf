// The transforms of Winograd's F(2x2, 3x3); cuBLAS makes the 16 products between them.
// u is [16, filters, channels / groups], v [16, channels, tiles] and m [16, filters, tiles].
// The other layouts are those of shape.cuh.
//
// A thread transforms one filter or one tile, columns first and then rows; a warp's tiles are consecutive.

#include "../shape.cuh"

__device__ inline void filter_line(float a, float b, float c, float (&out)[4]) {
  out[0] = a;
  out[1] = 0.5f * (a + c + b);
  out[2] = 0.5f * (a + c - b);
  out[3] = c;
}

__device__ inline void input_line(float a, float b, float c, float d, float (&out)[4]) {
  out[0] = a - c;
  out[1] = b + c;
  out[2] = c - b;
  out[3] = d - b;
}

__device__ inline void output_line(float a, float b, float c, float d, float (&out)[2]) {
  out[0] = a + b + c;
  out[1] = b - c + d;
}

extern "C" __global__ void transform_filters(const float* __restrict__ weight, float* __restrict__ u, Offset count) {
  const Offset index = thread_index();
  if (index >= count) return;
  const float* g = weight + index * 9;
  float columns[3][4], line[4];
  for (int j = 0; j < 3; ++j) filter_line(g[j], g[3 + j], g[6 + j], columns[j]);
  for (int i = 0; i < 4; ++i) {
    filter_line(columns[0][i], columns[1][i], columns[2][i], line);
    for (int j = 0; j < 4; ++j) u[(i * 4 + j) * count + index] = line[j];
  }
}

extern "C" __global__ void transform_inputs(const float* __restrict__ x, float* __restrict__ v, const Shape s,
                                            const Tiling t) {
  Offset channel = thread_index();
  const int left = divmod(channel, t.columns) * 2 - s.padding_x, top = divmod(channel, t.rows) * 2 - s.padding_y;
  const int sample = divmod(channel, s.batch);
  if (channel >= s.channels) return;
  const Offset count = Offset(s.channels) * s.batch * t.rows * t.columns;
  const float* plane = plane_of(x, s, sample, int(channel));
  float columns[4][4], line[4];
  for (int j = 0; j < 4; ++j)
    input_line(padded_pixel(plane, s, top, left + j), padded_pixel(plane, s, top + 1, left + j),
               padded_pixel(plane, s, top + 2, left + j), padded_pixel(plane, s, top + 3, left + j), columns[j]);
  for (int i = 0; i < 4; ++i) {
    input_line(columns[0][i], columns[1][i], columns[2][i], columns[3][i], line);
    for (int j = 0; j < 4; ++j) v[(i * 4 + j) * count + thread_index()] = line[j];
  }
}

extern "C" __global__ void transform_outputs(const float* __restrict__ m, const float* __restrict__ bias,
                                             float* __restrict__ y, const Shape s, const Tiling t) {
  Offset filter = thread_index();
  const int left = divmod(filter, t.columns) * 2, top = divmod(filter, t.rows) * 2, sample = divmod(filter, s.batch);
  if (filter >= s.filters) return;
  const Offset count = Offset(s.filters) * s.batch * t.rows * t.columns;
  const float* tile = m + thread_index();
  float* plane = y + (Offset(sample) * s.filters + filter) * s.out_height * s.out_width;
  const float bias_value = bias ? bias[filter] : 0.0f;
  float columns[4][2], line[2];
  for (int j = 0; j < 4; ++j)
    output_line(tile[j * count], tile[(4 + j) * count], tile[(8 + j) * count], tile[(12 + j) * count], columns[j]);
  for (int i = 0; i < 2; ++i) {
    output_line(columns[0][i], columns[1][i], columns[2][i], columns[3][i], line);
    for (int j = 0; j < 2; ++j)
      if (top + i < s.out_height && left + j < s.out_width)
        plane[Offset(top + i) * s.out_width + left + j] = line[j] + bias_value;
  }
}
