// The implicit GEMM for one group at stride 1, fed by Hopper's Tensor Memory Accelerator (TMA). It compiles for sm_90a
// only. implicit.cu takes any case, and describes the layouts.
//
// Lay the padded rows of all images end to end, so that neighbours share their padding. A row then takes
// out_width + gap positions, and the TAPS taps of one filter row read the same strip of positions, each a little
// further on. So a strip is fetched once for them all, and the sums that fall into gaps are dropped.
//
// A tile is 64 filters at `pixels` consecutive output pixels, which with their gaps fit into POSITIONS. A step is
// CHANNELS channels of one filter row: 64, or 8 for an input that has no more. A block takes one tile after another.
// Four consumer warps multiply, and store their outputs by TMA. A fifth, the producer, keeps STAGES steps fetched,
// also across a tile's end.

#include "../../../device/tma.cuh"
#include "../../../device/overlap.cuh"
#include "../shape.cuh"
#include "tile_product.cuh"

constexpr bool NARROW = CHANNELS == 8;
constexpr int FILTERS = 64, WARPGROUP = 128, PIXEL_BYTES = CHANNELS * 2, TAP_BYTES = FILTERS * PIXEL_BYTES;
constexpr int PAIRS = (POSITIONS + 15) / 16;

struct Shared {
  char outputs[POSITIONS * ROW_BYTES];
  char weights[STAGES][TAPS][TAP_BYTES];
  char strips[STAGES][(POSITIONS + HALO) * PIXEL_BYTES];
  uint4 zeros[NARROW ? POSITIONS : 1];
  Barrier full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && STAGES >= 2 && (!NARROW || POSITIONS >= FILTERS));
static_assert(POSITIONS % 8 == 0 && POSITIONS <= 256 && HALO % 8 == 0);

struct StripLayout {
  unsigned pixels, gap, filter_tiles, tiles, steps;
  unsigned reciprocal;  // 2^31 over the positions of a row, rounded up
};

struct Pipeline {
  int stage = 0, round = 0, previous = 0;

  __device__ void advance() {
    previous = stage;
    if (++stage == STAGES) stage = 0, ++round;
  }
};

__device__ inline void fetch(Shared& shared, const TensorMap& x, const TensorMap& weight, const Shape& s,
                             const StripLayout& layout, int& tries_left) {
  // If so, each stage gets the same weights in every round, and they are fetched only once.
  const bool weights_stay = layout.filter_tiles == 1 && STAGES % layout.steps == 0;
  Pipeline pipeline;
  for (unsigned tile = blockIdx.x; tile < layout.tiles; tile += gridDim.x) {
    const unsigned pixel = tile / layout.filter_tiles * layout.pixels, row = pixel / s.out_width;
    const int filter = tile % layout.filter_tiles * FILTERS;
    const Pixel first = {int(row / s.out_height), int(row % s.out_height) - s.padding_y,
                         int(pixel % s.out_width) - s.padding_x};
    for (int channel = 0; channel < s.channels; channel += CHANNELS)
#pragma unroll 1
      for (int filter_row = 0; filter_row < s.filter_height; ++filter_row, pipeline.advance()) {
        wait_on(shared.empty[pipeline.stage], pipeline.round - 1, tries_left);
        if (!elected()) continue;
        Barrier& full = shared.full[pipeline.stage];
        const bool held = weights_stay && pipeline.round > 0;
        arrive_expecting(full, sizeof shared.strips[0] + (held ? 0 : sizeof shared.weights[0]));
        copy_pixels(address_of(shared.strips[pipeline.stage]), x, channel, first, filter_row * s.dilation_y, full);
        if (held) continue;
#pragma unroll
        for (int t = 0; t < TAPS; ++t)
          copy_box(address_of(shared.weights[pipeline.stage][t]), weight, channel, filter_row * TAPS + t, filter, full);
      }
  }
}

// The wgmma descriptor of an operand that is two runs of vectors, not swizzled.
__device__ inline unsigned long long unswizzled_descriptor(Address first, Address second) {
  return 128ull / 16 << 32 | (second - first) / 16 << 16 | (first & 0x3ffff) / 16;
}

// An instruction takes 16 channels of a tap, or the eight of two taps. An odd tap out is paired with zeros.
__device__ inline void start_step(float (&sums)[POSITIONS / 2], const Shared& shared, int stage, int to_next_tap) {
  const Address weights = address_of(shared.weights[stage]), zeros = address_of(shared.zeros);
  before_wgmma();
#pragma unroll
  for (int t = 0; t < TAPS; t += 1 + NARROW) {
    const Address tap = weights + t * TAP_BYTES, strip = address_of(shared.strips[stage]) + t * to_next_tap;
    if constexpr (NARROW)
      wgmma(sums, unswizzled_descriptor(tap, t + 1 < TAPS ? tap + TAP_BYTES : zeros),
            unswizzled_descriptor(strip, t + 1 < TAPS ? strip + to_next_tap : zeros));
    else
#pragma unroll
      for (int k = 0; k < 4; ++k)
        wgmma(sums, descriptor_of(weights, t * TAP_BYTES + k * 32), descriptor_of(strip, k * 32));
  }
  commit_wgmma();
}

// The row of `outputs` in which a position's sums wait to be stored. Pixels are packed from the first row on, and gaps
// from the last row back. The mask only tells the compiler that it is not negative.
__device__ inline int row_of(int position, int first_column, const Shape& s, const StripLayout& layout) {
  const unsigned from_row_start = first_column + position, rows = __umulhi(2 * from_row_start, layout.reciprocal);
  const int into_gap = int(from_row_start - rows * (s.out_width + layout.gap)) - s.out_width;
  return ((into_gap < 0 ? position : POSITIONS - 1 - into_gap) - rows * layout.gap) & 255;
}

