// Descriptors, fences and operand lists for Hopper's warpgroup instruction, wgmma (sm_90a).

#include "half.cuh"

constexpr int SWIZZLED_ROW_BYTES = 128;

// Where a vector of 16 bytes lies among rows of 128 bytes, as wgmma expects them and as ldmatrix reads them fastest.
__device__ inline Address swizzled_offset(int row, int vector) {
  return row * SWIZZLED_ROW_BYTES + (vector ^ row % 8) * 16;
}

// Makes the descriptor of an operand in rows of 128 swizzled bytes, eight rows to 1024 bytes.
__device__ inline unsigned long long descriptor_of(Address operand, int bytes_further) {
  return 1ull << 62 | 1024ull / 16 << 32 | ((operand & 0x3ffff) / 16 + unsigned(bytes_further / 16 + (1 << 16)));
}

// A thread's own writes to shared memory, before TMA or wgmma reads them.
__device__ inline void show_writes_to_async_units() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void before_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int STILL_RUNNING>
__device__ inline void wait_for_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
}

// Keeps the compiler from moving the making or the use of a register across this point.
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void pin(Half2& value) { asm volatile("" : "+r"(value)::"memory"); }

// The operands of an instruction that holds this many sums in each thread, and their names in its text.
#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_24(i) SUMS_16(i), SUMS_8(i + 16)
#define SUMS_28(i) SUMS_24(i), SUMS_4(i + 24)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_48(i) SUMS_24(i), SUMS_24(i + 24)
#define SUMS_56(i) SUMS_48(i), SUMS_8(i + 48)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define SUMS_72(i) SUMS_64(i), SUMS_8(i + 64)
#define SUMS_96(i) SUMS_48(i), SUMS_48(i + 48)
#define SUMS_100(i) SUMS_96(i), SUMS_4(i + 96)
#define NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_24 NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define NAMES_28 NAMES_24 ",%24,%25,%26,%27"
#define NAMES_32 NAMES_28 ",%28,%29,%30,%31"
#define NAMES_48 NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_56 NAMES_48 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define NAMES_64 NAMES_56 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_72 NAMES_64 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define NAMES_96 NAMES_72 ",%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83" \
                          ",%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define NAMES_100 NAMES_96 ",%96,%97,%98,%99"
