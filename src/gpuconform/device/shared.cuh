// Addresses in shared memory, and asynchronous copies into it (cp.async).
#ifndef SHARED_CUH
#define SHARED_CUH

using Address = unsigned;

__device__ inline Address address_of(const void* shared) { return Address(__cvta_generic_to_shared(shared)); }

#if __CUDA_ARCH__ >= 800
// Starts a copy of 4, 8 or 16 bytes, aligned at both ends. Unless they `exist`, nothing is read and zeros arrive.
template <int BYTES, bool BYPASS_L1 = BYTES == 16>
__device__ inline void start_copy(Address shared, const void* global, bool exist = true) {
  const int bytes = exist ? BYTES : 0;
  if constexpr (BYPASS_L1)
    asm volatile("cp.async.cg.shared.global [%0], [%1], %2, %3;" ::"r"(shared), "l"(global), "n"(BYTES), "r"(bytes)
                 : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared), "l"(global), "n"(BYTES), "r"(bytes)
                 : "memory");
}

// Makes a group of the copies that this thread has started since the last group.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int STILL_RUNNING>
__device__ inline void wait_for_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(STILL_RUNNING) : "memory");
}
#else
// Turing has no cp.async. A copy goes through registers and is complete at once, so there is nothing to wait for.
template <int BYTES, bool BYPASS_L1 = BYTES == 16>
__device__ inline void start_copy(Address shared, const void* global, bool exist = true) {
  struct alignas(BYTES) Words {
    unsigned words[BYTES / 4];
  } copied = {};
  if (exist) copied = *static_cast<const Words*>(global);
  *static_cast<Words*>(__cvta_shared_to_generic(shared)) = copied;
}

__device__ inline void commit_copies() {}

template <int STILL_RUNNING>
__device__ inline void wait_for_groups() {}
#endif

// Loads four 8 x 8 matrices of 16-bit numbers. Lane i names row i % 8 of matrix i / 8.
__device__ inline uint4 load_fragments(Address shared) {
  uint4 b;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(b.x), "=r"(b.y), "=r"(b.z), "=r"(b.w)
               : "r"(shared)
               : "memory");
  return b;
}

#endif
