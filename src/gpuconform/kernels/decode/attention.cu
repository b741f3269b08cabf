// Split, rotary embedding, cache update and attention for one new token of each sequence, in one kernel.
//
// Layout: queries, keys and values are [sequences, heads * HEAD] with `stride` elements from row to row, so they can be
// thirds of one product. `past` is dense [2, sequences, heads, capacity, HEAD], keys first. The new key and value go to
// `cache`, which is the same memory unless it had to be transposed; cache.cu describes its strides. With no `cache`
// and a `rotary` of 0, this is attention alone. The position comes from memory, so one graph serves every step.
//
// Work: a block for each head of each sequence. HEAD / 8 lanes form a subwarp, which reads one position at a time,
// 16 bytes a lane, and has UNROLL keys and UNROLL values in flight. Each subwarp keeps an online softmax of its
// positions in fp32. They are combined once, in a fixed order, so results repeat bit for bit.

#include "../../device/half.cuh"
#include "../../device/overlap.cuh"
#include "lanes.cuh"
#include "rotary.cuh"

constexpr int LANES = HEAD / VECTOR;
constexpr int SUBWARPS = WARPS * 32 / LANES;
constexpr int UNROLL = 4;
constexpr float LOG2_E = 1.44269504f;
static_assert(LANES <= 32 && HEAD <= WARPS * 32, "a subwarp is within a warp, and each element of a head has a thread");

struct Tile {
  Vector keys[UNROLL], values[UNROLL];
};

// Until the kernel has waited, L1 may hold what an earlier step saw, so it is passed by.
__device__ inline Vector from_l2(const Vector* from) {
  const uint4 words = __ldcg(reinterpret_cast<const uint4*>(from));
  return {{words.x, words.y, words.z, words.w}};
}

// The pointers are at the lane's part of the subwarp's next position, and `remaining` positions lie ahead.
__device__ inline void fetch(Tile& tile, const Vector* keys, const Vector* values, int remaining) {
#pragma unroll
  for (int u = 0; u < UNROLL; ++u) {
    tile.keys[u] = tile.values[u] = Vector{};
    if (u * SUBWARPS < remaining) {
      tile.keys[u] = from_l2(keys + u * SUBWARPS * LANES);
      tile.values[u] = from_l2(values + u * SUBWARPS * LANES);
    }
  }
}

// Scores are scaled by log2(e), so that the softmax can use exp2.
__device__ inline float score_of(const Vector& query, const Vector& key) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) sum += element_of(query, i) * element_of(key, i);
  return sum_over_lanes<1, LANES>(sum) * (LOG2_E / sqrtf(float(HEAD)));
}

// With 32 warps on each multiprocessor, an H100 holds all of Vicuna 7B's blocks at batch 16. The largest heads are
// fewer, and need more registers.
constexpr int RESIDENT_BLOCKS = (HEAD == 256 ? 16 : 32) / WARPS;

extern "C" __global__ void __launch_bounds__(WARPS * 32, RESIDENT_BLOCKS)
    attend(const Half* queries, const Half* keys, const Half* values, const long long* positions, const CosSin* cos_sin,
           const Vector* past, Half* cache, Half* y, long long stride, long long capacity, long long heads,
           long long rotary, long long interleaved, long long kind_stride, long long head_stride,
           long long position_stride) {
  __shared__ Vector new_token[3][LANES];
  __shared__ float maxima[WARPS], totals[WARPS], outputs[WARPS][HEAD];
  let_next_kernel_start();
  // Earlier steps wrote the position and the cache, and have ended. A copy of the cache was written in this step.
  if (static_cast<const void*>(past) != cache) wait_for_earlier_kernels();

  const int thread = threadIdx.x, warp = thread / 32, lane = thread % 32;
  const int subwarp = thread / LANES, part = thread % LANES;
  const unsigned sequence = blockIdx.x / unsigned(heads), head = blockIdx.x % unsigned(heads);
  const int position = __ldcg(positions + sequence);
  if (position >= capacity) return wait_for_earlier_kernels();

  // The first tile is on its way while the product ahead of this kernel ends.
  const Vector* past_keys = past + blockIdx.x * capacity * LANES + thread;
  const Vector* past_values = past_keys + gridDim.x * capacity * LANES;
  Tile tile;
  fetch(tile, past_keys, past_values, position - subwarp);
  const Rotation rotation = rotation_of(thread, cos_sin, position, rotary, interleaved);
  wait_for_earlier_kernels();

  if (thread < HEAD) {
    const long long from = sequence * stride + head * HEAD;
    const Half value = values[from + thread];
    const Half query = rotated(queries + from, thread, rotation);
    const Half key = rotated(keys + from, thread, rotation);
    reinterpret_cast<Half*>(new_token[0])[thread] = query;
    reinterpret_cast<Half*>(new_token[1])[thread] = key;
    reinterpret_cast<Half*>(new_token[2])[thread] = value;
    if (cache) {
      Half* to = cache + blockIdx.x * head_stride + position * position_stride + thread;
      to[0] = key;
      to[kind_stride] = value;
    }
  }
  __syncthreads();

  // Every subwarp starts from the new token's score, so no maximum is ever infinite. Only the first counts that token.
  const Vector query = new_token[0][part], new_key = new_token[1][part], new_value = new_token[2][part];
  float maximum = score_of(query, new_key), total = subwarp == 0 ? 1.0f : 0.0f, sums[VECTOR];
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) sums[i] = subwarp == 0 ? element_of(new_value, i) : 0.0f;

#pragma unroll 1
  for (int remaining = position; remaining > 0; remaining -= UNROLL * SUBWARPS) {
    float scores[UNROLL], new_maximum = maximum;
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      scores[u] = score_of(query, tile.keys[u]);
      if (u * SUBWARPS < remaining - subwarp) new_maximum = fmaxf(new_maximum, scores[u]);
    }
    const float rescale = exp2f(maximum - new_maximum);
    maximum = new_maximum;
    total *= rescale;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) sums[i] *= rescale;
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      const float weight = u * SUBWARPS < remaining - subwarp ? exp2f(scores[u] - maximum) : 0.0f;
      total += weight;
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) sums[i] += weight * element_of(tile.values[u], i);
    }
    past_keys += UNROLL * SUBWARPS * LANES;
    past_values += UNROLL * SUBWARPS * LANES;
    fetch(tile, past_keys, past_values, remaining - subwarp - UNROLL * SUBWARPS);
  }

  const float warp_maximum = max_over_lanes<LANES, 32>(maximum);
  if (lane == 0) maxima[warp] = warp_maximum;
  __syncthreads();
  const float rescale = exp2f(maximum - max_over_lanes<1, WARPS>(maxima[lane % WARPS]));
  total = sum_over_lanes<LANES, 32>(total * rescale);
  if (lane == 0) totals[warp] = total;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    const float sum = sum_over_lanes<LANES, 32>(sums[i] * rescale);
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
