// target = sums * the output's scale * the row's scale + bias, from an int8 product's int32 sums, in one pass.
#include "ptx.cuh"

#if TARGET_BYTES == 4
typedef float4 Four;
INLINE float4 widened(float4 four) { return four; }
INLINE float4 rounded(float4 four) { return four; }
#else
typedef uint2 Four;
INLINE float4 widened(uint2 four) {
  return make_float4(widen(four.x), widen(four.x >> 16), widen(four.y), widen(four.y >> 16));
}
INLINE uint2 rounded(float4 four) { return make_uint2(round_to_pair(four.x, four.y), round_to_pair(four.z, four.w)); }
#endif

struct Arguments {
  const int4* sums;
  const float* row_scales;
  const float4* scales;
  const Four* bias;  // Or null.
  Four* target;
  u32 rows, fours;  // The second counts a row's outputs.
};

INLINE float scaled(int sum, float scale, float row_scale, float bias) {
  return __fadd_rn(__fmul_rn(__fmul_rn(__int2float_rn(sum), scale), row_scale), bias);
}

// A thread has four outputs of ROWS rows, whose loads are in flight together.
extern "C" __global__ void scale_sums(const Arguments arguments) {
  const u32 column = blockIdx.y * blockDim.x + threadIdx.x, first = blockIdx.x * ROWS;
  if (column >= arguments.fours) return;
  const float4 scale = __ldg(arguments.scales + column);
  const float4 bias = arguments.bias ? widened(__ldg(arguments.bias + column)) : make_float4(0, 0, 0, 0);
  int4 sums[ROWS];
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    sums[row] = __ldg(arguments.sums + (u64)min(first + row, arguments.rows - 1) * arguments.fours + column);
  }
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    if (first + row >= arguments.rows) return;
    const float by = __ldg(arguments.row_scales + first + row);
    arguments.target[(u64)(first + row) * arguments.fours + column] =
        rounded(make_float4(scaled(sums[row].x, scale.x, by, bias.x), scaled(sums[row].y, scale.y, by, bias.y),
                            scaled(sums[row].z, scale.z, by, bias.z), scaled(sums[row].w, scale.w, by, bias.w)));
  }
}
