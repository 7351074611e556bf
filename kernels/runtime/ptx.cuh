// The instructions that the kernels use, by name. NVRTC comes without CUDA's headers.
#pragma once

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__

// Two 16-bit floats in one register: bf16 or fp16, as IS_BF16 says.
typedef u32 Pair;

#if IS_BF16
#define FLOAT16 "bf16"
#else
#define FLOAT16 "f16"
#endif

// Before sm_90, bf16 has no other arithmetic.
INLINE Pair multiply_add(Pair a, Pair b, Pair c) {
  Pair result;
  asm("fma.rn." FLOAT16 "x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// sm_75 cannot convert to bf16, or two numbers at once. Tests set AS_ON_SM_75 to run this on a newer card.
INLINE u32 round_to_16_bits(float value) {
#if IS_BF16
  u32 bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#else
  u16 result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(value));
  return result;
#endif
}

INLINE Pair round_to_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800 && !AS_ON_SM_75
  Pair result;
  asm("cvt.rn." FLOAT16 "x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  return result;
#else
  return round_to_16_bits(low) | round_to_16_bits(high) << 16;
#endif
}

INLINE float widen(u16 value) {
#if IS_BF16
  return __uint_as_float((u32)value << 16);
#else
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value));
  return result;
#endif
}

// (word & mask) ^ bits. Given two constants, the compiler would spend two instructions.
INLINE u32 mask_and_flip(u32 word, u32 mask, u32 bits) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
  return result;
}

// sums (16 x 8) += a (16 x 16) b (16 x 8), across a warp.
INLINE void tensor_core_multiply(float (&sums)[4], Pair a0, Pair a1, Pair a2, Pair a3, Pair b0, Pair b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." FLOAT16 "." FLOAT16 ".f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// sums (16 x 8) += a (16 x 32) b (32 x 8), across a warp.
INLINE void tensor_core_multiply_int8(int (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Four matrices of 8 rows of 16 bytes, from shared memory, as the tensor cores take them. Each lane names one row.
INLINE void load_matrices(u32 (&words)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row_address)
               : "memory");
}

INLINE char* shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// 16 bytes from global to shared memory, past the registers and L1.
INLINE void copy_async(void* target, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(target)), "l"(source) : "memory");
}

// With no branch, which would keep the compiler from placing it between products. L2 fetches the next chunks too.
INLINE void copy_async_if(bool is_wanted, void* target, const void* source) {
  asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0; @wanted cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }"
               ::"r"(shared_address(target)), "l"(source), "r"((u32)is_wanted) : "memory");
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int STILL_PENDING>
INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(STILL_PENDING) : "memory");
}

// Barrier 0 is __syncthreads'.
template <int THREADS>
INLINE void meet_at(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

INLINE void prefetch_to_l2(const void* source) { asm volatile("prefetch.global.L2 [%0];" ::"l"(source)); }

// From sm_90 a kernel may start while the one before it still runs. It must touch no memory until this returns.
INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

#if __CUDA_ARCH__ >= 900
INLINE void meet_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

INLINE void meet_cluster_without_fence() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// Reads the same place in the shared memory of another block of the cluster.
INLINE float4 load_from_block(const float4* local, int block) {
  u32 remote;
  float4 value;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(shared_address(local)), "r"(block));
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
               : "r"(remote)
               : "memory");
  return value;
}
#endif
