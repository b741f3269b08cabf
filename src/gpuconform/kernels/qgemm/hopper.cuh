// Inline PTX for clusters, and for wgmma with its A operand in registers.

#include "../../device/tma.cuh"
#include "../../device/warpgroups.cuh"

// Waits for all threads of the cluster. With PUBLISH, each then sees what the others wrote, which costs a fence.
template <bool PUBLISH>
__device__ inline void cluster_sync() {
  if constexpr (PUBLISH) asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
  else asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// Writes to the same place in the shared memory of any block of the cluster.
__device__ inline void write_to_rank(float4& shared, int rank, const float4& v) {
  Address remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address_of(&shared)), "r"(rank));
  asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(remote), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
               : "memory");
}

// Ends the launch with an error. A trap would keep the compiler from using the registers that setmaxnreg gives.
__device__ inline void fault() { asm volatile("st.global.u32 [%0], 0;" ::"l"(0ull) : "memory"); }

#define NAMES_128 NAMES_100 ",%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115" \
                            ",%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 64)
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
  WGMMA(256, 128, "{%128,%129,%130,%131}, %132");
}
