// The implicit GEMM for one group at stride 1, fed by Hopper's copy engine. Compiles for sm_90a only; implicit.cu is
// the general form, and describes the layouts.
//
// Lay the padded rows of all images end to end, so that neighbours share their padding. A row then takes
// out_width + gap places, and the TAPS taps of one filter row read the same strip of places, each a little further on.
// So a strip is fetched once for them all, and the sums that fall into gaps are dropped.
//
// A tile is 64 filters at `pixels` consecutive output pixels, which with their gaps fit into PLACES. A step is CHANNELS
// channels of one filter row: 64, or 8 for an input that has no more. A block takes one tile after another. Four warps
// multiply, and hand their outputs to the copy engine. A fifth keeps STAGES steps fetched, also across a tile's end.

#include "../../../device/copy_engine.cuh"
#include "../../../device/overlap.cuh"
#include "../shape.cuh"
#include "tile_product.cuh"

constexpr bool NARROW = CHANNELS == 8;
constexpr int FILTERS = 64, TEAM = 128, PLACE_BYTES = CHANNELS * 2, TAP_BYTES = FILTERS * PLACE_BYTES;
constexpr int PAIRS = (PLACES + 15) / 16;

struct Shared {
  char outputs[PLACES * ROW_BYTES];
  char weights[STAGES][TAPS][TAP_BYTES];
  char strips[STAGES][(PLACES + REACH) * PLACE_BYTES];
  uint4 zeros[NARROW ? PLACES : 1];
  Barrier full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && STAGES >= 2 && (!NARROW || PLACES >= FILTERS));
static_assert(PLACES % 8 == 0 && PLACES <= 256 && REACH % 8 == 0);

struct Cut {
  unsigned pixels, gap, filter_tiles, tiles, steps;
  unsigned inverse;  // 2^31 over the places of a row, rounded up
};

struct Turn {
  int stage = 0, round = 0, previous = 0;

  __device__ void advance() {
    previous = stage;
    if (++stage == STAGES) stage = 0, ++round;
  }
};

__device__ inline void fetch(Shared& shared, const TensorMap& x, const TensorMap& weight, const Shape& s,
                             const Cut& cut, int& tries_left) {
  // Then each stage gets the same weights in every round.
  const bool weights_stay = cut.filter_tiles == 1 && STAGES % cut.steps == 0;
  Turn turn;
  for (unsigned tile = blockIdx.x; tile < cut.tiles; tile += gridDim.x) {
    const unsigned pixel = tile / cut.filter_tiles * cut.pixels, row = pixel / s.out_width;
    const int filter = tile % cut.filter_tiles * FILTERS;
    const Pixel first = {int(row / s.out_height), int(row % s.out_height) - s.padding_y,
                         int(pixel % s.out_width) - s.padding_x};
    for (int channel = 0; channel < s.channels; channel += CHANNELS)
#pragma unroll 1
      for (int filter_row = 0; filter_row < s.filter_height; ++filter_row, turn.advance()) {
        wait_on(shared.empty[turn.stage], turn.round - 1, tries_left);
        if (!elected()) continue;
        Barrier& full = shared.full[turn.stage];
        const bool held = weights_stay && turn.round > 0;
        arrive_expecting(full, sizeof shared.strips[0] + (held ? 0 : sizeof shared.weights[0]));
        copy_pixels(address_of(shared.strips[turn.stage]), x, channel, first, filter_row * s.dilation_y, full);
        if (held) continue;
#pragma unroll
        for (int t = 0; t < TAPS; ++t)
          copy_box(address_of(shared.weights[turn.stage][t]), weight, channel, filter_row * TAPS + t, filter, full);
      }
  }
}

// An operand of two runs of vectors that are not swizzled.
__device__ inline unsigned long long side_by_side(Address first, Address second) {
  return 128ull / 16 << 32 | (second - first) / 16 << 16 | (first & 0x3ffff) / 16;
}

// An instruction takes 16 channels of a tap, or the eight of two taps. An odd tap out is paired with zeros.
__device__ inline void start_step(float (&sums)[PLACES / 2], const Shared& shared, int stage, int to_next_tap) {
  const Address weights = address_of(shared.weights[stage]), zeros = address_of(shared.zeros);
  before_wgmma();
#pragma unroll
  for (int t = 0; t < TAPS; t += 1 + NARROW) {
    const Address tap = weights + t * TAP_BYTES, strip = address_of(shared.strips[stage]) + t * to_next_tap;
    if constexpr (NARROW)
      wgmma(sums, side_by_side(tap, t + 1 < TAPS ? tap + TAP_BYTES : zeros),
            side_by_side(strip, t + 1 < TAPS ? strip + to_next_tap : zeros));
    else
#pragma unroll
      for (int k = 0; k < 4; ++k)
        wgmma(sums, descriptor_of(weights, t * TAP_BYTES + k * 32), descriptor_of(strip, k * 32));
  }
  commit_wgmma();
}

