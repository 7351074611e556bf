// target = source + strength * (up x down), rounded to 16 bits after each operation, as separate torch ops would.
// SOURCE_EXPONENT is 4 or 5 for fp8, and 0 for the target's own type. STEPS is the rank in sixteens; 0 only converts.
#include "ptx.cuh"

constexpr int STRIP = 16;  // Rows, as the tensor cores take them.
constexpr int SPAN = 64;   // A warp's columns. Each lane gets 16 in a row, so that its loads and stores are wide.
constexpr int TILES = SPAN / 8;

struct Arguments {
  const char* source;
  u16* target;
  const u16* up;
  const u16* down;
  const float* scale;  // Of fp8 values, or null.
  int rows, columns, rank;
  float strength;
};

INLINE float low_of(Pair pair) { return widen((u16)pair); }
INLINE float high_of(Pair pair) { return widen((u16)(pair >> 16)); }

// Put where a float has them, fp8's bits are its value but for the exponent's bias, subnormals included.
INLINE float from_fp8(u32 word, int index) {
  const u32 bits = word << (24 - 8 * index);
  const float unbiased = __uint_as_float((bits & 0x80000000u) | (bits & 0x7f000000u) >> (8 - SOURCE_EXPONENT));
  return unbiased * (SOURCE_EXPONENT == 4 ? 0x1p120f : 0x1p112f);
}

INLINE void load_sixteen(const Arguments& arguments, u64 at, float scale, Pair (&values)[TILES]) {
#if SOURCE_EXPONENT
  const uint4 loaded = *(const uint4*)(arguments.source + at);
  const u32 words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
    const u32 word = words[tile / 2];
    values[tile] = round_to_pair(from_fp8(word, tile % 2 * 2) * scale, from_fp8(word, tile % 2 * 2 + 1) * scale);
  }
#else
  const uint4 first = ((const uint4*)(arguments.source + 2 * at))[0], second = ((const uint4*)(arguments.source + 2 * at))[1];
  values[0] = first.x, values[1] = first.y, values[2] = first.z, values[3] = first.w;
  values[4] = second.x, values[5] = second.y, values[6] = second.z, values[7] = second.w;
#endif
}

INLINE void load_of_down(const Arguments& arguments, int k, int column, u32 (&words)[TILES]) {
  uint4 first = {}, second = {};
  if (k < arguments.rank) {
    const uint4* row = (const uint4*)(arguments.down + (u64)k * arguments.columns + column);
    first = row[0], second = row[1];
  }
  words[0] = first.x, words[1] = first.y, words[2] = first.z, words[3] = first.w;
  words[4] = second.x, words[5] = second.y, words[6] = second.z, words[7] = second.w;
}

INLINE Pair pair_of_up(const Arguments& arguments, int row, int k) {
  const u16* at = arguments.up + (u64)row * arguments.rank + k;
  if (k >= arguments.rank) return 0;
  if (arguments.rank % 2 == 0) return *(const u32*)at;
  return at[0] | (k + 1 < arguments.rank ? (u32)at[1] << 16 : 0);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) add_low_rank(const Arguments arguments) {
  const int lane = threadIdx.x % 32, group = lane / 4, member = lane % 4;
  const int first_column = (blockIdx.x * WARPS + threadIdx.x / 32) * SPAN;
  if (first_column >= arguments.columns) return;
  const float scale = arguments.scale ? *arguments.scale : 1.0f;

#if STEPS
  // Column n of tile t is the span's column n / 2 * 16 + 2 * t + n % 2. `down` stays in registers for all the rows.
  Pair down[STEPS][2][TILES];
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 even[TILES], odd[TILES];
      const int k = 16 * step + 8 * half + 2 * member;
      load_of_down(arguments, k, first_column + group / 2 * 16, even);
      load_of_down(arguments, k + 1, first_column + group / 2 * 16, odd);
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        down[step][half][tile] = __byte_perm(even[tile], odd[tile], group % 2 ? 0x7632 : 0x5410);
      }
    }
  }
#endif

  const int end = min(arguments.rows, (int)(blockIdx.y + 1) * BLOCK_ROWS);
  for (int row = blockIdx.y * BLOCK_ROWS + group; row < end; row += STRIP) {
    const u64 at = (u64)row * arguments.columns + first_column + 16 * member, below = 8 * (u64)arguments.columns;
    Pair values[2][TILES];
    load_sixteen(arguments, at, scale, values[0]);
    load_sixteen(arguments, at + below, scale, values[1]);
#if STEPS
    float sums[TILES][4] = {};
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const int k = 16 * step + 2 * member;
      const Pair a0 = pair_of_up(arguments, row, k), a1 = pair_of_up(arguments, row + 8, k);
      const Pair a2 = pair_of_up(arguments, row, k + 8), a3 = pair_of_up(arguments, row + 8, k + 8);
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        tensor_core_multiply(sums[tile], a0, a1, a2, a3, down[step][0][tile], down[step][1][tile]);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        const Pair product = round_to_pair(sums[tile][2 * half], sums[tile][2 * half + 1]), value = values[half][tile];
        const Pair change = round_to_pair(low_of(product) * arguments.strength, high_of(product) * arguments.strength);
        values[half][tile] = round_to_pair(low_of(value) + low_of(change), high_of(value) + high_of(change));
      }
    }
#endif
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint4* target = (uint4*)(arguments.target + at + half * below);
      target[0] = {values[half][0], values[half][1], values[half][2], values[half][3]};
      target[1] = {values[half][4], values[half][5], values[half][6], values[half][7]};
    }
  }
}
