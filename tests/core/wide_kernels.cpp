// AVX-512's lanes and blocks in plain arithmetic, so that any processor can test their indexing.
#include "cpu/kernels/kernels.hpp"

namespace spcli::cpu::wide {

constexpr char kName[] = "wide";
using Vector = float __attribute__((vector_size(64)));

#include "cpu/kernels/wide_blocks.inl"

static Vector splat(float value) {
  Vector result;
  for (int lane = 0; lane < 16; ++lane) result[lane] = value;
  return result;
}

static Vector fused_multiply_add(Vector a, Vector b, Vector c) {
  for (int lane = 0; lane < 16; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
}

#include "cpu/kernels/kernels.inl"

}  // namespace spcli::cpu::wide
