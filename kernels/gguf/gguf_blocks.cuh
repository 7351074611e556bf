// Decodes any of the formats in blocks.py, which arrives as constants. See there for the arithmetic.
#pragma once
#include "ptx.cuh"

typedef unsigned char u8;
typedef u32 Halves;  // Two fp16 numbers.

template <int WIDTH, int START, int INNER_COUNT, int INNER_STRIDE, int MIDDLE_COUNT, int MIDDLE_STRIDE, int OUTER_STRIDE>
struct Bits {
  static constexpr int width = WIDTH;
  static constexpr bool one_in_each_byte = INNER_COUNT > 1 && INNER_STRIDE == 8;

  static INLINE u32 position(u32 index) {
    u32 rest = index / INNER_COUNT;
    return START + index % INNER_COUNT * INNER_STRIDE + rest % MIDDLE_COUNT * MIDDLE_STRIDE +
           rest / MIDDLE_COUNT * OUTER_STRIDE;
  }
};

#define BITS(P) \
  Bits<P##_WIDTH, P##_START, P##_INNER_COUNT, P##_INNER_STRIDE, P##_MIDDLE_COUNT, P##_MIDDLE_STRIDE, P##_OUTER_STRIDE>

constexpr int VALUES = 16 / TARGET_BYTES;  // For one thread in one step.
constexpr int WORDS = VALUES / 4;

INLINE Halves multiply(Halves a, Halves b) {
  Halves result;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
}

// Naming the rounding keeps the compiler from fusing this with the product before it.
INLINE Halves subtract(Halves a, Halves b) {
  Halves result;
  asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
}

INLINE float2 as_floats(Halves halves) {
  float2 result;
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
      : "=f"(result.x), "=f"(result.y)
      : "r"(halves));
  return result;
}

// 0x6400 is 1024 in fp16, whose last bit is worth 1. So a byte put there needs no conversion, only a subtraction.
INLINE Halves two_bytes_less(u32 word, u32 selector, int zero) {
  return subtract(__byte_perm(word, 0x64646464, selector), (0x6400 + zero) * 0x10001);
}

INLINE Halves twice(const u8* number) { return __byte_perm(__ldg((const u16*)number), 0, 0x1010); }

// This thread's codes, one in each byte. A block is aligned only as well as its size is.
template <typename Where, int FIRST_BYTE>
INLINE void load_codes(u32 (&words)[WORDS], const u8* block, u32 index) {
  u32 position = Where::position(index);
  const u8* bytes = block + position / 8;
  constexpr int ALIGNED = BLOCK_BYTES | FIRST_BYTE;
  if constexpr (!Where::one_in_each_byte) {
    u32 bits = __ldg(bytes) >> position % 8;
#pragma unroll
    for (int word = 0; word < WORDS; word++) words[word] = (bits >> 4 * word & 0xf) * 0x00204081 & 0x01010101;
  } else {
    if constexpr (WORDS == 2 && ALIGNED % 8 == 0) {
      uint2 both = __ldg((const uint2*)bytes);
      words[0] = both.x, words[WORDS - 1] = both.y;
    } else {
#pragma unroll
      for (int word = 0; word < WORDS; word++) {
        const u16* halves = (const u16*)bytes + 2 * word;
        words[word] = ALIGNED % 4 == 0 ? __ldg((const u32*)halves) : __byte_perm(__ldg(halves), __ldg(halves + 1), 0x5410);
      }
    }
#pragma unroll
    for (int word = 0; word < WORDS; word++) {
      words[word] = words[word] >> position % 8 & ((1u << Where::width) - 1) * 0x01010101;
    }
  }
}

template <typename Where>
INLINE u32 load_bits(const u8* block, u32 index) {
  u32 position = Where::position(index);
  return Where::width ? __ldg(block + position / 8) >> position % 8 & (1 << Where::width) - 1 : 0;
}

// `d` times a group's scale, or `dmin` times its minimum.
template <typename Low, typename High, int ZERO>
INLINE Halves load_factor(const u8* block, int at, u32 group) {
  if constexpr (Low::width == 0) return twice(block + at);
  constexpr int SIGN = Low::width == 8 ? 128 : 0;
  u32 integer = (load_bits<Low>(block, group) | load_bits<High>(block, group) << Low::width) ^ SIGN;
  return multiply(twice(block + at), two_bytes_less(integer, 0x4040, ZERO + SIGN));
}

// Four levels, each plus 128. One permutation chooses among eight bytes, so a third chooses between two.
INLINE u32 look_up(u32 codes) {
  u32 nibbles = __byte_perm(codes | codes >> 4, 0, 0x4420);
  u32 lower = __byte_perm(LEVELS_0, LEVELS_1, nibbles & 0x7777), upper = __byte_perm(LEVELS_2, LEVELS_3, nibbles & 0x7777);
  return __byte_perm(lower, upper, 0x3210 | (nibbles & 0x8888) >> 1);
}

// `offset` counts values from the start of `blocks`.
INLINE uint4 decode_values(const u8* blocks, u32 offset) {
  const u8* block = blocks + offset / BLOCK_VALUES * BLOCK_BYTES;
  u32 index = offset % BLOCK_VALUES, codes[WORDS], high[WORDS] = {};
  load_codes<BITS(CODES_LOW), CODES_LOW_START / 8>(codes, block, index);
  if constexpr (CODES_HIGH_WIDTH > 0) load_codes<BITS(CODES_HIGH), CODES_HIGH_START / 8>(high, block, index);
  Halves scale = load_factor<BITS(SCALES_LOW), BITS(SCALES_HIGH), SCALES_ZERO>(block, D_AT, index / GROUP), minimum = 0;
  if constexpr (HAS_DMIN) {
    minimum = load_factor<BITS(MINIMUMS_LOW), BITS(MINIMUMS_HIGH), MINIMUMS_ZERO>(block, DMIN_AT, index / GROUP);
    minimum ^= MINIMUMS_LOW_WIDTH ? 0 : 0x80008000;  // By itself it is added.
  }
  u32 result[4];
#pragma unroll
  for (int pair = 0; pair < VALUES / 2; pair++) {
    constexpr bool IS_SIGNED = CODES_LOW_WIDTH == 8;
    u32 word = codes[pair / 2] | high[pair / 2] << CODES_LOW_WIDTH;
    word = LOOKS_UP ? look_up(word) : IS_SIGNED ? word ^ 0x80808080 : word;
    Halves code = two_bytes_less(word, pair % 2 ? 0x4342 : 0x4140, LOOKS_UP || IS_SIGNED ? 128 : CODES_ZERO);
    Halves values = HAS_DMIN ? subtract(multiply(scale, code), minimum) : multiply(scale, code);
    float2 wide = as_floats(values);
    if constexpr (TARGET_BYTES == 4) {
      result[2 * pair] = __float_as_uint(wide.x), result[2 * pair + 1] = __float_as_uint(wide.y);
    } else {
      result[pair] = IS_BF16 ? round_to_pair(wide.x, wide.y) : values;
    }
  }
  return make_uint4(result[0], result[1], result[2], result[3]);
}
