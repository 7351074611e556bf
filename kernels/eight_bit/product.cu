// target = (x W') * the output's scale * the row's scale + bias, for int8 codes. The int32 sums never leave registers.
// A block makes ROWS x OUTPUTS of the target, a warp 64 x 64, through a pipeline of STAGES steps of 64 inputs.
#include "scaling.cuh"

constexpr int DEPTH = 64, CHUNKS = DEPTH / 16;  // A chunk is 16 bytes.
constexpr int WARP_SIDE = 64, THREADS = 32 * (ROWS / WARP_SIDE) * (OUTPUTS / WARP_SIDE);
constexpr int PASS_ROWS = THREADS / CHUNKS, X_PASSES = ROWS / PASS_ROWS, PASSES = (ROWS + OUTPUTS) / PASS_ROWS;
constexpr int STAGE_BYTES = (ROWS + OUTPUTS) * DEPTH;  // The rows of x, and then those of W.
constexpr int BAND = 1024 / ROWS;  // Blocks that run together keep to so many rows of blocks, to share reads in L2.

struct Arguments {
  const char* x;
  const char* weight;
  const float* row_scales;
  const float4* scales;
  const Four* bias;  // Or null.
  Four* target;
  u32 rows, outputs, inputs;
};

// Eight neighbouring rows' chunks lie on different banks.
INLINE u32 offset_of(u32 row, u32 chunk) { return row * DEPTH + (chunk ^ row / 2 % 4) * 16; }

// A lane gets two outputs of each tile of eight. With W's rows in this order, four tiles give it eight neighbours.
INLINE u32 output_at(u32 place) { return place / 32 * 32 + place % 8 / 2 * 8 + place % 32 / 8 * 2 + place % 2; }

// A warp's operands for 32 inputs.
struct Fragments {
  u32 x[4][4], weight[4][4];

  INLINE void load(u32 x_address, u32 weight_address) {
#pragma unroll
    for (int tile = 0; tile < 4; ++tile) {
      load_matrices(x[tile], x_address + tile * 16 * DEPTH);
      load_matrices(weight[tile], weight_address + tile * 16 * DEPTH);
    }
  }

  template <int FIRST, int END>
  INLINE void multiply(int (&sums)[4][8][4]) const {
#pragma unroll
    for (int column = FIRST; column < END; ++column) {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const int row = column % 2 ? 3 - step : step;  // Back and forth, so that one operand stays in place.
        const u32* pair = weight[column / 2] + column % 2 * 2;
        tensor_core_multiply_int8(sums[row][column], x[row], pair[0], pair[1]);
      }
    }
  }
};

INLINE void store(const Arguments& arguments, const int (&sums)[4][8][4], u32 first_row, u32 first_output) {
  float by[8];
#pragma unroll
  for (int row = 0; row < 8; ++row) by[row] = __ldg(arguments.row_scales + min(first_row + 8 * row, arguments.rows - 1));
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const u32 column = (first_output + 32 * side) / 4;
    if (4 * column >= arguments.outputs) return;
    const Outputs outputs[] = {{arguments.scales, arguments.bias, column}, {arguments.scales, arguments.bias, column + 1}};
#pragma unroll
    for (int row = 0; row < 8; ++row) {
      struct __align__(16) { Four fours[2]; } eight;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int *low = sums[row / 2][4 * side + 2 * half] + row % 2 * 2, *high = sums[row / 2][4 * side + 2 * half + 1] + row % 2 * 2;
        eight.fours[half] = outputs[half].scaled(make_int4(low[0], low[1], high[0], high[1]), by[row]);
      }
      if (first_row + 8 * row < arguments.rows) {
        *(decltype(eight)*)(arguments.target + (u64)(first_row + 8 * row) * (arguments.outputs / 4) + column) = eight;
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 256 / THREADS) int8_product(const Arguments arguments) {
  const u32 down = (arguments.rows + ROWS - 1) / ROWS, across = (arguments.outputs + OUTPUTS - 1) / OUTPUTS;
  const u32 band = blockIdx.x / (BAND * across), within = blockIdx.x % (BAND * across), height = min(BAND, down - band * BAND);
  const u32 first_row = (band * BAND + within % height) * ROWS, first_output = within / height * OUTPUTS;

  // A row past the end repeats the last one, and is never stored.
  const char* sources[PASSES];
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass) {
    const u32 place = threadIdx.x / CHUNKS + pass * PASS_ROWS;
    const u64 row = pass < X_PASSES ? min(first_row + place, arguments.rows - 1)
                                    : min(first_output + output_at(place - ROWS), arguments.outputs - 1);
    sources[pass] = (pass < X_PASSES ? arguments.x : arguments.weight) + row * arguments.inputs + threadIdx.x % CHUNKS * 16;
  }
  char* const own = shared_memory() + offset_of(threadIdx.x / CHUNKS, threadIdx.x % CHUNKS);
  const auto fetch = [&](u32 stage, u32 input) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      copy_async_if(input < arguments.inputs, own + stage + pass * PASS_ROWS * DEPTH, sources[pass] + input);
    }
    commit_copies();
  };

  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, start = shared_address(shared_memory());
  const u32 warp_row = warp % (ROWS / WARP_SIDE) * WARP_SIDE, warp_output = warp / (ROWS / WARP_SIDE) * WARP_SIDE;
  const u32 x_at = start + offset_of(warp_row + lane % 16, lane / 16);
  const u32 weight_at = start + offset_of(ROWS + warp_output + lane / 16 * 8 + lane % 8, lane / 8 % 2);
  int sums[4][8][4] = {};
  Fragments early, late;
#pragma unroll
  for (int stage = 0; stage < STAGES - 1; ++stage) fetch(stage * STAGE_BYTES, stage * DEPTH);
  wait_for_copies<STAGES - 2>();
  __syncthreads();
  early.load(x_at, weight_at);
  // Each half of a step is loaded while the one before it is multiplied.
#pragma unroll 1
  for (u32 input = 0, stage = 0, vacant = (STAGES - 1) * STAGE_BYTES; input < arguments.inputs; input += DEPTH) {
    late.load((x_at ^ 32) + stage, (weight_at ^ 32) + stage);
    early.multiply<0, 2>(sums);
    fetch(vacant, input + (STAGES - 1) * DEPTH);
    early.multiply<2, 8>(sums);
    vacant = stage;
    stage = stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    early.load(x_at + stage, weight_at + stage);
    late.multiply<0, 8>(sums);
  }
  store(arguments, sums, first_row + warp_row + lane / 4, first_output + warp_output + lane % 4 * 8);
}