__device__ inline void sync_consumers() { asm volatile("bar.sync 1, 128;" ::: "memory"); }

// These do the reverse of load_fragments, with each matrix transposed.
__device__ inline void store_transposed(Address shared, Half2 a, Half2 b, Half2 c, Half2 d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(shared), "r"(a), "r"(b), "r"(c), "r"(d)
               : "memory");
}

__device__ inline void store_transposed(Address shared, Half2 a, Half2 b) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(shared), "r"(a), "r"(b)
               : "memory");
}

// For a y whose rows are not whole vectors, which TMA cannot store.
__device__ inline void store_by_element(const char* rows, Half* y, int filter, Offset pixel, int pixels,
                                        const Shape& s) {
  const int own = threadIdx.x % FILTERS;
  const int count = min(Offset(pixels), Offset(s.batch) * s.out_height * s.out_width - pixel);
  if (filter + own >= s.filters) return;
#pragma unroll 1
  for (int row = threadIdx.x / FILTERS; row < count; row += WARPGROUP / FILTERS)
    y[(pixel + row) * s.filters + filter + own] =
        reinterpret_cast<const Half*>(rows + swizzled_offset(row, own / 8))[own % 8];
}

__device__ inline void multiply(Shared& shared, const Half* bias, Half* y, const TensorMap& y_map, const Shape& s,
                                const StripLayout& layout, int& tries_left) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  Pipeline pipeline;
  for (unsigned tile = blockIdx.x; tile < layout.tiles; tile += gridDim.x) {
    const unsigned pixel = tile / layout.filter_tiles * layout.pixels;
    const int filter = tile % layout.filter_tiles * FILTERS, own = filter + warp * 16 + lane / 4;
    Half biases[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) biases[half] = bias && own + half * 8 < s.filters ? bias[own + half * 8] : 0;

    float sums[POSITIONS / 2] = {};
    Address rows[PAIRS];
    int step = 0;
#pragma unroll 1
    do {
      wait_on(shared.full[pipeline.stage], pipeline.round, tries_left);
      start_step(sums, shared, pipeline.stage, s.dilation_x * PIXEL_BYTES);
      // After the loop, the compiler would work these out only once the tensor cores stand idle.
      if (step == 0)
#pragma unroll
        for (int p = 0; p < PAIRS; ++p) {
          const int row = row_of(p * 16 + lane / 16 * 8 + lane % 8, pixel % s.out_width, s, layout);
          rows[p] = address_of(shared.outputs) + swizzled_offset(row, warp * 2 + lane / 8 % 2);
        }
      wait_for_products<1>(sums);
      if (step > 0) arrive(shared.empty[pipeline.previous]);
      pipeline.advance();
    } while (++step < layout.steps);

    wait_for_stores(), sync_consumers();
    wait_for_products<0>(sums);
    arrive(shared.empty[pipeline.previous]);

    const float addends[2] = {to_float(biases[0]), to_float(biases[1])};
    const auto pair = [&](int i) { return to_half2(sums[2 * i] + addends[i % 2], sums[2 * i + 1] + addends[i % 2]); };
#pragma unroll
    for (int p = 0; p < POSITIONS / 16; ++p)
      store_transposed(rows[p], pair(4 * p), pair(4 * p + 1), pair(4 * p + 2), pair(4 * p + 3));
    if constexpr (POSITIONS % 16) store_transposed(rows[PAIRS - 1], pair(POSITIONS / 4 - 2), pair(POSITIONS / 4 - 1));
    show_writes_to_async_units(), sync_consumers();
    if (s.filters % 8) store_by_element(shared.outputs, y, filter, pixel, layout.pixels, s);
    else if (threadIdx.x == 0) store_box(address_of(shared.outputs), y_map, filter, pixel);
  }
  wait_for_stores();
}

extern "C" __global__ void __launch_bounds__(WARPGROUP + 32, RESIDENT_BLOCKS)
strip_gemm(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight, const Half* bias, Half* y,
           const __grid_constant__ TensorMap y_map, const Shape s, const StripLayout layout) {
  extern __shared__ __align__(1024) char memory[];
  // The shuffle keeps the compiler from reading the address anew, from a slow register, in every step.
  Shared& shared = *static_cast<Shared*>(__cvta_shared_to_generic(__shfl_sync(~0u, address_of(memory), 0)));
  const bool is_producer = __shfl_sync(~0u, int(threadIdx.x), 0) == WARPGROUP;

  let_next_kernel_start();
  if constexpr (NARROW)
    for (int i = threadIdx.x; i < POSITIONS; i += blockDim.x) shared.zeros[i] = {};
  if (threadIdx.x < STAGES)
    start_barrier(shared.full[threadIdx.x], 1), start_barrier(shared.empty[threadIdx.x], WARPGROUP);
  show_writes_to_async_units();
  if (threadIdx.x == WARPGROUP) prefetch_map(x), prefetch_map(weight), prefetch_map(y_map);
  __syncthreads();
  wait_for_earlier_kernels();

  int tries_left = MAX_TRIES;
  if (is_producer) fetch(shared, x, weight, s, layout, tries_left);
  else multiply(shared, bias, y, y_map, s, layout, tries_left);
  if (tries_left <= 0) __trap();
}
