// Direct convolution in fp32 FMA, tiled in shared memory and registers, for TAPS x TAPS filters at stride and
// dilation 1. filters_last.cu has laid the weights out as [blocks of filters, chunks * CHUNK, TAPS, TAPS, FILTERS].
// `partial` is [slots, 2, OWN_FILTERS, COLUMNS, THREADS], and the other layouts are those of shape.cuh.
//
// A tile is FILTERS filters of one group at 2 * PAIRS consecutive segments, each of COLUMNS outputs in a row. Segments
// are counted across the whole batch, so small images waste no lanes. A thread keeps the sums of OWN_FILTERS filters
// for a pair of segments in registers. A step is one row of taps of one channel. The block walks the channels in
// chunks, and copies the next chunk's steps into shared memory while it multiplies this one's.
//
// The pixels of a pair are interleaved. A sum's next pixel then lies two registers further, in the same bank, as
// outer_product.cuh needs it.

#include "../shape.cuh"
#include "../outer_product.cuh"
#include "../stream_k.cuh"

constexpr int THREADS = FILTERS / OWN_FILTERS * PAIRS, SUMS = 2 * COLUMNS, WIDTH = COLUMNS + TAPS - 1;
// An odd number of 16-byte words puts the pairs of neighbouring lanes in different banks.
constexpr int PAIR_WORDS = (2 * WIDTH + 3) / 4 | 1;

// A thread reads one step ahead, also past the last.
struct Stage {
  float weights[CHUNK * TAPS][TAPS][FILTERS];
  float pixels[CHUNK * TAPS + 1][PAIRS][4 * PAIR_WORDS];
};

constexpr int WEIGHTS_STEP = sizeof(Stage::weights[0]), PIXELS_STEP = sizeof(Stage::pixels[0]);
static_assert(CHUNK % 2 == 0 && WIDTH % 2 == 1 && 32 % PAIRS == 0 && 2 * sizeof(Stage) == SHARED_BYTES);

struct Tile {
  Offset first_segment, block_of_filters;
  int group, first_filter, filters;
};

struct Segment {
  Offset sample;
  int row, left;
};

__device__ inline Tile tile_at(Offset index, const Shape& s) {
  const int group_filters = s.filters / s.groups, blocks = (group_filters + FILTERS - 1) / FILTERS;
  const int block = divmod(index, blocks), group = divmod(index, s.groups), before = block * FILTERS;
  const Offset block_of_filters = Offset(group) * blocks + block;
  return {index * (2 * PAIRS), block_of_filters, group, group * group_filters + before, group_filters - before};
}

__device__ inline Segment segment_at(Offset index, const Shape& s) {
  const int left = divmod(index, (s.out_width + COLUMNS - 1) / COLUMNS) * COLUMNS, row = divmod(index, s.out_height);
  return {index, row, left};
}

// A thread copies the pixels of one segment in one channel of each chunk. Zeros arrive past the last channel.
struct Copier {
  static constexpr int WEIGHTS = CHUNK * TAPS * TAPS * FILTERS;
  static_assert(THREADS >= 2 * PAIRS * CHUNK);
  const float *pixels, *taps;
  Address pixels_to, taps_to;
  int top, left, height;

  __device__ Copier(const float* x, const float* weight, const Tile& tile, int chunk, Stage& stage, const Shape& s) {
    const int segment = threadIdx.x % (2 * PAIRS), channel = threadIdx.x / (2 * PAIRS);
    const int group_channels = s.channels / s.groups, first_channel = chunk * CHUNK;
    const Segment p = segment_at(tile.first_segment + segment, s);
    top = p.row - s.padding_y, left = p.left - s.padding_x, height = p.sample < s.batch ? s.height : 0;
    pixels = plane_of(x, s, p.sample, tile.group * group_channels + first_channel + channel);
    pixels += Offset(top) * s.width + left;
    const int chunks = (group_channels + CHUNK - 1) / CHUNK;
    taps = weight + (tile.block_of_filters * chunks + chunk) * WEIGHTS + 4 * threadIdx.x;
    pixels_to = kept(address_of(stage.pixels[0][segment % PAIRS] + segment / PAIRS) + channel * TAPS * PIXELS_STEP);
    taps_to = kept(address_of(stage.weights) + 16 * threadIdx.x);
  }

