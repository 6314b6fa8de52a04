#include <immintrin.h>

#include "cpu/kernels/kernels.hpp"

namespace spcli::cpu::avx512 {

constexpr char kName[] = "avx512";
using Vector = __m512;

#include "cpu/kernels/wide_blocks.inl"

static Vector splat(float value) { return _mm512_set1_ps(value); }
static Vector fused_multiply_add(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }

#include "cpu/kernels/kernels.inl"

}  // namespace spcli::cpu::avx512
