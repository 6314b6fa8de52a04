// A word of two bf16 values stands in for one float, and a dot product for a multiply-add.
#include <immintrin.h>

#include "cpu/kernels/kernels.hpp"

namespace spcli::cpu::bf16_dots {

using Vector = __m512;

#include "cpu/kernels/wide_blocks.inl"

static Vector splat(float word) { return _mm512_set1_ps(word); }
static Vector fused_multiply_add(Vector a, Vector b, Vector sums) {
  return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}

#include "cpu/kernels/bf16_dots.inl"

}  // namespace spcli::cpu::bf16_dots
