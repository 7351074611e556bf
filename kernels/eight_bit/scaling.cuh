// From an int8 product's int32 sums to the target's type: sums * the output's scale * the row's scale + bias.
#pragma once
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

// Four neighbouring outputs.
struct Outputs {
  float4 scale, bias;

  INLINE Outputs(const float4* scales, const Four* biases, u32 column)
      : scale(__ldg(scales + column)), bias(biases ? widened(__ldg(biases + column)) : make_float4(0, 0, 0, 0)) {}

  INLINE Four scaled(int4 sums, float row_scale) const {
    const auto one = [=](int sum, float by, float plus) {
      return __fadd_rn(__fmul_rn(__fmul_rn(__int2float_rn(sum), by), row_scale), plus);
    };
    return rounded(make_float4(one(sums.x, scale.x, bias.x), one(sums.y, scale.y, bias.y), one(sums.z, scale.z, bias.z),
                               one(sums.w, scale.w, bias.w)));
  }
};
