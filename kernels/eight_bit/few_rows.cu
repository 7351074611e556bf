// target = x W' + bias in float32, for a W of 8-bit codes and so few rows that the time goes to reading it.
// A block makes OUTPUTS outputs of one row, which it rotates as W is rotated.
#include "runs.cuh"

#if SOURCE_BYTES == 4
typedef float Value;
INLINE float widened(float value) { return value; }
INLINE float rounded(float value) { return value; }
#else
typedef u16 Value;
INLINE float widened(u16 value) { return widen(value); }
INLINE u16 rounded(float value) { return round_to_16_bits(value); }
#endif

struct Arguments {
  const char* x;
  const uint4* codes;
  const float* scales;
  const Value* bias;  // Or null.
  Value* target;
  u64 row_bytes;
  u32 width, outputs, rows;
};

INLINE float add_four_products(float sum, u32 codes, const float* values) {
#pragma unroll
  for (int index = 0; index < 4; index++) {
#if IS_FP8
    u32 both;
    float code;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(both) : "h"((u16)(codes >> index / 2 * 16)));
    asm("cvt.f32.f16 %0, %1;" : "=f"(code) : "h"((u16)(both >> index % 2 * 16)));
#else
    // The byte goes into the mantissa of 2^23, at four times the rate of a conversion.
    const float code = __uint_as_float(__byte_perm(codes ^ 0x80808080, 0x4b000000, 0x7440 + index)) - (0x1p23f + 128);
#endif
    sum = fmaf(code, values[index], sum);
  }
  return sum;
}

extern "C" __global__ void __launch_bounds__(256) few_rows(const Arguments arguments) {
  __shared__ float shares[8][OUTPUTS];
  const u32 row = blockIdx.x % arguments.rows, first_output = blockIdx.x / arguments.rows * OUTPUTS;
  const u32 runs = arguments.width / RUN;
  float sums[OUTPUTS] = {};
  for (u32 run = threadIdx.x; run - threadIdx.x < runs; run += blockDim.x) {
    // A thread past the end has zeros, since its whole warp takes part in the rotation.
    uint4 codes[OUTPUTS];
#pragma unroll
    for (int output = 0; output < OUTPUTS; output++) {
      codes[output] = __ldg(arguments.codes + (u64)(first_output + output) * runs + min(run, runs - 1));
    }
    float values[RUN] = {};
    if (run < runs) load_floats(values, arguments.x + row * arguments.row_bytes, run * RUN);
    if (STAGES) rotate(values);
#pragma unroll
    for (int output = 0; output < OUTPUTS; output++) {
      const u32 words[] = {codes[output].x, codes[output].y, codes[output].z, codes[output].w};
#pragma unroll
      for (int word = 0; word < 4; word++) sums[output] = add_four_products(sums[output], words[word], values + 4 * word);
    }
  }
#pragma unroll
  for (int output = 0; output < OUTPUTS; output++) {
#pragma unroll
    for (int apart = 16; apart; apart /= 2) sums[output] += __shfl_xor_sync(~0u, sums[output], apart);
    if (threadIdx.x % 32 == 0) shares[threadIdx.x / 32][output] = sums[output];
  }
  __syncthreads();
  if (threadIdx.x >= OUTPUTS) return;
  float sum = 0;
  for (int warp = 0; warp < blockDim.x / 32; warp++) sum += shares[warp][threadIdx.x];
  const u32 output = first_output + threadIdx.x;
  const float bias = arguments.bias ? widened(arguments.bias[output]) : 0, scale = arguments.scales[output] * (1 << STAGES);
  arguments.target[(u64)row * arguments.outputs + output] = rounded(fmaf(sum, scale, bias));
}
