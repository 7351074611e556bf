// y = x W' + bias for few rows, with W decoded in registers.
//
// W is the tensor cores' first operand and x their second, so that up to eight rows cost one instruction a tile.
// A block makes ROWS x OUTPUTS of y. Its warps form TEAMS, each with its own share of the inputs and its own pipeline
// of STAGES steps of DEPTH inputs. A team's WARPS share x, and take STRIPS strips of W each.
// gridDim.x blocks share the inputs further. Shares are summed in a fixed order, with no atomics.
// With IN_GROUPS, Hopper's warps multiply four together, which nearly doubles its rate. Other cards have no such need.
#include "tiles.cuh"
#if IN_GROUPS
#include "warp_groups.cuh"
static_assert(DEPTH == 64 && STRIPS == 1 && WARPS % 4 == 0 && ROWS % 8 == 0 && STAGES >= 3, "");
#endif

constexpr int TEAM_THREADS = 32 * WARPS, THREADS = TEAMS * TEAM_THREADS;
constexpr int OUTPUTS = WARPS * STRIPS * STRIP;
constexpr int ROW_TILES = (ROWS + 7) / 8;
constexpr int STEP_TILES = DEPTH / TILE_INPUTS;
constexpr int STEP_GROUPS = GROUP && GROUP < DEPTH ? DEPTH / (GROUP ? GROUP : 1) : 1;
constexpr int ROW_CHUNKS = DEPTH / 8;  // A chunk is 16 bytes.
constexpr int SUM_STRIDE = OUTPUTS + 4;  // Spreads a warp's sums over all banks.
constexpr int QUADS = OUTPUTS / 4;
constexpr int MOST_SPLITS = 8;
constexpr int STEPS_AHEAD = STAGES - 1 - IN_GROUPS;  // A group may still be reading the step before.
static_assert(TEAM_THREADS / ROW_CHUNKS % 2 == 0, "A thread copies only even rows of x, or only odd ones.");
static_assert(THREADS % QUADS == 0, "A thread keeps the same four outputs in every row.");

struct Arguments {
  const u16* x;
  const char* codes;
  const char* scales;
  const u16* bias;
  u16* y;
  float* shares;  // [split][row][padded output], where blocks cannot read each other's shared memory.
  const int* live_rows;
  int rows, outputs, inputs, splits;
  int steps_each, longer_teams;  // The first `longer_teams` teams take one step more.
};

struct __align__(IN_GROUPS ? 1024 : 16) Stage {
  uint4 x[ROWS][ROW_CHUNKS];
  uint4 codes[WARPS][STRIPS][STEP_TILES][32];
  u32 scales[WARPS][STRIPS][STEP_GROUPS][STRIP / 2];
};

typedef float Sums[STRIPS][ROW_TILES][4];
typedef float TeamSums[ROWS][SUM_STRIDE];
static_assert(SHARED_BYTES >= TEAMS * STAGES * sizeof(Stage) && SHARED_BYTES >= TEAMS * sizeof(TeamSums), "");

// Eight lanes load at once, 64 bytes from each of two rows. This puts those on different banks.
INLINE int swizzled(int row, int chunk) { return chunk ^ (IN_GROUPS ? row % 8 : row % 2 * 4); }

// In a group, each lane reads its three neighbours' codes too. This puts every fourth lane's on different banks.
INLINE int place_of_codes(int lane) { return IN_GROUPS ? lane ^ lane / 8 : lane; }

INLINE int strips_of(const Arguments& arguments) { return (arguments.outputs + STRIP - 1) / STRIP; }

INLINE int live_rows_of(const Arguments& arguments) {
  return arguments.live_rows ? min(max(*arguments.live_rows, 0), arguments.rows) : arguments.rows;
}

// One warp's way through its team's share of the inputs.
struct Pipeline {
  u32 lane, warp, team;
  int first_step, steps;
  bool is_shorter;  // Than another team of the block.
  const char* codes[STRIPS];
  const char* scales;

