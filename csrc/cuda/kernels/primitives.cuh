// The GPU's intrinsics. The tests' emulator replaces this file, so the tests also run the compiled
// PTX in an interpreter.
#pragma once

#include "common/numerics.hpp"

namespace spcli::cuda {

// The block's shared memory for one array. `Name` distinguishes arrays of the same type.
template <class Name, class T>
__device__ T& shared() {
  __shared__ __align__(16) T storage;
  return storage;
}

// Two values rounded to nearest, the first in the low half. The host refuses bf16 before sm_80.
template <Precision Type>
__device__ uint32_t pack_pair(float first, float second) {
  uint32_t bits = 0;
#if __CUDA_ARCH__ >= 800
  if constexpr (Type == Precision::kFp16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  }
#else
  if constexpr (Type != Precision::kFp16) __trap();
  uint16_t low, high;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(low) : "f"(first));
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(high) : "f"(second));
  bits = uint32_t{high} << 16 | low;
#endif
  return bits;
}

// The greater of the two, or NaN if the value is.
__device__ inline float at_least(float value, float floor) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(floor));
  return value;
#else
  return value < floor ? floor : value;
#endif
}

// How many steps' operands a convolution holds in shared memory. Before sm_80 a copy is done when
// it returns, so a third would only cost room.
#if __CUDA_ARCH__ >= 800
constexpr int kBuffers = 3;
#else
constexpr int kBuffers = 2;
#endif

// Starts to copy 16 bytes to shared memory, or to zero them, with no read, unless `present`.
__device__ inline void start_copy(uint4* to, const uint4* from, bool present) {
#if __CUDA_ARCH__ >= 800
  const uint32_t address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(address), "l"(__cvta_generic_to_global(from)), "r"(present ? 16 : 0)
               : "memory");
#else
  *to = present ? *from : uint4{};
#endif
}

// Closes the group of the copies that this thread has started since the last group.
__device__ inline void close_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but this thread's latest `Pending` groups.
template <int Pending>
__device__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

// Loads four 8x8 matrices of 16-bit values over a warp. Lane l names line l % 8 of matrix l / 8,
// and gets pair l % 4 of line l / 4 of each.
__device__ inline void load_fragments(uint32_t (&fragments)[4], const uint4* line) {
  const uint32_t address = __cvta_generic_to_shared(line);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
               : "r"(address)
               : "memory");
}

// The same, but lane l gets value l / 4 of lines 2 * (l % 4) and the next.
__device__ inline void load_transposed_fragments(uint32_t (&fragments)[4], const uint4* line) {
  const uint32_t address = __cvta_generic_to_shared(line);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
               : "r"(address)
               : "memory");
}

// sums[16][8] += a[16][16] * b[16][8] over a warp, in float32. With g = lane / 4 and t = lane % 4,
// each register holds two neighbours, from:
//   a: (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8)    b: (2t, g), (2t + 8, g)
// and the sums are (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1).
template <Precision Type>
__device__ void multiply_fragments(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0,
                                   uint32_t b1) {
#if __CUDA_ARCH__ >= 800
#define SPCLI_MMA(type)                                                               \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (Type == Precision::kFp16) {
    SPCLI_MMA("f16");
  } else {
    SPCLI_MMA("bf16");
  }
#undef SPCLI_MMA
#else
  // sm_75 takes eight channels at a time, and has no bf16. The host refuses that beforehand.
  if constexpr (Type != Precision::kFp16) __trap();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
  }
#endif
}

// sums[16][8] += a[16][32] * b[32][8] over a warp, exactly. Each register holds four codes, from:
//   a: (g, 4t), (g + 8, 4t), (g, 4t + 16), (g + 8, 4t + 16)    b: (4t, g), (4t + 16, g)
// Those are the same bytes as above, and the sums lie as above.
template <Precision Type>
__device__ void multiply_fragments(int32_t (&sums)[4], const uint32_t (&a)[4], uint32_t b0,
                                   uint32_t b1) {
  static_assert(Type == Precision::kInt8);
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
  // sm_75 takes one register of `a` at a time: eight lines of sixteen channels.
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+r"(sums[i % 2 * 2]), "+r"(sums[i % 2 * 2 + 1])
                 : "r"(a[i]), "r"(i < 2 ? b0 : b1));
  }
#endif
}

}  // namespace spcli::cuda
