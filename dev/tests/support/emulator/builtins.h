// The built-ins that NVRTC gives every source. No standard header is included: those would double the compile time.

#include "interface.h"

#define threadIdx indices_.thread
#define blockIdx indices_.block
#define blockDim indices_.threads
#define gridDim indices_.blocks
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __constant__ const
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))

#define VECTORS(name, T)                                   \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };       \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float)
VECTORS(int, int)
VECTORS(uint, unsigned)

template <class T> inline Word bits_of(T value) {
  Word bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  return bits;
}

template <class T> inline T from_bits(Word bits) {
  T value;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

inline float __uint_as_float(unsigned bits) { return from_bits<float>(bits); }
inline float __int_as_float(int bits) { return from_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return bits_of(value); }
inline unsigned __umulhi(unsigned a, unsigned b) { return Word(a) * b >> 32; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= ((Word(high) << 32 | low) >> (picks >> 4 * i & 7) * 8 & 255) << 8 * i;
  return result;
}

template <class A, class B> constexpr auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> constexpr auto max(A a, B b) { return a < b ? b : a; }
template <class T> inline T __ldcs(const T* from) { return *from; }
template <class T> inline T __ldcg(const T* from) { return *from; }

template <class T> inline T atomicAdd(T* place, T value) { return (*place += value) - value; }
template <class T> inline void atomicMax(T* place, T value) { *place = max(*place, value); }

// Nothing promises that lanes stay together, and here each goes alone.
inline unsigned __activemask() { return 1u << threadIdx.x % 32; }
inline unsigned __match_any_sync(unsigned alone, Word) { return alone; }
inline int __reduce_add_sync(unsigned, int value) { return value; }
inline int __reduce_max_sync(unsigned, int value) { return value; }
inline float __int2float_rn(int value) { return value; }
inline int __float2int_rz(float value) { return value; }

#define __ffs __builtin_ffs
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define sqrtf __builtin_sqrtf
#define expf __builtin_expf
#define exp2f __builtin_exp2f
#define erff __builtin_erff
inline float rsqrtf(float value) { return 1 / sqrtf(value); }

template <class T> inline T __shfl_sync(unsigned, T value, int lane, int width = 32) {
  return from_bits<T>(shuffle(bits_of(value), threadIdx.x % 32 / width * width + (lane & (width - 1))));
}
template <class T> inline T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}

extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], __bss_start[], _end[];

template <auto KERNEL, class Signature = decltype(KERNEL)> struct Caller;
template <auto KERNEL, class... Parameters> struct Caller<KERNEL, void (*)(Parameters...)> {
  static constexpr int COUNT = sizeof...(Parameters);
  static constexpr Word BYTES[] = {sizeof(Parameters)..., 0};
  template <int... I> struct Unpack {
    __attribute__((no_sanitize("thread", "alignment"))) static void call(void* const* arguments) {
      KERNEL(*static_cast<Parameters*>(arguments[I])...);
    }
  };
};

template <auto KERNEL, class C = Caller<KERNEL>, int COUNT = C::COUNT>
__attribute__((no_sanitize("thread"))) Kernel describe() {
  return {C::template Unpack<__integer_pack(COUNT)...>::call, C::BYTES, COUNT, __ehdr_start, __bss_start, _end};
}
