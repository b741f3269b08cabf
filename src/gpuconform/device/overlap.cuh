// Programmatic dependent launch. A kernel that is launched with `overlap` may start while those before it still run.
// Until it has waited, it may read only what no kernel writes, such as packed weights, and may write nothing.
#ifndef OVERLAP_CUH
#define OVERLAP_CUH

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

#endif
