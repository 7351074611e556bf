// target += round(strength * (up @ down)), with the product summed in float32, one rank after the other, as cuBLAS
// sums it. Tensor cores add in another order, so this runs on the ordinary ones. The product never reaches memory.
#include "ptx.cuh"

#if TARGET_BYTES == 4
typedef float4 Four;
#else
typedef uint2 Four;
#endif

struct Arguments {
  Four* target;
  const float* up;
  const float* down;
  int rows, columns, rank;  // The columns are a multiple of 4.
  float strength;
};

// A block has a tile of 128 x 128, and a thread 4 x 4 in each quarter of that.
constexpr int TILE = 128, HALF_TILE = 64, THREADS = 256, RANKS = 32;
// Threads that transpose `up` then write to different banks.
constexpr int PADDED = TILE + 4;

INLINE float4 add(float4 weights, const float* sums, float strength) {
  return make_float4(__fadd_rn(weights.x, __fmul_rn(strength, sums[0])), __fadd_rn(weights.y, __fmul_rn(strength, sums[1])),
                     __fadd_rn(weights.z, __fmul_rn(strength, sums[2])), __fadd_rn(weights.w, __fmul_rn(strength, sums[3])));
}

INLINE Pair add(Pair weights, float low, float high) {
  Pair change = round_to_pair(low, high);
  return round_to_pair(widen(weights) + widen(change), widen(weights >> 16) + widen(change >> 16));
}

INLINE uint2 add(uint2 weights, const float* sums, float strength) {
  return make_uint2(add(weights.x, strength * sums[0], strength * sums[1]),
                    add(weights.y, strength * sums[2], strength * sums[3]));
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) add_in_float32(const Arguments arguments) {
  __shared__ __align__(16) float ups[RANKS][PADDED], downs[RANKS][TILE];
  const int thread = threadIdx.x, first_row = blockIdx.y * TILE, first_column = blockIdx.x * TILE;
  const int rows = arguments.rows, columns = arguments.columns, rank = arguments.rank;
  // A warp is 4 x 8 threads, so each of its reads from shared memory is one transaction.
  const int row = (thread / 64 * 4 + thread % 32 / 8) * 4, column = (thread / 32 % 2 * 8 + thread % 8) * 4;
  float sums[8][8] = {};

  for (int first = 0; first < rank; first += RANKS) {
    __syncthreads();
#pragma unroll
    for (int turn = 0; turn < RANKS * TILE / THREADS; turn++) {
      int k = thread % 8 + turn % 4 * 8, at = thread / 8 + turn / 4 * 32;
      bool is_inside = first_row + at < rows && first + k < rank;
      ups[k][at] = is_inside ? __ldg(arguments.up + (first_row + at) * rank + first + k) : 0.0f;
    }
#pragma unroll
    for (int turn = 0; turn < RANKS * TILE / 4 / THREADS; turn++) {
      int k = thread / 32 + turn * 8, at = thread % 32 * 4;
      bool is_inside = first_column + at < columns && first + k < rank;
      const float* source = arguments.down + (first + k) * columns + first_column + at;
      *(float4*)&downs[k][at] = is_inside ? __ldg((const float4*)source) : make_float4(0, 0, 0, 0);
    }
    __syncthreads();
    const int ranks = min(RANKS, rank - first);
#pragma unroll 1
    for (int eight = 0; eight < ranks; eight += 8) {
#pragma unroll
      for (int k = eight; k < eight + 8; k++) {
        __align__(16) float left[8], right[8];
#pragma unroll
        for (int half = 0; half < 2; half++) {
          *(float4*)&left[4 * half] = *(const float4*)&ups[k][row + half * HALF_TILE];
          *(float4*)&right[4 * half] = *(const float4*)&downs[k][column + half * HALF_TILE];
        }
#pragma unroll
        for (int i = 0; i < 8; i++) {
#pragma unroll
          for (int j = 0; j < 8; j++) sums[i][j] = fmaf(left[i], right[j], sums[i][j]);
        }
      }
    }
  }

  // Half of the rows at a time, with their loads in flight together.
#pragma unroll
  for (int upper = 0; upper < 2; upper++) {
    const int top = first_row + row + upper * HALF_TILE, left = first_column + column;
    Four* corner = arguments.target + ((u64)top * columns + left) / 4;
    Four weights[4][2];
#pragma unroll
    for (int i = 0; i < 8; i++) {
      if (top + i / 2 < rows && left + i % 2 * HALF_TILE < columns) {
        weights[i / 2][i % 2] = corner[i / 2 * (columns / 4) + i % 2 * (HALF_TILE / 4)];
      }
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
      if (top + i / 2 < rows && left + i % 2 * HALF_TILE < columns) {
        const float* own = &sums[4 * upper + i / 2][i % 2 * 4];
        corner[i / 2 * (columns / 4) + i % 2 * (HALF_TILE / 4)] = add(weights[i / 2][i % 2], own, arguments.strength);
      }
    }
  }
}
