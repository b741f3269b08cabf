// Direct convolution in fp32 FMA, tiled in shared memory and registers, for TAPS x TAPS filters at stride and
// dilation 1. The layout is that of shape.cuh; `partial` is [slots, FILTERS, ROWS, COLUMNS, LANES].
//
// A tile is FILTERS filters of one group at 32 consecutive patches of ROWS x COLUMNS outputs. Patches are counted
// across the whole batch, so small images waste no lanes. Each of four warps has a quarter of the filters, and a lane
// keeps their sums for one patch in registers. The block walks the channels in chunks, and copies the next chunk's
// weights and patches, each with its own halo, into shared memory while it multiplies this one's.
//
// The first blocks make a whole tile each. The tiles that would leave the last wave part empty are split, as in
// stream-K: the remaining blocks each take an equal run of their chunks, and `add_shares` adds up the partial sums
// in a fixed order.

#include "../shape.cuh"
#include "../../../device/shared.cuh"

constexpr int LANES = 32, WARPS = 4, THREADS = WARPS * LANES;
constexpr int WARP_FILTERS = FILTERS / WARPS, OCTETS = WARP_FILTERS / 8;
constexpr int PATCH_HEIGHT = ROWS + TAPS - 1, PATCH_WIDTH = COLUMNS + TAPS - 1;
// An odd number of 16-byte words puts the patches of neighbouring lanes in different banks.
constexpr int PATCH_WORDS = (PATCH_HEIGHT * PATCH_WIDTH + 3) / 4 | 1;
constexpr int SUMS = ROWS * COLUMNS;

static_assert(CHUNK % 4 == 0 && FILTERS % (8 * WARPS) == 0);

struct Schedule {
  Offset whole_tiles, split_tiles, split_blocks, chunks;
};

struct Stage {
  float4 patches[CHUNK][LANES][PATCH_WORDS];
  float4 weights[WARPS][OCTETS][CHUNK][TAPS * TAPS][2];
};

struct Tile {
  Offset first_patch;
  int group, first_filter, filters;
};

struct Patch {
  Offset sample;
  int top, left;
};

__device__ inline Tile tile_at(Offset index, const Shape& s) {
  const int group_filters = s.filters / s.groups;
  const int first_in_group = divmod(index, (group_filters + FILTERS - 1) / FILTERS) * FILTERS;
  const int group = divmod(index, s.groups);
  return {index * LANES, group, group * group_filters + first_in_group, min(FILTERS, group_filters - first_in_group)};
}

__device__ inline Patch patch_at(Offset index, const Shape& s) {
  const int left = divmod(index, (s.out_width + COLUMNS - 1) / COLUMNS) * COLUMNS;
  const int top = divmod(index, (s.out_height + ROWS - 1) / ROWS) * ROWS;
  return {index, top, left};
}

// One copy of a warp moves four neighbouring values for each of 8 patches or filters, and meets every bank once.
struct Copier {
  const float *corner, *taps;
  int offsets[PATCH_WORDS];
  bool inside[PATCH_WORDS];
  int warp, quad, in_quad, filters_left;

  __device__ Copier(const float* x, const float* weight, const Tile& tile, int first_channel, const Shape& s) {
    warp = threadIdx.x / LANES, quad = threadIdx.x % LANES / 4, in_quad = threadIdx.x % 4;
    const int group_channels = s.channels / s.groups, in_tile = warp * WARP_FILTERS + quad;
    const Patch p = patch_at(tile.first_patch + 8 * warp + quad, s);
    const int top = p.top - s.padding_y, left = p.left - s.padding_x;
    corner = plane_of(x, s, p.sample, tile.group * group_channels + first_channel) + Offset(top) * s.width + left;
#pragma unroll
    for (int word = 0; word < PATCH_WORDS; ++word) {
      const int row = (4 * word + in_quad) / PATCH_WIDTH, column = (4 * word + in_quad) % PATCH_WIDTH;
      offsets[word] = row * s.width + column;
      inside[word] = p.sample < s.batch && row < PATCH_HEIGHT && unsigned(top + row) < unsigned(s.height) &&
                     unsigned(left + column) < unsigned(s.width);
    }
    taps = weight + (Offset(tile.first_filter + in_tile) * group_channels + first_channel) * (TAPS * TAPS) + in_quad;
    filters_left = tile.filters - in_tile;
  }

