#include <immintrin.h>

#include "cpu/kernels/kernels.hpp"

namespace spcli::cpu::int8_vnni {

constexpr char kName[] = "vnni";
using Vector = int32_t __attribute__((vector_size(64)));

#include "cpu/kernels/wide_blocks.inl"

static Vector splat(float word) { return (Vector)_mm512_set1_ps(word); }

// The instruction takes unsigned inputs, so a negative input's sign moves to its weight.
template <bool Signed>
static Vector add_dots(Vector input_words, Vector weight_words, Vector sums) {
  __m512i inputs = (__m512i)input_words, weights = (__m512i)weight_words;
  if constexpr (Signed) {
    weights = _mm512_mask_sub_epi8(weights, _mm512_movepi8_mask(inputs), __m512i{}, weights);
    inputs = _mm512_abs_epi8(inputs);
  }
  return (Vector)_mm512_dpbusd_epi32((__m512i)sums, inputs, weights);
}

#include "cpu/kernels/int8_products.inl"

}  // namespace spcli::cpu::int8_vnni
