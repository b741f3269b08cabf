// The implicit GEMM for one group at stride 1, fed by Hopper's copy engine. Compiles for sm_90a only; implicit.cu is
// the general form, and describes the layouts.
//
// Lay the padded rows of all images end to end, so that neighbours share their padding. A row then takes
// out_width + gap places, and the taps of one filter row read the same strip of places, each a little further on. So a
// strip is fetched once for them all, and the sums that fall into gaps are dropped.
//
// A tile is TEAMS * 64 filters at `pixels` consecutive output pixels, which with their gaps fit into PLACES. A block
// takes one tile after another. One warp fetches strips and one weights, and neither stops at the end of a tile. The
// teams, of four warps each, multiply CHANNELS channels of TAPS taps in a step, and hand their outputs to the copy
// engine. CHANNELS is 64, or 8 for an input that has no more, since the copy engine is slow to make up zeros.

#include "../device/copy_engine.cuh"
#include "../device/overlap.cuh"
#include "shape.cuh"
#include "tile_product.cuh"

constexpr int FILTERS = TEAMS * 64, PAIRS = (PLACES + 15) / 16;
constexpr bool NARROW = CHANNELS == 8;
constexpr int ZEROS = !NARROW ? 1 : PLACES > 64 ? PLACES : 64;

struct Shared {
  char outputs[TEAMS][PLACES * ROW_BYTES];
  char weights[WEIGHT_STAGES][TAPS][FILTERS * CHANNELS * 2];
  char strips[STRIP_STAGES][(PLACES + REACH) * CHANNELS * 2];
  uint4 zeros[ZEROS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && PLACES % 8 == 0 && PLACES <= 256 && REACH % 8 == 0);

struct Cut {
  unsigned pixels, gap, filter_tiles, tiles;
  unsigned inverse;  // 2^31 over the places of a row, rounded up
};

template <int STAGES>
struct Ring {
  Barrier full[STAGES], empty[STAGES];

  __device__ void start() {
    if (threadIdx.x >= STAGES) return;
    start_barrier(full[threadIdx.x], 1);
    start_barrier(empty[threadIdx.x], TEAMS * 128);
  }
};

// A warp's way around a ring.
template <int STAGES>
struct Turn {
  Ring<STAGES>& ring;
  int& tries_left;
  int stage = 0, round = 0, previous = 0;

