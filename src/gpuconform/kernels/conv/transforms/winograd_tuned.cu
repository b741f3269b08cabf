// Winograd's F(TILE x TILE, TAPS x TAPS), with the matrices OUTPUT, FILTER and INPUT of numerics/winograd.py.
// product.cu makes the POINTS products between the transforms. v is [POINTS, channels, pitch] and m [POINTS, filters,
// pitch], where the tiles of the whole batch are padded to `pitch` with zeros. u is [POINTS, channels, filter_pitch],
// where zeros pad the filters of the channel's group. The other layouts are those of shape.cuh.
//
// A thread transforms one filter or one tile in registers; a warp's tiles are consecutive. With so few channels
// that a thread can hold all of a tile's, `fused` does everything and nothing but the output is written.

#include "../shape.cuh"
#include "../../../device/overlap.cuh"

constexpr int SIDE = TILE + TAPS - 1, POINTS = SIDE * SIDE, HALO = (TAPS - 1) / 2;

struct alignas(TILE * sizeof(float)) RowVector {
  float at[TILE];
};

struct TileCorner {
  Offset sample;
  int top, left;
};

__device__ inline TileCorner corner_of(Offset tile, const Tiling& t) {
  const int left = divmod(tile, t.columns) * TILE, top = divmod(tile, t.rows) * TILE;
  return {tile, top, left};
}

__device__ inline bool has_aligned_vectors(const float* tensor, int width) {
  return width % TILE == 0 && reinterpret_cast<unsigned long long>(tensor) % sizeof(RowVector) == 0;
}

// Gives the transpose of matrix * in. Once the loops are unrolled, its zeros cost nothing.
template <int TO, int FROM, int LINES>
__device__ inline void transform_columns(const float (&matrix)[TO][FROM], const float (&in)[FROM][LINES],
                                         float (&out)[LINES][TO]) {
#pragma unroll
  for (int line = 0; line < LINES; ++line)
#pragma unroll
    for (int to = 0; to < TO; ++to) {
      float sum = -0.0f;
#pragma unroll
      for (int from = 0; from < FROM; ++from)
        if (matrix[to][from] != 0.0f) sum = fmaf(matrix[to][from], in[from][line], sum);
      out[line][to] = sum;
    }
}

template <int TO, int FROM>
__device__ inline void transform(const float (&matrix)[TO][FROM], const float (&in)[FROM][FROM], float (&out)[TO][TO]) {
  float half[FROM][TO];
  transform_columns(matrix, in, half);
  transform_columns(matrix, half, out);
}

__device__ inline void transform_filter(const float* taps, float (&u)[SIDE][SIDE]) {
  float g[TAPS][TAPS];
#pragma unroll
  for (int i = 0; i < TAPS * TAPS; ++i) g[i / TAPS][i % TAPS] = taps[i];
  transform(FILTER, g, u);
}

// Where the padding keeps the size, the middle of each row is one aligned vector that lies wholly inside the image.
template <bool VECTORS>
__device__ inline void read_tile(const float* plane, const Shape& s, const TileCorner& p,
                                 float (&d)[SIDE][SIDE]) {
  const int top = p.top - s.padding_y, left = p.left - s.padding_x;
#pragma unroll
  for (int i = 0; i < SIDE; ++i) {
    const bool inside = p.sample < s.batch && unsigned(top + i) < unsigned(s.height);
    const float* row = plane + Offset(top + i) * s.width + left;
    RowVector vector = {};
    if (VECTORS && inside) vector = *reinterpret_cast<const RowVector*>(row + HALO);
#pragma unroll
    for (int j = 0; j < SIDE; ++j)
      if (VECTORS && j >= HALO && j < HALO + TILE)
        d[i][j] = vector.at[j - HALO];
      else
        d[i][j] = inside && unsigned(left + j) < unsigned(s.width) ? row[j] : 0.0f;
  }
}

__device__ inline void transform_input(const float* x, const Shape& s, const TileCorner& p, int channel,
                                       float (&v)[SIDE][SIDE]) {
  float d[SIDE][SIDE];
  if (s.padding_x == HALO && has_aligned_vectors(x, s.width))
    read_tile<true>(plane_of(x, s, p.sample, channel), s, p, d);
  else
    read_tile<false>(plane_of(x, s, p.sample, channel), s, p, d);
  transform(INPUT, d, v);
}

__device__ inline void transform_output(const float (&m)[SIDE][SIDE], float bias_value, float* __restrict__ y,
                                        const Shape& s, const TileCorner& p, int filter) {
  float outputs[TILE][TILE];
  transform(OUTPUT, m, outputs);
  float* corner = y + ((p.sample * s.filters + filter) * s.out_height + p.top) * s.out_width + p.left;
#pragma unroll
  for (int i = 0; i < TILE; ++i) {
    RowVector vector;
#pragma unroll
    for (int j = 0; j < TILE; ++j) vector.at[j] = outputs[i][j] + bias_value;
    float* row = corner + Offset(i) * s.out_width;
    const bool inside = p.top + i < s.out_height;
    if (has_aligned_vectors(y, s.out_width)) {
      if (inside) *reinterpret_cast<RowVector*>(row) = vector;
    } else {
#pragma unroll
      for (int j = 0; j < TILE; ++j)
        if (inside && p.left + j < s.out_width) row[j] = vector.at[j];
    }
  }
}

