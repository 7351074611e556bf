// Packed weights to a dense matrix, in one pass. Each warp takes SPAN inputs of one strip.
#include "tiles.cuh"

constexpr int SPAN = 128;
constexpr int SPAN_TILES = SPAN / TILE_INPUTS;

struct Arguments {
  const uint4* codes;
  const u32* scales;
  u16* weights;
  int strips, inputs;
};

extern "C" __global__ void decode(const Arguments arguments) {
  const int lane = threadIdx.x % 32, inputs = arguments.inputs, spans = inputs / SPAN;
  const u32 warp = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  const int strip = warp / spans, first_input = warp % spans * SPAN;
  wait_for_previous_kernel();
  if (strip >= arguments.strips) return;

  // Every load is issued before the first store, which might alias them.
  uint4 codes[SPAN_TILES];
  u32 scales[SPAN / RUN];
  const u32* strip_scales = arguments.scales + (u64)strip * groups_in(inputs) * (STRIP / 2) + lane / 4;
#pragma unroll
  for (int tile = 0; tile < SPAN_TILES; ++tile) codes[tile] = arguments.codes[((u64)warp * SPAN_TILES + tile) * 32 + lane];
#pragma unroll
  for (int run = 0; run < SPAN / RUN; ++run) {
    scales[run] = strip_scales[(group_of(first_input) + group_of(run * RUN)) * (STRIP / 2)];
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    u16* row = arguments.weights + (u64)(strip * STRIP + half * 8 + lane / 4) * inputs + first_input + lane % 4 * 8;
#pragma unroll
    for (int run = 0; run < SPAN / RUN; ++run) {
      Pair scale = scale_for(scales[run], half);
      *(uint4*)(row + run * RUN) = decode_eight(codes[run / TILE_RUNS], run % TILE_RUNS, half, scale);
    }
  }
}