  INLINE Pipeline(const Arguments& arguments, int first_output)
      : lane(threadIdx.x % 32), warp(threadIdx.x / 32 % WARPS), team(TEAMS > 1 ? threadIdx.x / TEAM_THREADS : 0) {
    const int share = blockIdx.x * TEAMS + team;
    first_step = share * arguments.steps_each + min(share, arguments.longer_teams);
    steps = arguments.steps_each + (share < arguments.longer_teams);
    is_shorter = share >= arguments.longer_teams && blockIdx.x * TEAMS < arguments.longer_teams;
    // A strip past the end repeats the last one, and is never stored.
    const int first_strip = first_output / STRIP + warp * STRIPS, last_strip = strips_of(arguments) - 1;
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
      u64 tile = (u64)min(first_strip + strip, last_strip) * (arguments.inputs / TILE_INPUTS) + first_step * STEP_TILES;
      codes[strip] = arguments.codes + tile * TILE_BYTES;
    }
    const u64 scale_strip = min(first_strip + (int)lane / (2 * STEP_GROUPS), last_strip);
    scales = arguments.scales + scale_strip * groups_in(arguments.inputs) * SCALE_BYTES + lane % (2 * STEP_GROUPS) * 16;
  }

  // L2 stays coherent, so this is safe even if the kernel before is still writing the weights.
  INLINE void prefetch() const {
    const int bytes = min(steps, STAGES) * STEP_TILES * TILE_BYTES;
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
#pragma unroll
      for (int offset = 0; offset < STAGES * STEP_TILES * TILE_BYTES; offset += 32 * 128) {
        if (offset + lane * 128 < bytes) prefetch_to_l2(codes[strip] + offset + lane * 128);
      }
    }
    if (lane < 2 * STRIPS * STEP_GROUPS && steps) prefetch_to_l2(scales + group_of(first_step * DEPTH) * SCALE_BYTES);
  }

  INLINE void fetch(Stage& stage, u32 step, const u16* x, int rows, u32 inputs) const {
    if (step < steps) {
      const u32 first_input = (first_step + step) * DEPTH;
#pragma unroll
      for (int tile = 0; tile < STRIPS * STEP_TILES; ++tile) {
        const char* source = codes[tile / STEP_TILES] + (step * STEP_TILES * TILE_BYTES + lane * 16);
        uint4* target = stage.codes[warp][tile / STEP_TILES][tile % STEP_TILES] + place_of_codes(lane);
        copy_async(target, source + tile % STEP_TILES * TILE_BYTES);
      }
      if (lane < 2 * STRIPS * STEP_GROUPS) {
        copy_async((uint4*)stage.scales[warp] + lane, scales + group_of(first_input) * SCALE_BYTES);
      }
      // A row that is not copied holds junk, which reaches only that row's sums.
      constexpr int PASS_ROWS = TEAM_THREADS / ROW_CHUNKS;
      const int chunk = threadIdx.x % ROW_CHUNKS, row = threadIdx.x % TEAM_THREADS / ROW_CHUNKS;
      uint4* target = &stage.x[0][0] + row * ROW_CHUNKS + swizzled(row, chunk);
      x += row * inputs + chunk * 8 + first_input;
#pragma unroll
      for (int below = 0; below < ROWS; below += PASS_ROWS, x += PASS_ROWS * inputs) {
        if (below < rows - row) copy_async(target + below * ROW_CHUNKS, x);
      }
    }
    commit_copies();
  }

#if IN_GROUPS
  // The group reads x in its true order, so a lane needs one pair from each of four lanes' eight weights.
  // A run is decoded while the one before it is multiplied.
  INLINE void multiply(const Stage& stage, Sums& sums) const {
    const int pair = lane % 4;
#pragma unroll
    for (int input = 0; input < DEPTH; input += RUN) {
      const u32 both_scales = stage.scales[warp][0][group_of(input)][lane / 4];
      u32 words[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint4& codes = stage.codes[warp][0][input / TILE_INPUTS][place_of_codes(lane / 4 * 4 + i / 2)];
        words[i] = ((const u32*)&codes)[word_of(input % TILE_INPUTS / RUN, i % 2, pair)];
      }
      wait_for_group_products<1>();
      Pair weights[2][4];
#pragma unroll
      for (int i = 0; i < 8; ++i) weights[i / 4][i % 4] = decode_pair(words[i], pair, scale_for(both_scales, i % 2));
#pragma unroll
      for (int i = 0; i < 8; ++i) asm volatile("" : "+r"(weights[i / 4][i % 4]));  // All are ready before the fence.
      show_registers_to_group();
#pragma unroll
      for (int i = 0; i < 2; ++i) start_group_product(sums[0], weights[i], describe_rows(stage.x, input / 8 + 2 * i));
      commit_group_products();
    }
  }