  __device__ void start_next_chunk(Stage& stage, int channels_left, const Shape& s) {
    const Address patches = address_of(stage.patches[0][8 * warp + quad]) + 4 * in_quad;
#pragma unroll
    for (int c = 0; c < CHUNK; ++c, corner += Offset(s.height) * s.width)
      if (c < channels_left)
#pragma unroll
        for (int word = 0; word < PATCH_WORDS; ++word)
          start_copy<4>(patches + 16 * (c * LANES * PATCH_WORDS + word), corner + offsets[word], inside[word]);
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      const Address weights = address_of(stage.weights[warp][octet]) + 4 * (8 * in_quad + quad);
      const float* from = taps + Offset(s.channels / s.groups) * (8 * octet * TAPS * TAPS);
      const int taps_left = 8 * octet < filters_left ? min(CHUNK, channels_left) * TAPS * TAPS - in_quad : 0;
#pragma unroll
      for (int tap = 0; tap < CHUNK * TAPS * TAPS; tap += 4)
        start_copy<4>(weights + 32 * tap, from + tap, tap < taps_left);
    }
    taps += CHUNK * TAPS * TAPS;
    commit_copies();
  }
};

// Neighbouring lanes hold values COLUMNS apart, so a row passes through shared memory to be stored in whole sectors.
struct Writer {
  Offset targets[COLUMNS];
  int rows[COLUMNS];

  __device__ Writer(const Tile& tile, const Shape& s) {
    const int lane = threadIdx.x % LANES;
    const Patch p = patch_at(tile.first_patch + lane, s);
    const Offset corner = (p.sample * s.filters * s.out_height + p.top) * s.out_width + p.left;
    const int height = p.sample < s.batch ? s.out_height - p.top : 0, width = s.out_width - p.left;
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) {
      const int owner = (i * LANES + lane) / COLUMNS, column = (i * LANES + lane) % COLUMNS;
      const int its_height = __shfl_sync(~0u, height, owner), its_width = __shfl_sync(~0u, width, owner);
      targets[i] = __shfl_sync(~0u, corner, owner) + column;
      rows[i] = column < its_width ? its_height : 0;
    }
  }

  __device__ void write(const float (&sums)[SUMS], float* staging, const float* __restrict__ bias,
                        float* __restrict__ y, int filter, const Shape& s) const {
    const int lane = threadIdx.x % LANES;
    const float bias_value = bias ? bias[filter] : 0.0f;
#pragma unroll
    for (int i = 0; i < SUMS; ++i) staging[(i / COLUMNS * LANES + lane) * COLUMNS + i % COLUMNS] = sums[i] + bias_value;
    __syncwarp();
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      float* line = y + (Offset(filter) * s.out_height + row) * s.out_width;
#pragma unroll
      for (int i = 0; i < COLUMNS; ++i) {
        const float value = staging[(row * COLUMNS + i) * LANES + lane];
        if (row < rows[i]) line[targets[i]] = value;
      }
    }
    __syncwarp();
  }
};

template <int WORDS>
__device__ inline void unpack(const float4 (&words)[WORDS], float* values) {
#pragma unroll
  for (int i = 0; i < WORDS; ++i) {
    const float4 word = words[i];
    values[4 * i] = word.x, values[4 * i + 1] = word.y, values[4 * i + 2] = word.z, values[4 * i + 3] = word.w;
  }
}

__device__ inline void add_channel(const Stage& stage, int channel, float (&sums)[WARP_FILTERS][SUMS]) {
  float patch[4 * PATCH_WORDS], weights[WARP_FILTERS];
  unpack(stage.patches[channel][threadIdx.x % LANES], patch);
#pragma unroll
  for (int tap = 0; tap < TAPS * TAPS; ++tap) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet)
      unpack(stage.weights[threadIdx.x / LANES][octet][channel][tap], weights + 8 * octet);
#pragma unroll
    for (int f = 0; f < WARP_FILTERS; ++f)
#pragma unroll
      for (int step = 0; step < SUMS; ++step) {
        // In serpentine order each product shares an operand with the one before, which spares a register read.
        const int i = f % 2 ? SUMS - 1 - step : step;
        const float value = patch[(i / COLUMNS + tap / TAPS) * PATCH_WIDTH + i % COLUMNS + tap % TAPS];
        sums[f][i] = fmaf(value, weights[f], sums[f][i]);
      }
  }
}