  __device__ Barrier& full() const { return ring.full[stage]; }
  __device__ void wait_until_full() { wait_on(full(), round, tries_left); }
  __device__ void wait_until_empty() { wait_on(ring.empty[stage], round - 1, tries_left); }
  __device__ void free_previous() { arrive(ring.empty[previous]); }
  __device__ void advance() {
    previous = stage;
    if (++stage == STAGES) stage = 0, ++round;
  }
};

__device__ inline void fetch_strips(Shared& shared, Turn<STRIP_STAGES> turn, const TensorMap& x, const Shape& s,
                                    const Cut& cut) {
  for (unsigned tile = blockIdx.x; tile < cut.tiles; tile += gridDim.x) {
    const unsigned pixel = tile / cut.filter_tiles * cut.pixels, row = pixel / s.out_width;
    const Pixel first = {int(row / s.out_height), int(row % s.out_height) - s.padding_y,
                         int(pixel % s.out_width) - s.padding_x};
    for (int channel = 0; channel < s.channels; channel += 64)
#pragma unroll 1
      for (int tap = 0; tap < s.filter_height; ++tap, turn.advance()) {
        turn.wait_until_empty();
        if (!elected()) continue;
        arrive_expecting(turn.full(), sizeof shared.strips[0]);
        copy_pixels(address_of(shared.strips[turn.stage]), x, channel, first, tap * s.dilation_y, turn.full());
      }
  }
}

__device__ inline void fetch_weights(Shared& shared, Turn<WEIGHT_STAGES> turn, const TensorMap& weight, const Shape& s,
                                     const Cut& cut) {
  const int taps = s.filter_height * s.filter_width;
  for (unsigned tile = blockIdx.x; tile < cut.tiles; tile += gridDim.x) {
    const int filter = tile % cut.filter_tiles * FILTERS;
    for (int channel = 0; channel < s.channels; channel += 64)
#pragma unroll 1
      for (int tap = 0; tap < taps; tap += TAPS, turn.advance()) {
        turn.wait_until_empty();
        if (!elected()) continue;
        arrive_expecting(turn.full(), sizeof shared.weights[0]);
#pragma unroll
        for (int t = 0; t < TAPS; ++t)
          copy_box(address_of(shared.weights[turn.stage][t]), weight, channel, tap + t, filter, turn.full());
      }
  }
}

// An operand of two runs of vectors that are not swizzled.
__device__ inline unsigned long long side_by_side(Address first, Address second) {
  return 128ull / 16 << 32 | (second - first) / 16 << 16 | (first & 0x3ffff) / 16;
}

// An instruction takes 16 channels of a tap, or the eight of two taps. An odd tap out is paired with zeros.
__device__ inline void start_taps(float (&sums)[PLACES / 2], Address a, Address b, int to_next_tap, Address zeros) {
  constexpr int TO_NEXT_WEIGHTS = FILTERS * CHANNELS * 2;
  before_wgmma();
#pragma unroll
  for (int t = 0; t < TAPS; t += 1 + NARROW) {
    const Address weights = a + t * TO_NEXT_WEIGHTS, strip = b + t * to_next_tap;
    if constexpr (NARROW)
      wgmma(sums, side_by_side(weights, t + 1 < TAPS ? weights + TO_NEXT_WEIGHTS : zeros),
            side_by_side(strip, t + 1 < TAPS ? strip + to_next_tap : zeros));
    else
#pragma unroll
      for (int k = 0; k < 4; ++k) wgmma(sums, descriptor_of(weights, k * 32), descriptor_of(strip, k * 32));
  }
  commit_wgmma();
}

// Where a place's outputs wait to be stored: pixels close up from the first row, and gaps fill in from the last.
// The mask only tells the compiler that it is not negative.
__device__ inline int row_of(int place, int first_column, const Shape& s, const Cut& cut) {
  const unsigned width = s.out_width + cut.gap, far = first_column + place, rows = __umulhi(2 * far, cut.inverse);
  const int into_gap = int(far - rows * width) - s.out_width, skipped = rows * cut.gap;
  return ((into_gap < 0 ? place : PLACES - 1 - into_gap) - skipped) & 255;
}

__device__ inline void sync_team(int team) { asm volatile("bar.sync %0, 128;" ::"r"(team + 1) : "memory"); }

// The reverse of load_fragments, with each matrix transposed.
__device__ inline void store_transposed(Address shared, Half2 a, Half2 b, Half2 c, Half2 d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(shared), "r"(a), "r"(b), "r"(c), "r"(d)
               : "memory");
}

__device__ inline void store_transposed(Address shared, Half2 a, Half2 b) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(shared), "r"(a), "r"(b)
               : "memory");
}

// The copy engine takes only rows of whole vectors.
__device__ inline void store_singly(const char* rows, Half* y, int filter, Offset pixel, int pixels, const Shape& s) {
  const int own = threadIdx.x % 64, count = min(Offset(pixels), Offset(s.batch) * s.out_height * s.out_width - pixel);
  if (filter + own >= s.filters) return;
#pragma unroll 1
  for (int row = threadIdx.x / 64 % 2; row < count; row += 2)
    y[(pixel + row) * s.filters + filter + own] =
        reinterpret_cast<const Half*>(rows + place_of(row, own / 8))[own % 8];
}

