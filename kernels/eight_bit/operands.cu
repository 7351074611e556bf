// Reads a row once, rotates it, finds its scale and writes its codes. reference.py has the arithmetic.
// A block has one row, which stays in registers. A thread has CHUNKS runs of 16 values.
#include "runs.cuh"
#if FROM_GGUF
#include "gguf_blocks.cuh"
#endif

struct Arguments {
  const char* source;
  const u16* source_scales;  // Marlin's.
  uint4* codes;
  float* scales;
  u64 row_bytes;  // For Marlin, of a strip.
  u32 width, group_size, groups;
  float gain;
};

constexpr float LARGEST_CODE = IS_FP8 ? 448.0f : 127.0f, SMALLEST_PEAK = 0x1p-100f;

INLINE void load_run(float (&values)[RUN], const Arguments& arguments, u32 row, u32 first) {
#if FROM_GGUF
  const u8* blocks = (const u8*)arguments.source + row * arguments.row_bytes;
  widen_eight(values, decode_values(blocks, first));
  widen_eight(values + 8, decode_values(blocks, first + 8));
#elif MARLIN_BITS
  // A word holds neighbouring inputs of one output. See packing.py for where it lies.
  constexpr int IN_WORD = 32 / MARLIN_BITS, RUNS = 8 / MARLIN_BITS, SIDE_BY_SIDE = MARLIN_BITS / 4;
  const u32 strip = row / 16, half = row / 8 % 2, output = row % 8;
  const u32* words = (const u32*)(arguments.source + strip * arguments.row_bytes);
  const u64 group = (u64)strip * arguments.groups + first / arguments.group_size;
  const float scale = __uint_as_float((u32)__ldg(arguments.source_scales + group * 16 + output * 2 + half) << 16);
#pragma unroll
  for (int index = 0; index < RUN / IN_WORD; index++) {
    const u32 along = first / IN_WORD + index, tile = along / 8;
    const u32 run = along % 8 / (4 * SIDE_BY_SIDE), lane = along / SIDE_BY_SIDE % 4;
    const u32 at = ((((tile * 8 + output) * 4 + lane) * RUNS + run) * 2 + half) * SIDE_BY_SIDE + along % SIDE_BY_SIDE;
    const u32 word = __ldg(words + at);
#pragma unroll
    for (int place = 0; place < IN_WORD; place++) {
      const int above = 32 - MARLIN_BITS - (place % 2 * 16 + place / 2 * MARLIN_BITS);
      values[index * IN_WORD + place] = scale * (float)((int)(word << above) >> 32 - MARLIN_BITS);
    }
  }
#else
  load_floats(values, arguments.source + row * arguments.row_bytes, first);
#endif
}

// Magnitudes are compared by their bits, in which NaN is the largest. So it reaches the scale, and the result.
INLINE u32 largest_in_warp(u32 bits) {
#pragma unroll
  for (int apart = 16; apart; apart /= 2) bits = max(bits, __shfl_xor_sync(~0u, bits, apart));
  return bits;
}

INLINE u32 four_codes(const float* values, float inverse) {
  u32 codes[4];
#pragma unroll
  for (int index = 0; index < 4; index += 1 + IS_FP8) {
#if IS_FP8
    u16 both;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(both) : "f"(values[index + 1] * inverse), "f"(values[index] * inverse));
    codes[index] = both;
#else
    // Adding 1.5 * 2^23 leaves the rounded integer in the lowest bits, at four times the rate of a conversion.
    codes[index] = __float_as_uint(__fadd_rn(__fmul_rn(values[index], inverse), 12582912.0f));
#endif
  }
  if (IS_FP8) return __byte_perm(codes[0], codes[2], 0x5410);
  return __byte_perm(__byte_perm(codes[0], codes[1], 0x40), __byte_perm(codes[2], codes[3], 0x40), 0x5410);
}

extern "C" __global__ void __launch_bounds__(256) quantize_rows(const Arguments arguments) {
  __shared__ u32 peaks[32];
  const u32 row = blockIdx.x, lane = threadIdx.x % 32;
  float values[CHUNKS][RUN] = {};
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; chunk++) {
    const u32 first = (chunk * blockDim.x + threadIdx.x) * RUN;
    if (first < arguments.width) load_run(values[chunk], arguments, row, first);
  }
  u32 bits = __float_as_uint(SMALLEST_PEAK);
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; chunk++) {
    if (STAGES) rotate(values[chunk]);
#pragma unroll
    for (int index = 0; index < RUN; index++) bits = max(bits, __float_as_uint(values[chunk][index]) & 0x7fffffff);
  }
  bits = largest_in_warp(bits);
  if (lane == 0) peaks[threadIdx.x / 32] = bits;
  __syncthreads();
  const float peak = __uint_as_float(largest_in_warp(lane < blockDim.x / 32 ? peaks[lane] : 0));
  const float inverse = __fdiv_rn(LARGEST_CODE, peak);
  if (threadIdx.x == 0) arguments.scales[row] = peak * arguments.gain;
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; chunk++) {
    const u32 run = chunk * blockDim.x + threadIdx.x;
    const float* own = values[chunk];
    if (run * RUN < arguments.width) {
      arguments.codes[(u64)row * (arguments.width / RUN) + run] = make_uint4(
          four_codes(own, inverse), four_codes(own + 4, inverse), four_codes(own + 8, inverse), four_codes(own + 12, inverse));
    }
  }
}
