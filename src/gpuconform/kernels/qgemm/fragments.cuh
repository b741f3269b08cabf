// Turns packed codes into the A fragment of a tensor-core instruction, as exact integers q - zero, and multiplies it.
//
// A lane's fragment is four pairs: those of rows r and r + 8 for two columns, and then for two more. With 4 bits it is
// one word, pair i in nibbles i and i + 4. With 8 bits it is two words, pair i in bytes i % 2 and i % 2 + 2 of word
// i / 2. A code that is ORed into the fraction of a magic number, 1024 in fp16 or 128 in bf16, adds its own value.

#include "../../device/half.cuh"

constexpr int FRAGMENT_WORDS = BITS / 4, STEP_VECTORS = BITS / 2;

// Each BOTH_ constant holds one number twice. The midpoint, 2^(BITS - 1), is the zero point where there is no table.
constexpr Half2 BOTH_MINUS_ZERO = 0x80008000;
constexpr Half2 BOTH_ONE = BF16 ? 0x3f803f80 : 0x3c003c00, BOTH_MINUS_ONE = BOTH_ONE | BOTH_MINUS_ZERO;
constexpr Half2 BOTH_MAGIC = BF16 ? 0x43004300 : 0x64006400, BOTH_MINUS_MAGIC = BOTH_MAGIC | BOTH_MINUS_ZERO;
constexpr Half2 BOTH_MIDPOINT = BITS == 4 ? (BF16 ? 0x41004100 : 0x48004800) : (BF16 ? 0x43004300 : 0x58005800);
constexpr Half2 FP16_SIXTEENTHS = 0x2c002c00, FP16_MINUS_1024_AND_64 = 0xd400e400;

// Returns what `dequantize` adds, for row r in the low half and row r + 8 in the high half.
__device__ inline Half2 offsets_of(Half2 zeros) {
  // The compiler cannot fold fma2, and would repeat it in each step, so the midpoint's offsets are written out.
  if constexpr (!ZEROS) return BITS == 4 ? (BF16 ? 0xc308c308 : 0xd480e408) : (BF16 ? 0 : 0xe480e480);
  constexpr Half2 base = BF16 ? (BITS == 4 ? BOTH_MINUS_MAGIC : BOTH_MAGIC)
                              : (BITS == 4 ? FP16_MINUS_1024_AND_64 : BOTH_MINUS_MAGIC);
  return fma2(zeros, BOTH_MINUS_ONE, base);
}

__device__ inline Half2 broadcast_half(Half2 pair, int half) { return __byte_perm(pair, 0, half ? 0x3232 : 0x1010); }

__device__ inline unsigned word_of(const uint4& vector, int i) {
  return i == 0 ? vector.x : i == 1 ? vector.y : i == 2 ? vector.z : vector.w;
}

// Makes the fragment for one of the eight instructions that cover a step of 128 columns.
__device__ inline void dequantize(const uint4 (&codes)[STEP_VECTORS], int instruction, Half2 offsets, Half2 (&a)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int index = instruction * FRAGMENT_WORDS + (BITS == 8 ? i / 2 : 0);
    const unsigned word = word_of(codes[index / 4], index % 4);
    const Half2 offset = broadcast_half(offsets, i % 2);
    if constexpr (BITS == 4 && !BF16) {
      // A high nibble adds 16 q, and a sixteenth of that sum is 64 + q, which saves a shift.
      const Half2 with_magic = mask_and_set(word >> i / 2 * 8, i % 2 ? 0x00f000f0 : 0x000f000f, BOTH_MAGIC);
      a[i] = fma2(with_magic, i % 2 ? FP16_SIXTEENTHS : BOTH_ONE, offset);
    } else if constexpr (BITS == 4) {
      a[i] = fma2(mask_and_set(word >> 4 * i, 0x000f000f, BOTH_MAGIC), BOTH_ONE, offset);
    } else if constexpr (!BF16) {
      a[i] = fma2(mask_and_set(word >> i % 2 * 8, 0x00ff00ff, BOTH_MAGIC), BOTH_ONE, offset);
    } else {
      // The fraction holds seven bits. The eighth, inverted, goes into the exponent of -128 and makes that -256.
      // Their sum is q - 128.
      const unsigned bytes = word >> i % 2 * 8;
      const Half2 top = mask_and_set(~bytes, 0x00800080, BOTH_MINUS_MAGIC);
      a[i] = fma2(fma2(mask_and_set(bytes, 0x007f007f, BOTH_MAGIC), BOTH_ONE, top), BOTH_ONE, offset);
    }
  }
}

// Adds the product of one group of a step's weights, which PAIRS pairs of instructions cover, and then scales it.
template <int PAIRS, int BATCH_TILES>
__device__ inline void add_group(float (&sums)[BATCH_TILES][4], const uint4 (&codes)[STEP_VECTORS], int group,
                                 Half2 scales, Half2 zeros, const uint4 (&activations)[BATCH_TILES][4]) {
  const Half2 offsets = offsets_of(zeros);
  float partial[BATCH_TILES][4] = {};
#pragma unroll
  for (int pair = group * PAIRS; pair < (group + 1) * PAIRS; ++pair) {
    Half2 first[4], second[4];
    dequantize(codes, 2 * pair, offsets, first);
    dequantize(codes, 2 * pair + 1, offsets, second);
#pragma unroll
    for (int b = 0; b < BATCH_TILES; ++b) {
      mma(partial[b], first, activations[b][pair].x, activations[b][pair].y);
      mma(partial[b], second, activations[b][pair].z, activations[b][pair].w);
    }
  }
  const float row_scales[2] = {to_float(Half(scales)), to_float(Half(scales >> 16))};
#pragma unroll
  for (int b = 0; b < BATCH_TILES; ++b)
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[b][i] = fmaf(partial[b][i], row_scales[i / 2], sums[b][i]);
}
