// What generated CUDA needs in order to mean the same as the Python that it came from.
#include "../../../device/overlap.cuh"

// Python's min and max keep the first operand on a tie, which decides the sign of a zero.
template <typename T>
__device__ inline T first_min(T a, T b) { return b < a ? b : a; }

template <typename T>
__device__ inline T first_max(T a, T b) { return b > a ? b : a; }

// Python's division rounds down, where C++ rounds toward zero.
__device__ inline int floor_divide(int a, int b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }

__device__ inline int floor_modulo(int a, int b) { return a - floor_divide(a, b) * b; }

// The `StageGrid` of grid.py, for each stage of a launch.
template <int STAGES>
struct Grid {
  struct {
    int length, first_block, blocks, parts;
  } stages[STAGES];
};

// Neighbouring threads mostly update one structure's field, and atomics on one address run one after the other.
// So the lanes that name the same address combine their values, and the first of them makes the update.
#if __CUDA_ARCH__ >= 800
#define AS_A_WARP(combine, update)                                                  \
  const unsigned peers = __match_any_sync(__activemask(), (unsigned long long)place); \
  value = combine(peers, value);                                                    \
  if (threadIdx.x % 32 == __ffs(peers) - 1) update(place, value)
#else
#define AS_A_WARP(combine, update) update(place, value)
#endif

__device__ inline void add_as_a_warp(int* place, int value) { AS_A_WARP(__reduce_add_sync, atomicAdd); }

__device__ inline void max_as_a_warp(int* place, int value) { AS_A_WARP(__reduce_max_sync, atomicMax); }
