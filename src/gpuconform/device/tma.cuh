// Hopper's Tensor Memory Accelerator (TMA), and the mbarriers that it reports to. launching.py makes its tensor maps.

#include "shared.cuh"

using Barrier = unsigned long long;

struct alignas(64) TensorMap {
  unsigned long long words[16];
};

// Returns true in one lane of a whole warp. Unlike a test of the lane's number, that lets a copy start without a loop
// over lanes.
__device__ inline bool elected() {
  unsigned chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

__device__ inline void start_barrier(Barrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address_of(&barrier)), "r"(arrivals) : "memory");
}

__device__ inline void arrive(Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address_of(&barrier)) : "memory");
}

__device__ inline void arrive_expecting(Barrier& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address_of(&barrier)), "r"(bytes)
               : "memory");
}

// A thread gives up waiting after some seconds in all, so that a copy that never ends is an error and not a hang.
// It must trap only once no wgmma runs: a way out among them makes the compiler run them one by one.
constexpr int MAX_TRIES = 1 << 22, NANOSECONDS_A_TRY = 1000;

// Waits for the barrier's phase number `round`, counted from 0. A whole warp waits, and its vote shows the compiler
// that it stays together, which keeps the addresses of a loop in uniform registers.
__device__ inline void wait_on(Barrier& barrier, int round, int& tries_left) {
  unsigned done;
#pragma unroll 1
  do {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2, %3; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(address_of(&barrier)), "r"(round & 1), "r"(NANOSECONDS_A_TRY)
                 : "memory");
  } while (!__all_sync(~0u, done) && --tries_left > 0);
}

__device__ inline void copy_bytes(Address to, const void* from, int bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(address_of(&barrier))
               : "memory");
}

__device__ inline void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

__device__ inline void copy_box(Address to, const TensorMap& map, int column, int row, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
      ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(address_of(&barrier))
      : "memory");
}

__device__ inline void copy_box(Address to, const TensorMap& map, int column, int middle, int row, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
      ::"r"(to), "l"(&map), "r"(column), "r"(middle), "r"(row), "r"(address_of(&barrier))
      : "memory");
}

struct Pixel {
  int sample, row, column;
};

// Copies the pixels of an im2col map's bounding box from `first` on, each read `lower` rows further down.
__device__ inline void copy_pixels(Address to, const TensorMap& map, int channel, Pixel first, unsigned short lower,
                                   Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5}], [%6], {0, %7};"
      ::"r"(to), "l"(&map), "r"(channel), "r"(first.column), "r"(first.row), "r"(first.sample),
        "r"(address_of(&barrier)), "h"(lower)
      : "memory");
}

// Stores a box from shared memory. What lies past the tensor's edges is left out.
__device__ inline void store_box(Address from, const TensorMap& map, int column, int row) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {%2, %3}], [%0];"
               ::"r"(from), "l"(&map), "r"(column), "r"(row)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until this thread's stores have read their shared memory.
__device__ inline void wait_for_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