  __device__ void start_next_chunk(int stage, int channels_left, const Shape& s) {
    const int channel = threadIdx.x / (2 * PAIRS);
    if (THREADS == 2 * PAIRS * CHUNK || channel < CHUNK)
#pragma unroll
      for (int row = 0; row < TAPS; ++row) {
        const unsigned width = channel < channels_left && unsigned(top + row) < unsigned(height) ? s.width : 0;
        const float* line = pixels + Offset(row) * s.width;
#pragma unroll
        for (int i = 0; i < WIDTH; ++i)
          start_copy<4>(pixels_to + stage + row * PIXELS_STEP + 8 * i, line + i, unsigned(left + i) < width);
      }
#pragma unroll
    for (int i = 0; i < WEIGHTS; i += 4 * THREADS)
      if (i + 4 * THREADS <= WEIGHTS || i + 4 * threadIdx.x < WEIGHTS)
        start_copy<16>(taps_to + stage + 4 * i, taps + i);
    pixels += Offset(CHUNK) * s.height * s.width, taps += WEIGHTS;
    commit_copies();
  }
};

// Stores the first or the second `half` of each pair. Neighbouring lanes hold values COLUMNS apart, so they pass
// through shared memory to be stored in whole sectors.
struct Writer {
  float* targets[COLUMNS];
  int filters[COLUMNS], first_filter;

  __device__ Writer(const Tile& tile, int half, float* y, const Shape& s) {
    const int lane = threadIdx.x % PAIRS, in_tile = threadIdx.x / PAIRS * OWN_FILTERS;
    const Segment p = segment_at(tile.first_segment + half * PAIRS + lane, s);
    first_filter = tile.first_filter + in_tile;
    const Offset start = ((p.sample * s.filters + first_filter) * s.out_height + p.row) * s.out_width + p.left;
    const int width = p.sample < s.batch ? s.out_width - p.left : 0;
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) {
      const int owner = (i * PAIRS + lane) / COLUMNS, column = (i * PAIRS + lane) % COLUMNS;
      targets[i] = y + __shfl_sync(~0u, start, owner, PAIRS) + column;
      filters[i] = column < __shfl_sync(~0u, width, owner, PAIRS) ? tile.filters - in_tile : 0;
    }
  }

  // `own` counts among the thread's filters, and `staged` holds that filter's sums as [THREADS, COLUMNS].
  __device__ void write(const float* staged, int own, const float* bias, const Shape& s) const {
    const float bias_value = bias ? bias[min(first_filter + own, s.filters - 1)] : 0.0f;
    const int lane = threadIdx.x % PAIRS;
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) {
      const float value = staged[(threadIdx.x - lane) * COLUMNS + i * PAIRS + lane] + bias_value;
      if (own < filters[i]) targets[i][Offset(own) * s.out_height * s.out_width] = value;
    }
  }
};

struct Fragments {
  float weights[TAPS][OWN_FILTERS], pixels[2 * WIDTH];

  __device__ void read(Address weights_from, Address pixels_from) {
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
#pragma unroll
      for (int f = 0; f < OWN_FILTERS; f += 4) load_floats<4>(weights_from + 4 * (tap * FILTERS + f), weights[tap] + f);
      if (tap > 0) continue;
#pragma unroll
      for (int i = 0; i < 2 * WIDTH - 2; i += 4) load_floats<4>(pixels_from + 4 * i, pixels + i);
      load_floats<2>(pixels_from + 4 * (2 * WIDTH - 2), pixels + 2 * WIDTH - 2);
    }
  }

  __device__ void add_to(float (&sums)[OWN_FILTERS][SUMS]) const {
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) add_outer_product(weights[tap], pixels + 2 * tap, sums);
  }
};