// Where a place's outputs wait to be stored: pixels close up from the first row, and gaps fill in from the last.
// The mask only tells the compiler that it is not negative.
__device__ inline int row_of(int place, int first_column, const Shape& s, const Cut& cut) {
  const unsigned far = first_column + place, rows = __umulhi(2 * far, cut.inverse);
  const int into_gap = int(far - rows * (s.out_width + cut.gap)) - s.out_width;
  return ((into_gap < 0 ? place : PLACES - 1 - into_gap) - rows * cut.gap) & 255;
}

__device__ inline void sync_team() { asm volatile("bar.sync 1, 128;" ::: "memory"); }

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
  const int own = threadIdx.x % FILTERS;
  const int count = min(Offset(pixels), Offset(s.batch) * s.out_height * s.out_width - pixel);
  if (filter + own >= s.filters) return;
#pragma unroll 1
  for (int row = threadIdx.x / FILTERS; row < count; row += TEAM / FILTERS)
    y[(pixel + row) * s.filters + filter + own] =
        reinterpret_cast<const Half*>(rows + place_of(row, own / 8))[own % 8];
}

__device__ inline void multiply(Shared& shared, const Half* bias, Half* y, const TensorMap& y_map, const Shape& s,
                                const Cut& cut, int& tries_left) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  Turn turn;
  for (unsigned tile = blockIdx.x; tile < cut.tiles; tile += gridDim.x) {
    const unsigned pixel = tile / cut.filter_tiles * cut.pixels;
    const int filter = tile % cut.filter_tiles * FILTERS, own = filter + warp * 16 + lane / 4;
    Half added[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) added[half] = bias && own + half * 8 < s.filters ? bias[own + half * 8] : 0;

    float sums[PLACES / 2] = {};
    Address rows[PAIRS];
    int step = 0;
#pragma unroll 1
    do {
      wait_on(shared.full[turn.stage], turn.round, tries_left);
      start_step(sums, shared, turn.stage, s.dilation_x * PLACE_BYTES);
      // After the loop, the compiler would work these out only once the tensor cores stand idle.
      if (step == 0)
#pragma unroll
        for (int p = 0; p < PAIRS; ++p) {
          const int row = row_of(p * 16 + lane / 16 * 8 + lane % 8, pixel % s.out_width, s, cut);
          rows[p] = address_of(shared.outputs) + place_of(row, warp * 2 + lane / 8 % 2);
        }
      wait_for_products<1>(sums);
      if (step > 0) arrive(shared.empty[turn.previous]);
      turn.advance();
    } while (++step < cut.steps);

    wait_for_stores(), sync_team();
    wait_for_products<0>(sums);
    arrive(shared.empty[turn.previous]);

    const float addends[2] = {to_float(added[0]), to_float(added[1])};
    const auto pair = [&](int i) { return to_half2(sums[2 * i] + addends[i % 2], sums[2 * i + 1] + addends[i % 2]); };
#pragma unroll
    for (int p = 0; p < PLACES / 16; ++p)
      store_transposed(rows[p], pair(4 * p), pair(4 * p + 1), pair(4 * p + 2), pair(4 * p + 3));
    if constexpr (PLACES % 16) store_transposed(rows[PAIRS - 1], pair(PLACES / 4 - 2), pair(PLACES / 4 - 1));
    show_writes_to_async_units(), sync_team();
    if (s.filters % 8) store_singly(shared.outputs, y, filter, pixel, cut.pixels, s);
    else if (threadIdx.x == 0) store_box(address_of(shared.outputs), y_map, filter, pixel);
  }
  wait_for_stores();
}

extern "C" __global__ void __launch_bounds__(TEAM + 32, BLOCKS)
strip_gemm(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight, const Half* bias, Half* y,
           const __grid_constant__ TensorMap y_map, const Shape s, const Cut cut) {
  extern __shared__ __align__(1024) char memory[];
  // The shuffle keeps the compiler from reading the address anew, from a slow register, in every step.
  Shared& shared = *static_cast<Shared*>(__cvta_shared_to_generic(__shfl_sync(~0u, address_of(memory), 0)));
  const bool fetches = __shfl_sync(~0u, int(threadIdx.x), 0) == TEAM;

  let_next_kernel_start();
  if constexpr (NARROW)
    for (int i = threadIdx.x; i < PLACES; i += blockDim.x) shared.zeros[i] = {};
  if (threadIdx.x < STAGES) start_barrier(shared.full[threadIdx.x], 1), start_barrier(shared.empty[threadIdx.x], TEAM);
  show_writes_to_async_units();
  if (threadIdx.x == TEAM) prefetch_map(x), prefetch_map(weight), prefetch_map(y_map);
  __syncthreads();
  wait_for_earlier_kernels();

  int tries_left = MAX_TRIES;
  if (fetches) fetch(shared, x, weight, s, cut, tries_left);
  else multiply(shared, bias, y, y_map, s, cut, tries_left);
  if (tries_left <= 0) __trap();
}
