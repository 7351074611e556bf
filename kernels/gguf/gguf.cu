// Decodes a whole tensor.
// In each step a thread writes 16 bytes and its warp 512 in a row. Most of the traffic is those writes.
#include "gguf_blocks.cuh"

struct Arguments {
  const u8* blocks;
  uint4* target;
  u64 count;
};

constexpr int WARP_VALUES = 32 * VALUES * STEPS;
static_assert(WARP_VALUES % BLOCK_VALUES == 0, "A warp must start at a block.");

extern "C" __global__ void __launch_bounds__(32 * WARPS) decode_blocks(const Arguments arguments) {
  u32 lane = threadIdx.x % 32;
  u64 warp = (u64)blockIdx.x * WARPS + threadIdx.x / 32, first = warp * WARP_VALUES;
  const u8* blocks = arguments.blocks + warp * (WARP_VALUES / BLOCK_VALUES * BLOCK_BYTES);
  uint4* target = arguments.target + warp * (32 * STEPS) + lane;
  if (first + WARP_VALUES <= arguments.count) {
    // No store comes between the loads, so that they are all in flight together.
    uint4 decoded[STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; step++) decoded[step] = decode_values(blocks, (32 * step + lane) * VALUES);
#pragma unroll
    for (int step = 0; step < STEPS; step++) target[32 * step] = decoded[step];
    return;
  }
#pragma unroll 1
  for (u32 step = 0; first + (32 * step + lane) * VALUES < arguments.count; step++) {
    target[32 * step] = decode_values(blocks, (32 * step + lane) * VALUES);
  }
}
