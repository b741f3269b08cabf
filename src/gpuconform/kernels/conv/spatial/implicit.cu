// Convolution as a matrix product on tensor cores, whose columns are gathered on their way into shared memory.
// Every tensor is channels-last, with the channels of each group padded to whole vectors of eight:
// x [batch, height, width, groups, vectors], weight [filters, filter_height, filter_width, vectors],
// y [batch, out_height, out_width, filters].
//
// A block makes WARPGROUPS * 64 filters of one group at PIXELS consecutive output pixels, counted across the batch.
// A warpgroup is four warps, and a warp keeps the sums of 16 filters. A step is eight vectors of every filter and of
// every pixel's window. The copies of PREFETCHED steps are under way while one is multiplied, and the products of
// PRODUCTS_IN_FLIGHT earlier steps may still run.

#include "../shape.cuh"
#include "tile_product.cuh"

constexpr int THREADS = WARPGROUPS * 128, FILTERS = WARPGROUPS * 64, ROWS_AT_ONCE = THREADS / 8;
constexpr int PIXEL_ROUNDS = (PIXELS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE, PREFETCHED = STAGES - 1 - PRODUCTS_IN_FLIGHT;
constexpr int STAGE_BYTES = (FILTERS + PIXELS) * ROW_BYTES;

// The top left corner of a pixel's window, which may begin in the padding.
struct alignas(16) Corner {
  Offset vector;
  int row, column;
};

// The position of a vector in a window, or the distance between two. Adding two needs only carries, where a flat index
// would need divisions.
struct WindowIndex {
  int row, column, vector;

  __device__ WindowIndex(int index, int vectors, int columns)
      : row(index / vectors / columns), column(index / vectors % columns), vector(index % vectors) {}

  __device__ void advance(const WindowIndex& by, int vectors, int columns) {
    row += by.row, column += by.column, vector += by.vector;
    if (vector >= vectors) vector -= vectors, ++column;
    if (column >= columns) column -= columns, ++row;
  }
};

union Shared {
  char stages[STAGES][STAGE_BYTES];
  Corner corners[PIXELS];
  // One vector of padding puts the lanes of a warp into different banks.
  Half outputs[PIXELS][FILTERS + 8];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && PREFETCHED >= 1 && PIXELS % 8 == 0);

// A pixel past the last repeats it, and is not written.
__device__ inline Corner corner_of(Offset pixel, Offset pixels, const Shape& s, int group, int vectors) {
  Offset sample = min(pixel, pixels - 1);
  const int column = divmod(sample, s.out_width) * s.stride_x - s.padding_x;
  const int row = divmod(sample, s.out_height) * s.stride_y - s.padding_y;
  return {(((sample * s.height + row) * s.width + column) * s.groups + group) * vectors, row, column};
}

// `y` is at the block's first pixel and filter.
__device__ inline void write_outputs(const Shared& shared, Half* y, int pixels, int filters, const Shape& s) {
  const bool aligned = s.filters / s.groups % 8 == 0;
  const int first = threadIdx.x % (FILTERS / 8) * 8;
  if (first >= filters) return;
#pragma unroll 4
  for (int pixel = threadIdx.x / (FILTERS / 8); pixel < pixels; pixel += THREADS / (FILTERS / 8)) {
    const Half* const from = &shared.outputs[pixel][first];
    Half* const to = y + Offset(pixel) * s.filters + first;
    if (aligned) *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
    else
#pragma unroll 1
      for (int i = 0; i < min(8, filters - first); ++i) to[i] = from[i];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
implicit_gemm(const uint4* __restrict__ x, const uint4* __restrict__ weight, const Half* __restrict__ bias,
              Half* __restrict__ y, const Shape s) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);

  const int group_filters = s.filters / s.groups;
  const int vectors = (s.channels / s.groups + 7) / 8, window = vectors * s.filter_height * s.filter_width;
  const int steps = (window + 7) / 8;
  const Offset pixels = Offset(s.batch) * s.out_height * s.out_width;

  Offset block = blockIdx.x;
  const int first_in_group = divmod(block, (group_filters + FILTERS - 1) / FILTERS) * FILTERS;
  const int group = divmod(block, s.groups), first_filter = group * group_filters + first_in_group;
  const int filters = min(FILTERS, group_filters - first_in_group);
  const Offset first_pixel = block * PIXELS;

  // Eight threads copy a row, so one of them works its corner out for all.
  for (int i = threadIdx.x; i < PIXELS; i += THREADS)
    shared.corners[i] = corner_of(first_pixel + i, pixels, s, group, vectors);
  __syncthreads();
  const int slot = threadIdx.x % 8, first_row = threadIdx.x / 8;
  Corner corners[PIXEL_ROUNDS];
#pragma unroll
  for (int p = 0; p < PIXEL_ROUNDS; ++p) corners[p] = shared.corners[min(first_row + p * ROWS_AT_ONCE, PIXELS - 1)];
  __syncthreads();

  const Address stages = address_of(shared.stages), first_target = stages + swizzled_offset(first_row, slot);
  const WindowIndex per_step(8, vectors, s.filter_width);
  WindowIndex term(slot, vectors, s.filter_width);
  const uint4* filter_term = weight + Offset(first_filter + first_row) * window + slot;
  const auto fetch_next = [&](int stage) {
    const bool exists = term.row < s.filter_height;
    const int row = term.row * s.dilation_y, column = term.column * s.dilation_x;
    const uint4* const shifted = x + (Offset(row) * s.width + column) * (s.groups * vectors) + term.vector;
    const Address to = first_target + stage * STAGE_BYTES;
#pragma unroll
    for (int f = 0; f < FILTERS; f += ROWS_AT_ONCE)
      start_copy<16>(to + f * ROW_BYTES, filter_term + Offset(f) * window, exists & first_row + f < filters);
#pragma unroll
    for (int p = 0; p < PIXEL_ROUNDS; ++p) {
      const bool inside = exists & unsigned(corners[p].row + row) < unsigned(s.height) &
                          unsigned(corners[p].column + column) < unsigned(s.width);
      if ((p + 1) * ROWS_AT_ONCE <= PIXELS || first_row + p * ROWS_AT_ONCE < PIXELS)
        start_copy<16, !THROUGH_L1>(to + (FILTERS + p * ROWS_AT_ONCE) * ROW_BYTES, shifted + corners[p].vector, inside);
    }
    term.advance(per_step, vectors, s.filter_width), filter_term += 8;
  };
  const auto fetch = [&](int step) {
    if (step < steps) fetch_next(step % STAGES);
    commit_copies();
  };

#pragma unroll 1
  for (int step = 0; step < PREFETCHED; ++step) fetch(step);

  // Were there a way around the loop, the compiler would clear the sums late, and then run each wgmma alone.
  float sums[PIXELS / 2] = {};
  int step = 0;
#pragma unroll 1
  do {
    wait_for_groups<PREFETCHED - 1>();
    fence_copies_for_wgmma();
    // Past this, the step has arrived whole, and no warp still multiplies the stage that is fetched into next.
    __syncthreads();
    const Address stage = stages + step % STAGES * STAGE_BYTES;
    start_product(sums, stage, stage + FILTERS * ROW_BYTES);
    fetch(step + PREFETCHED);
    wait_for_products<PRODUCTS_IN_FLIGHT>(sums);
  } while (++step < steps);
  wait_for_products<0>(sums);
  __syncthreads();

  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int filter = threadIdx.x / 32 * 16 + half * 8 + lane / 4;
    const float bias_value = bias && filter < filters ? to_float(bias[first_filter + filter]) : 0.0f;
#pragma unroll
    for (int i = 0; i < PIXELS / 4; ++i)
      shared.outputs[i / 2 * 8 + lane % 4 * 2 + i % 2][filter] =
          to_half(sums[i / 2 * 4 + half * 2 + i % 2] + bias_value);
  }
  __syncthreads();
  write_outputs(shared, y + first_pixel * s.filters + first_filter, int(min(Offset(PIXELS), pixels - first_pixel)),
                filters, s);
}
