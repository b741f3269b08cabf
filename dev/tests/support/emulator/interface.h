// What a kernel's library and the runtime know of each other.

using Word = unsigned long long;

struct Index {
  unsigned x, y, z;
};

struct Indices {
  Index thread, block, threads, blocks;
};

struct Kernel {
  void (*call)(void* const* arguments);
  const Word* parameter_bytes;
  int parameters;
  char *image, *shared, *shared_end;  // The library's constants lie before its static storage.
};

struct Operands {
  void* const* out;
  const Word* in;
  int outputs;
  enum Type { F16, BF16, TF32, E4M3, E5M2, S8 } type;
};

extern "C" {
extern Indices indices_;
extern char dynamic_shared[];

unsigned __cvta_generic_to_shared(const void* pointer);
void* __cvta_shared_to_generic(unsigned address);
void __syncthreads();
void __syncwarp(unsigned mask = ~0u);
void __trap();
bool __all_sync(unsigned mask, bool mine);
Word shuffle(Word value, int lane);

void ptx_widen(Operands), ptx_narrow(Operands), ptx_fma2(Operands), ptx_mask_and_set(Operands);
void ptx_multiprocessor(Operands);
void ptx_copy(Operands), ptx_commit_copies(Operands), ptx_wait_for_groups(Operands);
void ptx_ldmatrix(Operands), ptx_mma(Operands), ptx_proxy_fence(Operands);
void ptx_wgmma(Operands), ptx_commit_wgmma(Operands), ptx_wait_for_wgmma(Operands), ptx_unknown(Operands);
void ptx_narrow2(Operands), ptx_stmatrix_x2(Operands), ptx_stmatrix_x4(Operands), ptx_elect(Operands);
void ptx_sync_warpgroup(Operands), ptx_start_barrier(Operands), ptx_arrive(Operands), ptx_arrive_expecting(Operands);
void ptx_try_wait(Operands), ptx_copy_box(Operands), ptx_copy_pixels(Operands), ptx_store_box(Operands);
void ptx_wait_for_stores(Operands), ptx_mma_k8(Operands), ptx_mma_m8(Operands);
void ptx_copy_bytes(Operands), ptx_copy_matrix_box(Operands), ptx_wgmma_from_registers(Operands);
}
