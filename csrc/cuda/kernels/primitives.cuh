// What only a GPU can do. This is the one file of the core that the tests' emulator replaces.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/numerics.hpp"

namespace spcli::cuda {

// The block's shared memory for one array. Arrays of one type are told apart by `Name`.
template <class Name, class T>
__device__ T& shared() {
  __shared__ __align__(16) T storage;
  return storage;
}

// Two values rounded to nearest, the first in the low half.
template <Precision Type>
__device__ uint32_t pack_pair(float first, float second) {
  uint32_t bits;
  if constexpr (Type == Precision::kFp16) {
    const __half2 pair = __floats2half2_rn(first, second);
    memcpy(&bits, &pair, sizeof bits);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    memcpy(&bits, &pair, sizeof bits);
  }
  return bits;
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

}  // namespace spcli::cuda