__device__ inline void scatter(const float (&points)[SIDE][SIDE], float* __restrict__ first, Offset stride) {
#pragma unroll
  for (int i = 0; i < POINTS; ++i, first += stride) *first = points[i / SIDE][i % SIDE];
}

// Transforms both operands in one launch, since either alone may leave a GPU idle. The first blocks take the filters.
extern "C" __global__ void __launch_bounds__(THREADS)
transform_operands(const float* x, const float* weight, float* u, float* v, const Shape s, const Tiling t, Offset pitch,
                   Offset filter_pitch) {
  const int group_channels = s.channels / s.groups, group_filters = s.filters / s.groups;
  const Offset pairs = s.channels * filter_pitch;
  const Offset index = thread_index(), in_v = index - (pairs + THREADS - 1) / THREADS * THREADS;
  float points[SIDE][SIDE] = {};
  let_next_kernel_start();
  wait_for_earlier_kernels();
  if (index < pairs) {
    Offset group = index;
    const int filter = divmod(group, int(filter_pitch)), channel = divmod(group, group_channels);
    if (filter < group_filters)
      transform_filter(weight + ((group * group_filters + filter) * group_channels + channel) * (TAPS * TAPS), points);
    scatter(points, u + index, pairs);
  } else if (in_v >= 0 && in_v < s.channels * pitch) {
    transform_input(x, s, corner_of(in_v % pitch, t), int(in_v / pitch), points);
    scatter(points, v + in_v, s.channels * pitch);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
transform_products(const float* m, const float* bias, float* y, const Shape s, const Tiling t, Offset pitch) {
  let_next_kernel_start();
  const Offset index = thread_index(), filter = index / pitch;
  const TileCorner p = corner_of(index % pitch, t);
  wait_for_earlier_kernels();
  if (filter >= s.filters || p.sample >= s.batch) return;
  float points[SIDE][SIDE];
  const float* point = m + index;
#pragma unroll
  for (int i = 0; i < POINTS; ++i, point += s.filters * pitch) points[i / SIDE][i % SIDE] = *point;
  transform_output(points, bias ? bias[filter] : 0.0f, y, s, p, int(filter));
}

// A block makes `per_block` filters of one group, at most FUSED_FILTERS, at THREADS tiles.
extern "C" __global__ void __launch_bounds__(THREADS, 3)
fused(const float* __restrict__ x, const float* __restrict__ weight, const float* __restrict__ bias,
      float* __restrict__ y, const Shape s, const Tiling t, Offset per_block) {
  __shared__ __align__(16) float u[FUSED_FILTERS][FUSED_CHANNELS][SIDE][SIDE];
  __shared__ float biases[FUSED_FILTERS];
  const int group_channels = s.channels / s.groups, group_filters = s.filters / s.groups;
  Offset block = blockIdx.x;
  const int first_in_group = divmod(block, (group_filters + int(per_block) - 1) / int(per_block)) * int(per_block);
  const int group = divmod(block, s.groups), first_filter = group * group_filters + first_in_group;
  const int filters = min(int(per_block), group_filters - first_in_group);

  for (int i = threadIdx.x; i < filters * FUSED_CHANNELS; i += THREADS) {
    const int f = i / FUSED_CHANNELS, c = i % FUSED_CHANNELS;
    float points[SIDE][SIDE] = {};
    if (c < group_channels)
      transform_filter(weight + (Offset(first_filter + f) * group_channels + c) * (TAPS * TAPS), points);
    scatter(points, u[f][c][0], 1);
    if (c == 0) biases[f] = bias ? bias[first_filter + f] : 0.0f;
  }
  const TileCorner p = corner_of(block * THREADS + threadIdx.x, t);
  float v[FUSED_CHANNELS][SIDE][SIDE] = {};
#pragma unroll
  for (int c = 0; c < FUSED_CHANNELS; ++c)
    if (c < group_channels) transform_input(x, s, p, group * group_channels + c, v[c]);
  __syncthreads();
  if (p.sample >= s.batch) return;

#pragma unroll 1
  for (int f = 0; f < filters; ++f) {
    float m[SIDE][SIDE] = {};
#pragma unroll
    for (int i = 0; i < POINTS; ++i)
#pragma unroll
      for (int c = 0; c < FUSED_CHANNELS; ++c)
        m[i / SIDE][i % SIDE] = fmaf(u[f][c][i / SIDE][i % SIDE], v[c][i / SIDE][i % SIDE], m[i / SIDE][i % SIDE]);
    transform_output(m, biases[f], y, s, p, first_filter + f);
  }
}
