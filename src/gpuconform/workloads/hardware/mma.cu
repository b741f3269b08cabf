// `count` independent products by mma.sync, or by wgmma if the constant WGMMA is set. count is a multiple of four.
//
// a is [count, 16 rows, 32 bytes] and b is [count, 8 columns, 32 bytes]. c and expected are [count, 16, 8].
//
// Every warp of every block computes all the products, and a block's warps are spread over the four tensor cores of
// its multiprocessor. wgmma has 64 rows and 128 columns, so there a and b are repeated. Lanes with the same number
// get the same results. Each compares its own, and stores one tally.

#include "../../device/tensor_cores.cuh"
#include "tally.cuh"

constexpr int SUMS = WGMMA ? 64 : 4;

// Where one of a lane's sums lies in c and in expected.
__device__ inline Offset place_of(Offset product, int sum) {
  return product * 128 + sum % 4 / 2 * 64 + threadIdx.x % 32 * 2 + sum % 2;
}

// Fills `rows` swizzled rows with the operands of four products, which repeat after `period` rows.
__device__ inline void stage(char* to, int rows, const uint4* from, int period) {
  for (int i = threadIdx.x; i < rows * 8; i += blockDim.x) {
    const int row = i / 8, vector = i % 8;
    *reinterpret_cast<uint4*>(to + swizzled_offset(row, vector)) =
        from[(vector / 2 * period + row % period) * 2 + vector % 2];
  }
}

template <int N>
__device__ inline void multiply(unsigned (&sums)[N], const uint4* a, const uint4* b, Offset product) {
  if constexpr (WGMMA) {
    __shared__ __align__(1024) char staged[(64 + 128) * SWIZZLED_ROW_BYTES];
    char* const columns = staged + 64 * SWIZZLED_ROW_BYTES;
    if (product % 4 == 0) {
      __syncthreads();
      stage(staged, 64, a + product * 32, 16);
      stage(columns, 128, b + product * 16, 8);
      show_writes_to_async_units();
      __syncthreads();
    }
    wgmma_and_wait<1>(sums, address_of(staged), address_of(columns), product % 4);
  } else {
    const int word = threadIdx.x % 32 / 4 * 8 + threadIdx.x % 4;
    const unsigned* const row = reinterpret_cast<const unsigned*>(a + product * 32) + word;
    const unsigned* const column = reinterpret_cast<const unsigned*>(b + product * 16) + word;
    mma_sync(sums, {row[0], row[64], row[4], row[68]}, column[0], column[4]);
  }
}

extern "C" __global__ void __launch_bounds__(256)
products(Tally* tallies, const unsigned* expected, const uint4* a, const uint4* b, const unsigned* c, Offset count) {
  Tally tally;
  for (Offset product = 0; product < count; ++product) {
    unsigned sums[SUMS];
#pragma unroll
    for (int i = 0; i < SUMS; ++i) sums[i] = c[place_of(product, i)];
    multiply(sums, a, b, product);
#pragma unroll
    for (int i = 0; i < SUMS; ++i) tally.compare(sums[i], expected, place_of(product, i));
    __syncwarp();  // Lanes may diverge in the comparison, and the instruction needs them all.
  }
  tally.store(tallies);
}
