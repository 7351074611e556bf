// Hopper's product by four warps together, which reads x from shared memory by itself and runs beside the decoding.
// Its size is part of the instruction's text, so the launcher spells out GROUP_SHAPE, SUM_NAMES and SUM_OPERANDS.
#pragma once
#include "ptx.cuh"

// Rows of 128 bytes whose chunks are swizzled by row, in sets of eight rows that start at multiples of 1,024.
INLINE u64 describe_rows(const void* rows, int first_chunk) {
  constexpr u64 SWIZZLE_128 = 1ull << 62, SETS_APART = (1024ull >> 4) << 32;
  constexpr u32 UNUSED_STRIDE = 1 << 16, WITHIN_BLOCK = 0x3ffff;  // In a cluster, the bits above name the block.
  return SWIZZLE_128 | SETS_APART | ((shared_address(rows) & WITHIN_BLOCK) / 16 + UNUSED_STRIDE + first_chunk);
}

// The product reads shared memory by another path than the copies wrote it.
INLINE void show_copies_to_group() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void show_registers_to_group() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

INLINE void commit_group_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int STILL_PENDING>
INLINE void wait_for_group_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_PENDING) : "memory");
}

// sums (64 x ROWS) += weights (64 x 16) x' (16 x ROWS). Each warp has 16 outputs, laid out as for a product of its own.
INLINE void start_group_product(float (&sums)[ROWS / 8][4], const Pair (&weights)[4], u64 x) {
  asm volatile("wgmma.mma_async.sync.aligned." GROUP_SHAPE ".f32." FLOAT16 "." FLOAT16 " " SUM_NAMES ", 1, 1, 1, 0;"
               : SUM_OPERANDS
               : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(x));
}

// Keeps the compiler from moving a use of the sums across the wait for them.
INLINE void hold(float (&sums)[ROWS / 8][4]) { asm volatile("" : SUM_OPERANDS::"memory"); }
