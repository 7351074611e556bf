// Writes and reads the lossless layout of docs/formats.md. Each warp takes one tile.
// Compiled with a Scheme's fields (EXPONENT, MANTISSA, WINDOW, DROPPED) and the WARPS in a block.
#include "ptx.cuh"

constexpr int TILE = 1024, POSITION_BITS = 10;
constexpr int BITS = 1 + EXPONENT + MANTISSA, KEPT = MANTISSA + WINDOW, CODE_BITS = 1 + KEPT - DROPPED;
constexpr int HIGH_BITS = EXPONENT - WINDOW;
constexpr int COLUMNS = TILE / BITS;  // So a row is one word for each lane.
constexpr u32 ALL_LANES = ~0u;

template <int WIDTH> struct Unsigned { typedef u32 Type; };
template <> struct Unsigned<16> { typedef u16 Type; };
template <> struct Unsigned<8> { typedef unsigned char Type; };
typedef Unsigned<BITS>::Type Value;
typedef Unsigned<POSITION_BITS + BITS - CODE_BITS <= 16 ? 16 : 32>::Type Escape;

INLINE constexpr u32 mask(int bits) { return (1ull << bits) - 1; }

// The same bits in every value of a word.
INLINE constexpr u32 in_each(u32 bits) { return bits * (mask(32) / mask(BITS)); }

struct Arguments {
  Value* values;
  Value* codes;
  u32* ends;  // Of each tile's escapes. `survey` leaves their counts here.
  unsigned char* bases;
  Escape* escapes;
  u64 count;  // Of values. Only `decode` takes part of a tile.
};

struct Warp {
  const u32 lane = threadIdx.x % 32, in_block = threadIdx.x / 32;
  const u64 tile = (u64)blockIdx.x * WARPS + in_block, first = tile * TILE;
};

// Finds the window that holds the most of a tile's values, and of equals the lowest.
extern "C" __global__ void survey(const Arguments arguments) {
  __shared__ u32 histograms[WARPS][1 << EXPONENT];
  const Warp warp;
  if (warp.first >= arguments.count) return;
  u32* histogram = histograms[warp.in_block];
  for (int exponent = warp.lane; exponent < 1 << EXPONENT; exponent += 32) histogram[exponent] = 0;
  __syncwarp();
  for (int position = warp.lane; position < TILE; position += 32) {
    const u32 value = arguments.values[warp.first + position];
    if (!(value & mask(DROPPED))) atomicAdd(&histogram[value >> MANTISSA & mask(EXPONENT)], 1);
  }
  __syncwarp();
  u32 best = 0;
  for (int base = warp.lane; base + (1 << WINDOW) <= 1 << EXPONENT; base += 32) {
    u32 covered = 0;
    for (int above = 0; above < 1 << WINDOW; ++above) covered += histogram[base + above];
    best = max(best, covered << 8 | (255 - base));
  }
  for (int distance = 16; distance; distance /= 2) best = max(best, __shfl_xor_sync(ALL_LANES, best, distance));
  if (warp.lane == 0) arguments.bases[warp.tile] = 255 - best % 256, arguments.ends[warp.tile] = TILE - best / 256;
}

extern "C" __global__ void encode(const Arguments arguments) {
  const Warp warp;
  if (warp.first >= arguments.count) return;
  const Value* values = arguments.values + warp.first;
  const u32 base = (u32)arguments.bases[warp.tile] << MANTISSA;

  for (int column = warp.lane; column < COLUMNS; column += 32) {
    Value* slot = arguments.codes + warp.tile * CODE_BITS * COLUMNS + column;
    u64 pending = 0;
    for (int row = 0, filled = 0; row < BITS; ++row) {
      const u32 value = values[row * COLUMNS + column];
      pending |= (u64)(((value - base) & mask(KEPT)) >> DROPPED | value >> (BITS - 1) << (CODE_BITS - 1)) << filled;
      if ((filled += CODE_BITS) >= BITS) *slot = pending, slot += COLUMNS, pending >>= BITS, filled -= BITS;
    }
  }

  Escape* next = arguments.escapes + (warp.tile ? arguments.ends[warp.tile - 1] : 0);
  for (int position = warp.lane; position < TILE; position += 32) {
    const u32 magnitude = values[position] & mask(BITS - 1);
    const bool escapes = (magnitude - base) & ~(mask(KEPT) ^ mask(DROPPED));
    const u32 escaping = __ballot_sync(ALL_LANES, escapes);
    const u32 lost = magnitude >> KEPT | (magnitude & mask(DROPPED)) << HIGH_BITS;
    if (escapes) next[__popc(escaping & mask(warp.lane))] = position | lost << POSITION_BITS;
    next += __popc(escaping);
  }
}

// One row of a lane's columns, as if none of its values escaped. No sum carries from one value into the next.
INLINE u32 decode_row(const u32 (&slots)[CODE_BITS], int row, u32 bases) {
  const int slot = row * CODE_BITS / BITS, shift = row * CODE_BITS % BITS;
  u32 codes = slots[slot] >> shift;
  if (shift + CODE_BITS > BITS) {
    const u32 low = in_each(mask(BITS - shift));
    codes = (codes & low) | (slots[slot + 1] << (BITS - shift) & ~low);
  }
  const u32 magnitudes = ((codes & in_each(mask(CODE_BITS - 1))) << DROPPED) + bases;
  return magnitudes | (codes << (BITS - CODE_BITS) & in_each(1u << (BITS - 1)));
}

INLINE void restore(Value* values, u32 escape) {
  Value& value = values[escape % TILE];
  const u32 lost = escape >> POSITION_BITS;
  value = (value & ~(mask(HIGH_BITS) << KEPT)) | (lost & mask(HIGH_BITS)) << KEPT | lost >> HIGH_BITS;
}

// The tile is made in shared memory, where an escape is one small write and no lane branches on a value.
extern "C" __global__ void __launch_bounds__(32 * WARPS) decode(const Arguments arguments) {
  constexpr int CHUNKS = TILE * sizeof(Value) / sizeof(uint4);
  __shared__ uint4 tiles[WARPS][CHUNKS];
  const Warp warp;
  if (warp.first >= arguments.count) return;

  // The packed layout has a zero before the first end.
  const u32 first_escape = (arguments.ends - 1)[warp.tile] + warp.lane, end = arguments.ends[warp.tile];
  const u32 bases = in_each((u32)arguments.bases[warp.tile] << MANTISSA);
  u32 slots[CODE_BITS];
#pragma unroll
  for (int slot = 0; slot < CODE_BITS; ++slot) {
    slots[slot] = ((const u32*)arguments.codes)[(warp.tile * CODE_BITS + slot) * 32 + warp.lane];
  }
  // Most tiles have under 32 escapes, whose loads then overlap the decoding.
  const u32 escape = first_escape < end ? arguments.escapes[first_escape] : 0;

  uint4* tile = tiles[warp.in_block];
#pragma unroll
  for (int row = 0; row < BITS; ++row) ((u32*)tile)[row * 32 + warp.lane] = decode_row(slots, row, bases);
  __syncwarp();
  if (first_escape < end) restore((Value*)tile, escape);
  for (u32 index = first_escape + 32; index < end; index += 32) restore((Value*)tile, arguments.escapes[index]);
  __syncwarp();

  Value* target = arguments.values + warp.first;
  if (warp.first + TILE <= arguments.count) {
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk += 32) ((uint4*)target)[chunk + warp.lane] = tile[chunk + warp.lane];
  } else {
    for (int position = warp.lane; position < arguments.count - warp.first; position += 32) {
      target[position] = ((Value*)tile)[position];
    }
  }
}
