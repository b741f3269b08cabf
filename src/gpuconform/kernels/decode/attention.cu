// Split, rotary embedding, cache update and attention for one new token of each sequence, in one kernel.
//
// Layout: queries, keys and values are [sequences, heads * HEAD] with `stride` elements from row to row, so they can be
// thirds of one product. `past` is dense [2, sequences, heads, capacity, HEAD], keys first. The new key and value go to
// `cache`, which is the same memory unless it had to be transposed; cache.cu describes its strides. With no `cache`
// and a `rotary` of 0, this is attention alone. The position comes from memory, so one graph serves every step.
//
// Work: a block for each head of each sequence. HEAD / 8 lanes form a team, which reads one position at a time, 16
// bytes a lane, and has UNROLL keys and UNROLL values in flight. Each team keeps a running softmax of its positions
// in fp32. The teams meet once, in a fixed order, so results repeat bit for bit.

#include "../../device/half.cuh"
#include "../../device/overlap.cuh"
#include "lanes.cuh"
#include "rotary.cuh"

constexpr int LANES = HEAD / VECTOR;
constexpr int TEAMS = WARPS * 32 / LANES;
constexpr int UNROLL = 4;
constexpr float LOG2_E = 1.44269504f;
static_assert(LANES <= 32 && HEAD <= WARPS * 32, "a team is within a warp, and each element of a head has a thread");

struct Tile {
  Vector keys[UNROLL], values[UNROLL];
};

// The pointers are at the lane's part of the team's next position, and `left` positions remain from there on.
__device__ inline void fetch(Tile& tile, const Vector* keys, const Vector* values, int left) {
#pragma unroll
  for (int u = 0; u < UNROLL; ++u) {
    tile.keys[u] = tile.values[u] = Vector{};
    if (u * TEAMS < left) {
      tile.keys[u] = keys[u * TEAMS * LANES];
      tile.values[u] = values[u * TEAMS * LANES];
    }
  }
}

// In units of ln 2.
__device__ inline float score_of(const Vector& query, const Vector& key) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) sum += element_of(query, i) * element_of(key, i);
  return sum_over_lanes<1, LANES>(sum) * (LOG2_E / sqrtf(float(HEAD)));
}

// With 32 warps on each multiprocessor, an H100 holds all of Vicuna 7B's blocks at batch 16. The largest heads are
// fewer, and need more registers.
constexpr int RESIDENT = WARPS == 32 ? 1 : (HEAD == 256 ? 16 : 32) / WARPS;

extern "C" __global__ void __launch_bounds__(WARPS * 32, RESIDENT)
    attend(const Half* queries, const Half* keys, const Half* values, const long long* positions, const Turn* turns,
           const Vector* past, Half* cache, Half* y, long long stride, long long capacity, long long heads,
           long long rotary, long long interleaved, long long kind_stride, long long head_stride,
           long long position_stride) {
  __shared__ Vector fresh[3][LANES];
  __shared__ float tops[WARPS], totals[WARPS], outputs[WARPS][HEAD];
  let_next_kernel_start();
  wait_for_earlier_kernels();

  const int thread = threadIdx.x, warp = thread / 32, lane = thread % 32, team = thread / LANES, part = thread % LANES;
  const unsigned sequence = blockIdx.x / unsigned(heads), head = blockIdx.x % unsigned(heads);
  if (positions[sequence] >= capacity) return;
  const int position = positions[sequence];

  // The first tile is on its way while the new token is rotated.
  const Vector* past_keys = past + blockIdx.x * capacity * LANES + thread;
  const Vector* past_values = past_keys + gridDim.x * capacity * LANES;
  Tile tile;
  fetch(tile, past_keys, past_values, position - team);

  if (thread < HEAD) {
    const long long from = sequence * stride + head * HEAD;
    const Half value = values[from + thread];
    const Half query = turned(queries + from, thread, turns, position, rotary, interleaved);
    const Half key = turned(keys + from, thread, turns, position, rotary, interleaved);
    reinterpret_cast<Half*>(fresh[0])[thread] = query;
    reinterpret_cast<Half*>(fresh[1])[thread] = key;
    reinterpret_cast<Half*>(fresh[2])[thread] = value;
    if (cache) {
      Half* to = cache + blockIdx.x * head_stride + position * position_stride + thread;
      to[0] = key;
      to[kind_stride] = value;
    }
  }
  __syncthreads();

  // Every team starts from the new token's score, so no maximum is ever infinite. Only the first counts that token.
  const Vector query = fresh[0][part], new_key = fresh[1][part], new_value = fresh[2][part];
  float top = score_of(query, new_key), total = team == 0 ? 1.0f : 0.0f, sums[VECTOR];
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) sums[i] = team == 0 ? element_of(new_value, i) : 0.0f;

#pragma unroll 1
  for (int left = position; left > 0; left -= UNROLL * TEAMS) {
    float scores[UNROLL], new_top = top;
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      scores[u] = score_of(query, tile.keys[u]);
      if (u * TEAMS < left - team) new_top = fmaxf(new_top, scores[u]);
    }
    const float fade = exp2f(top - new_top);
    top = new_top;
    total *= fade;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) sums[i] *= fade;
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      const float weight = u * TEAMS < left - team ? exp2f(scores[u] - top) : 0.0f;
      total += weight;
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) sums[i] += weight * element_of(tile.values[u], i);
    }
    past_keys += UNROLL * TEAMS * LANES;
    past_values += UNROLL * TEAMS * LANES;
    fetch(tile, past_keys, past_values, left - team - UNROLL * TEAMS);
  }

  const float top_of_warp = max_over_lanes<LANES, 32>(top);
  if (lane == 0) tops[warp] = top_of_warp;
  __syncthreads();
  const float fade = exp2f(top - max_over_lanes<1, WARPS>(tops[lane % WARPS]));
  total = sum_over_lanes<LANES, 32>(total * fade);
  if (lane == 0) totals[warp] = total;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    const float sum = sum_over_lanes<LANES, 32>(sums[i] * fade);
    if (lane < LANES) outputs[warp][part * VECTOR + i] = sum;
  }
  __syncthreads();
  if (thread < HEAD) {
    float output = 0, divisor = 0;
#pragma unroll
    for (int w = 0; w < WARPS; ++w) {
      output += outputs[w][thread];
      divisor += totals[w];
    }
    y[(long long)blockIdx.x * HEAD + thread] = to_half(output / divisor);
  }
}