#else
  // Any order of the inputs gives the same sum. In this one a lane's eight are neighbours, and are one load of x.
  INLINE void multiply(const Stage& stage, Sums& sums) const {
#pragma unroll
    for (int tile = 0; tile < STEP_TILES; ++tile) {
      uint4 packed[STRIPS];
#pragma unroll
      for (int strip = 0; strip < STRIPS; ++strip) packed[strip] = stage.codes[warp][strip][tile][lane];
#pragma unroll
      for (int run = 0; run < TILE_RUNS; ++run) {
        const int input = tile * TILE_INPUTS + run * RUN;
        uint4 x[ROW_TILES];
#pragma unroll
        for (int row_tile = 0; row_tile < ROW_TILES; ++row_tile) {
          const int row = (row_tile * 8 + lane / 4) % ROWS;
          x[row_tile] = stage.x[row][swizzled(row, input / 8 + lane % 4)];
        }
#pragma unroll
        for (int strip = 0; strip < STRIPS; ++strip) {
          const u32 both_scales = stage.scales[warp][strip][group_of(input)][lane / 4];
          const uint4 upper = decode_eight(packed[strip], run, 0, scale_for(both_scales, 0));
          const uint4 lower = decode_eight(packed[strip], run, 1, scale_for(both_scales, 1));
#pragma unroll
          for (int i = 0; i < ROW_TILES; ++i) {
            tensor_core_multiply(sums[strip][i], upper.x, lower.x, upper.y, lower.y, x[i].x, x[i].y);
          }
#pragma unroll
          for (int i = 0; i < ROW_TILES; ++i) {
            tensor_core_multiply(sums[strip][i], upper.z, lower.z, upper.w, lower.w, x[i].z, x[i].w);
          }
        }
      }
    }
  }
#endif

  INLINE void run(const u16* x, int rows, int inputs, Sums& sums) const {
    Stage* stages = (Stage*)shared_memory() + team * STAGES;
#pragma unroll
    for (int step = 0; step < STEPS_AHEAD; ++step) fetch(stages[step], step, x, rows, inputs);
#if IN_GROUPS
    hold(sums[0]);
#pragma unroll 1
#endif
    for (int step = 0, oldest = 0, vacant = STEPS_AHEAD; step < steps; ++step) {
      wait_for_copies<STEPS_AHEAD - 1>();
#if IN_GROUPS
      show_copies_to_group();
#endif
      if (WARPS == 1) __syncwarp(); else meet_at<TEAM_THREADS>(1 + team);
      fetch(stages[vacant], step + STEPS_AHEAD, x, rows, inputs);
      multiply(stages[oldest], sums);
      vacant = IN_GROUPS ? (vacant == STAGES - 1 ? 0 : vacant + 1) : oldest;
      oldest = oldest == STAGES - 1 ? 0 : oldest + 1;
    }
#if IN_GROUPS
    wait_for_group_products<0>();
    hold(sums[0]);
#endif
    // racecheck loses track of a block whose teams pass unequal numbers of barriers. This costs about 1%.
    if (WARPS > 1 && is_shorter) meet_at<TEAM_THREADS>(1 + team);
  }

  INLINE void publish(const Sums& sums, TeamSums* team_sums) const {
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
#pragma unroll
      for (int i = 0; i < ROW_TILES * 4; ++i) {
        const int row = i / 4 * 8 + lane % 4 * 2 + i % 2;
        const int output = (warp * STRIPS + strip) * STRIP + i % 4 / 2 * 8 + lane / 4;
        if (row < ROWS) team_sums[team][row][output] = sums[strip][i / 4][i % 4];
      }
    }
  }
};

INLINE void add(float4& total, const float4& part) {
  total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
}

// Four neighbouring outputs. Their bias is loaded early, so that the end does not wait for it.
struct Quad {
  int first;
  u16 bias[4];

  INLINE Quad(const Arguments& arguments, int first_output) : first(first_output) {
#pragma unroll
    for (int i = 0; i < 4; ++i) bias[i] = arguments.bias && first + i < arguments.outputs ? arguments.bias[first + i] : 0;
  }

