// Scales the sums of cuBLAS's int8 product in one pass, on the cards that cannot run product.cu.
#include "scaling.cuh"

struct Arguments {
  const int4* sums;
  const float* row_scales;
  const float4* scales;
  const Four* bias;  // Or null.
  Four* target;
  u32 rows, fours;  // The second counts a row's outputs.
};

// A thread has four outputs of ROWS rows, whose loads are in flight together.
extern "C" __global__ void scale_sums(const Arguments arguments) {
  const u32 column = blockIdx.y * blockDim.x + threadIdx.x, first = blockIdx.x * ROWS;
  if (column >= arguments.fours) return;
  const Outputs outputs(arguments.scales, arguments.bias, column);
  int4 sums[ROWS];
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    sums[row] = __ldg(arguments.sums + (u64)min(first + row, arguments.rows - 1) * arguments.fours + column);
  }
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    if (first + row >= arguments.rows) return;
    const float by = __ldg(arguments.row_scales + first + row);
    arguments.target[(u64)(first + row) * arguments.fours + column] = outputs.scaled(sums[row], by);
  }
}
