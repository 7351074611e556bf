// The packed layout of docs/formats.md, and its decoding in registers.
// Compiled with BITS (4 or 8), GROUP (inputs a scale; 0 is all of them) and IS_BF16.
#pragma once
#include "ptx.cuh"

constexpr int STRIP = 16;        // Outputs in a tile: the height of the tensor cores' first operand.
constexpr int TILE_BYTES = 512;  // One 16-byte load for each lane.
constexpr int RUN = 32;          // Inputs that four lanes share, eight each.
constexpr int TILE_RUNS = 8 / BITS;
constexpr int TILE_INPUTS = TILE_RUNS * RUN;
constexpr int SCALE_BYTES = 2 * STRIP;  // Of one group of a strip.

INLINE u32 group_of(u32 input) { return GROUP ? input / (GROUP ? GROUP : 1) : 0; }

INLINE u32 groups_in(u32 inputs) { return GROUP ? group_of(inputs) : 1; }

// A lane has outputs `lane / 4` (half 0) and `lane / 4 + 8` (half 1) of a strip. One word holds both bf16 scales.
INLINE Pair scale_for(u32 scales, int half) {
#if IS_BF16
  return __byte_perm(scales, 0, half ? 0x3232 : 0x1010);
#else
  float scale = __uint_as_float(half ? scales & 0xffff0000 : scales << 16);
  return round_to_pair(scale, scale);
#endif
}

// The lowest code of each half of a word, as floats. Converting would be slow, so each goes into the mantissa of a
// power of two whose last bit is worth 1, and that is subtracted again.
INLINE Pair codes_as_floats(u32 word) {
  constexpr u32 BOTH = 0x00010001, BASE = (IS_BF16 ? 0x4300 : 0x6400) * BOTH;
  constexpr u32 MINUS_ONE = (IS_BF16 ? 0xbf80 : 0xbc00) * BOTH, SIGN = (1 << (BITS - 1)) * BOTH;
  if (IS_BF16 && BITS == 8) {
    // Only seven bits fit. The sign bit lands on the exponent, and so doubles the 128 that is subtracted.
    return multiply_add(mask_and_flip(word, SIGN, BASE), MINUS_ONE, mask_and_flip(word, SIGN - BOTH, BASE));
  }
  return multiply_add(BASE | SIGN, MINUS_ONE, mask_and_flip(word, 2 * SIGN - BOTH, BASE | SIGN));
}

constexpr int PAIRS_IN_WORD = 16 / BITS;

// Which of a lane's four words has a pair of its eight neighbouring weights.
INLINE int word_of(int run, int half, int pair) { return (2 * run + half) * (BITS / 4) + pair / PAIRS_IN_WORD; }

INLINE Pair decode_pair(u32 word, int pair, Pair scale) {
  constexpr u32 MINUS_ZERO = 0x80008000;  // Adding it changes nothing, not even a zero's sign.
  return multiply_add(codes_as_floats(word >> (pair % PAIRS_IN_WORD * BITS)), scale, MINUS_ZERO);
}

// Eight neighbouring weights of one output, from a lane's part of a tile.
INLINE uint4 decode_eight(const uint4& codes, int run, int half, Pair scale) {
  const u32 words[4] = {codes.x, codes.y, codes.z, codes.w};
  Pair pairs[4];
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) pairs[pair] = decode_pair(words[word_of(run, half, pair)], pair, scale);
  return make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
}