// A thread reads a step while it multiplies the one before. An odd number of steps ends with one of zeros.
__device__ inline void add_steps(Fragments even, Address weights, Address pixels, int steps,
                                 float (&sums)[OWN_FILTERS][SUMS]) {
  const Address end = weights + steps * WEIGHTS_STEP;
  Fragments odd;
#pragma unroll 1
  do {
    odd.read(weights + WEIGHTS_STEP, pixels + PIXELS_STEP);
    even.add_to(sums);
    even.read(weights += 2 * WEIGHTS_STEP, pixels += 2 * PIXELS_STEP);
    odd.add_to(sums);
  } while (weights < end);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
direct_tiled(const float* x, const float* weight, const float* bias, float* y, const Shape s, float* partial,
             const Schedule schedule) {
  extern __shared__ __align__(16) unsigned char memory[];
  Stage& first_stage = *reinterpret_cast<Stage*>(memory);
  const Address weights = kept(address_of(first_stage.weights[0][0] + threadIdx.x / PAIRS * OWN_FILTERS));
  const Address pixels = kept(address_of(first_stage.pixels[0][threadIdx.x % PAIRS]));
  let_next_kernel_start();

  for (Run run(schedule); run.remaining > 0; run.to_next_tile(schedule)) {
    int channels = min(run.chunks_of_tile(schedule) * CHUNK, s.channels / s.groups - run.chunk * CHUNK);
    const Tile tile = tile_at(run.tile, s);
    Copier copier(x, weight, tile, run.chunk, first_stage, s);
    float sums[OWN_FILTERS][SUMS] = {};
    wait_for_earlier_kernels();
    copier.start_next_chunk(0, channels, s);
    for (int stage = 0; channels > 0; channels -= CHUNK, stage ^= sizeof(Stage)) {
      wait_for_groups<0>();
      __syncthreads();
      // The first read travels while the copies are started.
      Fragments first;
      first.read(weights + stage, pixels + stage);
      if (channels > CHUNK) copier.start_next_chunk(stage ^ sizeof(Stage), channels - CHUNK, s);
      add_steps(first, weights + stage, pixels + stage, min(CHUNK, channels) * TAPS, sums);
    }
    __syncthreads();

    const auto sum = [&](int half, int n) { return sums[n / COLUMNS][n % COLUMNS * 2 + half]; };
    if (run.slot >= 0) {
      float* slot = partial + Offset(run.slot) * (OWN_FILTERS * SUMS * THREADS) + threadIdx.x;
#pragma unroll
      for (int n = 0; n < OWN_FILTERS * SUMS; ++n)
        slot[n * THREADS] = sum(n / (OWN_FILTERS * COLUMNS), n % (OWN_FILTERS * COLUMNS));
      continue;
    }
    auto& staged = *reinterpret_cast<float(*)[OWN_FILTERS][THREADS * COLUMNS]>(memory);
    static_assert(sizeof(staged) <= SHARED_BYTES);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      __syncwarp();
#pragma unroll
      for (int n = 0; n < OWN_FILTERS * COLUMNS; ++n)
        staged[n / COLUMNS][threadIdx.x * COLUMNS + n % COLUMNS] = sum(half, n);
      __syncwarp();
      const Writer writer(tile, half, y, s);
#pragma unroll 2
      for (int own = 0; own < OWN_FILTERS; ++own)
        writer.write(staged[own], own, bias, s);
    }
  }
}

// A block finishes one of each thread's filters, at one segment of each pair of a split tile.
extern "C" __global__ void __launch_bounds__(THREADS)
add_shares(const float*, const float*, const float* bias, float* y, const Shape s, const float* partial,
           const Schedule schedule) {
  __shared__ float staged[THREADS * COLUMNS];
  let_next_kernel_start();
  const int split_tile = blockIdx.x / (2 * OWN_FILTERS), n = blockIdx.x % (2 * OWN_FILTERS), own = n % OWN_FILTERS;
  const Writer writer(tile_at(schedule.whole_tiles + split_tile, s), n / OWN_FILTERS, y, s);
  float sums[COLUMNS] = {};
  add_slots<OWN_FILTERS * SUMS, THREADS>(partial + n * COLUMNS * THREADS + threadIdx.x, split_tile, schedule, sums);
#pragma unroll
  for (int i = 0; i < COLUMNS; ++i) staged[threadIdx.x * COLUMNS + i] = sums[i];
  __syncwarp();
  writer.write(staged, own, bias, s);
}
