// A thread's run of 16 neighbouring values of a row: reading it from floats, and rotating it.
#pragma once
#include "ptx.cuh"

constexpr int RUN = 16;

INLINE void widen_eight(float* values, uint4 pairs) {
  const u32 words[] = {pairs.x, pairs.y, pairs.z, pairs.w};
#pragma unroll
  for (int index = 0; index < 8; index++) values[index] = widen(words[index / 2] >> index % 2 * 16);
}

INLINE void load_floats(float (&values)[RUN], const char* row, u32 first) {
#if SOURCE_BYTES == 4
  const float4* source = (const float4*)row + first / 4;
#pragma unroll
  for (int index = 0; index < RUN / 4; index++) {
    const float4 four = __ldg(source + index);
    values[4 * index] = four.x, values[4 * index + 1] = four.y, values[4 * index + 2] = four.z, values[4 * index + 3] = four.w;
  }
#else
  const uint4* source = (const uint4*)row + first / 8;
  widen_eight(values, __ldg(source));
  widen_eight(values + 8, __ldg(source + 1));
#endif
}

// The first two stages lie within a thread, and each further one across four lanes.
INLINE void rotate(float (&values)[RUN]) {
#pragma unroll
  for (int index = 0; index < RUN; index++) values[index] = __fmul_rn(values[index], 1.0f / (1 << 2 * STAGES));
#pragma unroll
  for (int apart = 1; apart < RUN; apart *= 4) {
#pragma unroll
    for (int index = 0; index < 4; index++) {
      float* four = values + (apart == 1 ? 4 * index : index);
      const float sum = (four[0] + four[apart]) + (four[2 * apart] + four[3 * apart]);
#pragma unroll
      for (int each = 0; each < 4; each++) four[each * apart] = fmaf(four[each * apart], -2.0f, sum);
    }
  }
#pragma unroll
  for (int stage = 2; stage < STAGES; stage++) {
    const int apart = 1 << 2 * (stage - 2);
#pragma unroll
    for (int index = 0; index < RUN; index++) {
      const float pair = values[index] + __shfl_xor_sync(~0u, values[index], apart);
      values[index] = fmaf(values[index], -2.0f, pair + __shfl_xor_sync(~0u, pair, 2 * apart));
    }
  }
}