__device__ inline void multiply(Shared& shared, Turn<STRIP_STAGES> strip, Turn<WEIGHT_STAGES> weights, const Half* bias,
                                Half* y, const TensorMap& y_map, const Shape& s, const Cut& cut, int warp) {
  const int lane = threadIdx.x % 32, team = warp / 4;
  const int steps = (s.channels + 63) / 64 * s.filter_height * s.filter_width / TAPS;
  const int to_next_tap = s.dilation_x * CHANNELS * 2;
  const Address outputs = address_of(shared.outputs[team]);
  for (unsigned tile = blockIdx.x; tile < cut.tiles; tile += gridDim.x) {
    const unsigned pixel = tile / cut.filter_tiles * cut.pixels;
    const int filter = tile % cut.filter_tiles * FILTERS + team * 64, own = filter + warp % 4 * 16 + lane / 4;
    Half added[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) added[half] = bias && own + half * 8 < s.filters ? bias[own + half * 8] : 0;

    float sums[PLACES / 2] = {};
    Address rows[PAIRS];
    int step = 0, tap = 0;
#pragma unroll 1
    do {
      if (tap == 0) strip.wait_until_full();
      weights.wait_until_full();
      start_taps(sums, address_of(shared.weights[weights.stage]) + team * 64 * CHANNELS * 2,
                 address_of(shared.strips[strip.stage]) + tap * to_next_tap, to_next_tap, address_of(shared.zeros));
      // After the loop, the compiler would work these out only once the tensor cores stand idle.
      if (step == 0)
#pragma unroll
        for (int p = 0; p < PAIRS; ++p) {
          const int row = row_of(p * 16 + lane / 16 * 8 + lane % 8, pixel % s.out_width, s, cut);
          rows[p] = outputs + place_of(row, warp % 4 * 2 + lane / 8 % 2);
        }
      wait_for_products<1>(sums);
      if (step > 0) weights.free_previous();
      if (step > 0 && tap == 0) strip.free_previous();
      weights.advance();
      if ((tap += TAPS) == s.filter_width) tap = 0, strip.advance();
    } while (++step < steps);

    wait_for_stores();
    sync_team(team);
    wait_for_products<0>(sums);
    weights.free_previous(), strip.free_previous();

    const float addends[2] = {to_float(added[0]), to_float(added[1])};
    const auto pair = [&](int i) { return to_half2(sums[2 * i] + addends[i % 2], sums[2 * i + 1] + addends[i % 2]); };
#pragma unroll
    for (int p = 0; p < PLACES / 16; ++p)
      store_transposed(rows[p], pair(4 * p), pair(4 * p + 1), pair(4 * p + 2), pair(4 * p + 3));
    if constexpr (PLACES % 16) store_transposed(rows[PAIRS - 1], pair(PLACES / 4 - 2), pair(PLACES / 4 - 1));
    show_writes_to_async_units();
    sync_team(team);
    if (s.filters % 8) store_singly(shared.outputs[team], y, filter, pixel, cut.pixels, s);
    else if (threadIdx.x % 128 == 0 && filter < s.filters) store_box(outputs, y_map, filter, pixel);
  }
  wait_for_stores();
}

extern "C" __global__ void __launch_bounds__(TEAMS * 128 + 64, BLOCKS)
strip_gemm(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight, const Half* bias, Half* y,
           const __grid_constant__ TensorMap y_map, const Shape s, const Cut cut) {
  extern __shared__ __align__(1024) char memory[];
  __shared__ Ring<STRIP_STAGES> strips;
  __shared__ Ring<WEIGHT_STAGES> weights;
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = __shfl_sync(~0u, int(threadIdx.x / 32), 0);

  let_next_kernel_start();
  for (int i = threadIdx.x; i < ZEROS; i += blockDim.x) shared.zeros[i] = {};
  strips.start(), weights.start();
  show_writes_to_async_units();
  if (threadIdx.x == 32) prefetch_map(x), prefetch_map(weight), prefetch_map(y_map);
  __syncthreads();
  wait_for_earlier_kernels();

  int tries_left = MOST_TRIES;
  if (warp == TEAMS * 4) fetch_strips(shared, {strips, tries_left}, x, s, cut);
  else if (warp > TEAMS * 4) fetch_weights(shared, {weights, tries_left}, weight, s, cut);
  else multiply(shared, {strips, tries_left}, {weights, tries_left}, bias, y, y_map, s, cut, warp);
  if (tries_left <= 0) __trap();
}