  INLINE void store(const Arguments& arguments, int row, const float4& total, bool is_live) const {
    const Pair low = is_live ? round_to_pair(total.x + widen(bias[0]), total.y + widen(bias[1])) : 0;
    const Pair high = is_live ? round_to_pair(total.z + widen(bias[2]), total.w + widen(bias[3])) : 0;
    u16* target = arguments.y + (u64)row * arguments.outputs + first;
    if (arguments.outputs % 4 == 0) {
      if (first < arguments.outputs) *(uint2*)target = make_uint2(low, high);
      return;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i < arguments.outputs) target[i] = (i < 2 ? low : high) >> (i % 2 * 16);
    }
  }

  INLINE float4* share(const Arguments& arguments, int split, int row) const {
    return (float4*)(arguments.shares + ((u64)split * arguments.rows + row) * (strips_of(arguments) * STRIP) + first);
  }
};

INLINE void sum_and_store(const Arguments& arguments, const Quad& quad, int first_row, int live_rows) {
  TeamSums* team_sums = (TeamSums*)shared_memory();
  const int rows = min(ROWS, arguments.rows - first_row), column = threadIdx.x % QUADS * 4;
  for (int row = threadIdx.x / QUADS; row < rows; row += THREADS / QUADS) {
    float4 total = (float4&)team_sums[0][row][column];
#pragma unroll
    for (int team = 1; team < TEAMS; ++team) add(total, (float4&)team_sums[team][row][column]);
    if (gridDim.x == 1) {
      quad.store(arguments, first_row + row, total, row < live_rows);
    } else if (!arguments.shares) {
      (float4&)team_sums[0][row][column] = total;
    } else if (quad.first < arguments.outputs) {
      *quad.share(arguments, blockIdx.x, first_row + row) = total;
    }
  }
#if __CUDA_ARCH__ >= 900
  if (gridDim.x == 1 || arguments.shares) return;
  meet_cluster();
  for (int row = blockIdx.x + threadIdx.x / QUADS * gridDim.x; row < rows; row += THREADS / QUADS * gridDim.x) {
    float4 parts[MOST_SPLITS];
#pragma unroll
    for (int split = 0; split < MOST_SPLITS; ++split) {
      if (split < gridDim.x) parts[split] = load_from_block((float4*)&team_sums[0][row][column], split);
    }
#pragma unroll
    for (int split = 1; split < MOST_SPLITS; ++split) {
      if (split < gridDim.x) add(parts[0], parts[split]);
    }
    quad.store(arguments, first_row + row, parts[0], row < live_rows);
  }
  meet_cluster_without_fence();  // A block's shared memory must outlast its readers.
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS) fused(const Arguments arguments) {
  let_next_kernel_start();
  // LOOPS is set where there are fewer blocks than parts of y. Elsewhere the loops would only cost registers.
  for (int first_output = blockIdx.z * OUTPUTS; first_output < arguments.outputs; first_output += gridDim.z * OUTPUTS) {
    const Pipeline pipeline(arguments, first_output);
#if __CUDA_ARCH__ >= 900
    pipeline.prefetch();
#endif
    wait_for_previous_kernel();
    const Quad quad(arguments, first_output + threadIdx.x % QUADS * 4);
    for (int first_row = blockIdx.y * ROWS; first_row < arguments.rows; first_row += gridDim.y * ROWS) {
      const int live_rows = min(ROWS, live_rows_of(arguments) - first_row);
      Sums sums = {};
      if (live_rows > 0) pipeline.run(arguments.x + (u64)first_row * arguments.inputs, live_rows, arguments.inputs, sums);
      __syncthreads();  // The sums take the stages' place.
      pipeline.publish(sums, (TeamSums*)shared_memory());
      __syncthreads();
      sum_and_store(arguments, quad, first_row, live_rows);
      if (!LOOPS) return;
      __syncthreads();
    }
    if (!LOOPS) return;
  }
}

// The sum that a cluster makes, in the same order, for cards that have none.
extern "C" __global__ void sum_shares(const Arguments arguments) {
  const int row = blockIdx.y;
  const Quad quad(arguments, (blockIdx.x * blockDim.x + threadIdx.x) * 4);
  if (quad.first >= arguments.outputs) return;
  float4 total = *quad.share(arguments, 0, row);
  for (int split = 1; split < arguments.splits; ++split) add(total, *quad.share(arguments, split, row));
  quad.store(arguments, row, total, row < live_rows_of(arguments));
}