// Where a block stores its partial sums of a tile. A block may span several tiles and a tile several blocks, but no
// two such pairs have the same sum of indices.
__device__ inline Offset partial_at(Offset split_block, Offset split_tile, int filter_in_tile) {
  return ((split_block + split_tile) * FILTERS + filter_in_tile) * (SUMS * LANES) + threadIdx.x % LANES;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
direct_tiled(const float* __restrict__ x, const float* __restrict__ weight, const float* __restrict__ bias,
             float* __restrict__ y, float* __restrict__ partial, const Shape s, const Schedule schedule) {
  extern __shared__ __align__(16) unsigned char memory[];
  Stage* stages = reinterpret_cast<Stage*>(memory);
  static_assert(2 * sizeof(Stage) == SHARED_BYTES && WARPS * SUMS * LANES * sizeof(float) <= SHARED_BYTES);

  const Offset split_block = blockIdx.x - schedule.whole_tiles, all_chunks = schedule.split_tiles * schedule.chunks;
  Offset index = blockIdx.x;
  int chunk = 0, remaining = int(schedule.chunks);
  if (split_block >= 0) {
    index = split_block * all_chunks / schedule.split_blocks;
    remaining = int((split_block + 1) * all_chunks / schedule.split_blocks - index);
    chunk = divmod(index, int(schedule.chunks));
    index += schedule.whole_tiles;
  }

  for (; remaining > 0; ++index, chunk = 0) {
    const int chunks = min(remaining, int(schedule.chunks) - chunk);
    int channels = min(chunks * CHUNK, s.channels / s.groups - chunk * CHUNK);
    const Tile tile = tile_at(index, s);
    Copier copier(x, weight, tile, chunk * CHUNK, s);
    remaining -= chunks;

    float sums[WARP_FILTERS][SUMS] = {};
    copier.start_next_chunk(stages[0], channels, s);
    for (int stage = 0; channels > 0; channels -= CHUNK, stage ^= 1) {
      wait_for_groups<0>();
      __syncthreads();
      if (channels > CHUNK) copier.start_next_chunk(stages[stage ^ 1], channels - CHUNK, s);
#pragma unroll 1
      for (int c = 0; c < min(CHUNK, channels); ++c) add_channel(stages[stage], c, sums);
    }
    __syncthreads();

    const int warp = threadIdx.x / LANES, first_in_tile = warp * WARP_FILTERS;
    if (split_block >= 0) {
      float* slot = partial + partial_at(split_block, index - schedule.whole_tiles, first_in_tile);
#pragma unroll
      for (int i = 0; i < WARP_FILTERS * SUMS; ++i) slot[i * LANES] = sums[i / SUMS][i % SUMS];
    } else {
      const Writer writer(tile, s);
      float* staging = reinterpret_cast<float*>(memory) + warp * SUMS * LANES;
#pragma unroll
      for (int f = 0; f < WARP_FILTERS; ++f)
        if (first_in_tile + f < tile.filters)
          writer.write(sums[f], staging, bias, y, tile.first_filter + first_in_tile + f, s);
    }
  }
}

// A warp finishes one filter of one split tile.
extern "C" __global__ void __launch_bounds__(THREADS)
add_shares(const float* __restrict__ partial, const float* __restrict__ bias, float* __restrict__ y, const Shape s,
           const Schedule schedule) {
  __shared__ float staging[WARPS][SUMS * LANES];
  const int warp = threadIdx.x / LANES, in_tile = blockIdx.x % WARP_FILTERS * WARPS + warp;
  const Offset split_tile = blockIdx.x / WARP_FILTERS, all_chunks = schedule.split_tiles * schedule.chunks;
  const Tile tile = tile_at(schedule.whole_tiles + split_tile, s);
  if (in_tile >= tile.filters) return;

  const int first = int(((split_tile * schedule.chunks + 1) * schedule.split_blocks - 1) / all_chunks);
  const int last = int(((split_tile + 1) * schedule.chunks * schedule.split_blocks - 1) / all_chunks);
  float sums[SUMS] = {};
#pragma unroll 2
  for (int split_block = first; split_block <= last; ++split_block) {
    const float* slot = partial + partial_at(split_block, split_tile, in_tile);
#pragma unroll
    for (int i = 0; i < SUMS; ++i) sums[i] += slot[i * LANES];
  }
  Writer(tile, s).write(sums, staging[warp], bias, y, tile.first_filter + in_tile, s);
}
