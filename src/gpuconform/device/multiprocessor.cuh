// Reads the number of the multiprocessor that a thread is on, which can change if the block is preempted.

__device__ inline unsigned multiprocessor() {
  unsigned id;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(id));
  return id;
}
