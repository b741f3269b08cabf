// Inline PTX for clusters, and for wgmma with its A operand in registers.

#include "../../device/tma.cuh"
#include "../../device/warpgroups.cuh"

__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// Reads the same address in the shared memory of another block of the cluster.
__device__ inline float4 read_from_rank(const float* shared, int rank) {
  Address remote;
  float4 v;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address_of(shared)), "r"(rank));
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(remote)
               : "memory");
  return v;
}

#define WGMMA_OF(types, n, count, inputs)                                                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." types " {" NAMES_##count "}, " inputs         \
               ", 1, 1, 1, 0;"                                                                                  \
               : SUMS_##count(0)                                                                                \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define WGMMA(n, count, inputs)                                \
  if constexpr (COUNT == count && BF16) WGMMA_OF("bf16.bf16", n, count, inputs); \
  if constexpr (COUNT == count && !BF16) WGMMA_OF("f16.f16", n, count, inputs)

// Starts sums [64, 2 * COUNT] += a [64, 16] * b [16, 2 * COUNT] in four warps.
template <int COUNT>
__device__ inline void wgmma(float (&sums)[COUNT], const Half2 (&a)[4], unsigned long long b) {
  WGMMA(32, 16, "{%16,%17,%18,%19}, %20");
  WGMMA(64, 32, "{%32,%33,%34,%35}, %36");
  WGMMA(128, 64, "{%64,%65,%66,%67}, %68");
}
