// Transposes the weights into [groups, blocks, padded_terms, width], where each group's filters are cut into blocks of
// `width`. Zeros fill the rest. A block of threads turns a square of SIDE terms and SIDE filters in shared memory.

#include "../shape.cuh"
#include "../../../device/overlap.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
filters_last(const float* weight, float* transposed, Offset group_filters, Offset terms, Offset padded_terms,
             Offset width) {
  __shared__ float square[SIDE][SIDE + 1];
  let_next_kernel_start();
  Offset block = blockIdx.x;
  const Offset first_term = Offset(divmod(block, int((padded_terms + SIDE - 1) / SIDE))) * SIDE;
  const int first_in_block = divmod(block, int((width + SIDE - 1) / SIDE)) * SIDE;
  Offset group = block;
  const Offset first_filter = divmod(group, int((group_filters + width - 1) / width)) * width + first_in_block;
  const int lane = threadIdx.x % SIDE;
  wait_for_earlier_kernels();
#pragma unroll
  for (int i = 0; i < SIDE; i += THREADS / SIDE) {
    const Offset filter = first_filter + i + threadIdx.x / SIDE, term = first_term + lane;
    const bool exists = filter < group_filters && term < terms;
    square[i + threadIdx.x / SIDE][lane] = exists ? weight[(group * group_filters + filter) * terms + term] : 0.0f;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < SIDE; i += THREADS / SIDE) {
    const Offset term = first_term + i + threadIdx.x / SIDE;
    if (term < padded_terms && first_in_block + lane < width)
      transposed[(block * padded_terms + term) * width + first_in_block + lane] = square[lane][i + threadIdx.x / SIDE];
  }
}
