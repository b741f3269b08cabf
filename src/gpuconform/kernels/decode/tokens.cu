// The two ends of a step: from tokens to embeddings, and from logits to the next tokens.
//
// Layout: tokens is [sequences, capacity], and positions [sequences] says where each sequence is. Both stay on the
// device, so a step needs nothing from the host. Embeddings are dense rows whose width is a multiple of 8.
// Work: `embed` has a block for each of `count` tokens of each sequence. `pick` has a block for each sequence, whose
// threads stride over the vocabulary and then agree on the first of the largest logits.

#include "../../device/half.cuh"
#include "../../device/overlap.cuh"
#include "lanes.cuh"

constexpr int LOGITS_AT_ONCE = 16;

extern "C" __global__ void embed(const long long* tokens, const long long* positions, const Vector* token_table,
                                 const Vector* position_table, Vector* y, long long count, long long capacity,
                                 long long width) {
  // In this order, no later kernel of a step starts before the last step has ended. Attention relies on that.
  wait_for_earlier_kernels();
  let_next_kernel_start();

  const unsigned sequence = blockIdx.x / unsigned(count);
  const long long position = positions[sequence] + blockIdx.x % unsigned(count), vectors = width / VECTOR;
  if (position >= capacity) return;
  const long long token = tokens[sequence * capacity + position];
  for (int at = threadIdx.x; at < vectors; at += blockDim.x) {
    Vector embedding = token_table[token * vectors + at];
    if (position_table) {
      const Vector added = position_table[position * vectors + at];
      float sums[VECTOR];
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) sums[i] = element_of(embedding, i) + element_of(added, i);
      embedding = rounded_vector(sums);
    }
    y[blockIdx.x * vectors + at] = embedding;
  }
}

struct Candidate {
  float logit;
  int token;
};

__device__ inline Candidate better(Candidate a, Candidate b) {
  return b.logit > a.logit || (b.logit == a.logit && b.token < a.token) ? b : a;
}

__device__ inline Candidate best_of_warp(Candidate best) {
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) {
    best = better(best, {__shfl_xor_sync(ALL_LANES, best.logit, bit), __shfl_xor_sync(ALL_LANES, best.token, bit)});
  }
  return best;
}

extern "C" __global__ void __launch_bounds__(1024)
    pick(const Half* logits, long long* tokens, long long* positions, long long vocabulary, long long stride,
         long long capacity) {
  __shared__ Candidate warp_choices[32];
  let_next_kernel_start();
  wait_for_earlier_kernels();

  const Half* row = logits + blockIdx.x * stride;
  const int last = vocabulary - 1, threads = blockDim.x, lane = threadIdx.x % 32;
  const long long next = positions[blockIdx.x] + 1;
  // A NaN is never better than this, so the token is in the vocabulary whatever the logits are.
  const Candidate none = {-3e38f, 0};
  Candidate best = none;
  for (int first = threadIdx.x; first <= last; first += LOGITS_AT_ONCE * threads) {
#pragma unroll
    for (int i = 0; i < LOGITS_AT_ONCE; ++i) {
      const int token = first + i * threads < last ? first + i * threads : last;
      best = better(best, {to_float(row[token]), token});
    }
  }
  best = best_of_warp(best);
  if (lane == 0) warp_choices[threadIdx.x / 32] = best;
  __syncthreads();
  best = best_of_warp(lane < threads / 32 ? warp_choices[lane] : none);
  if (threadIdx.x == 0 && next < capacity) {
    tokens[blockIdx.x * capacity + next] = best.token;
    positions[blockIdx.x] = next;
  }
}
