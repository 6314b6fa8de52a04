#include <immintrin.h>

#include "cpu/kernels/kernels.hpp"

namespace spcli::cpu::int8_avx2 {

constexpr char kName[] = "avx2";
using Vector = int32_t __attribute__((vector_size(32)));

// Integer sums have little latency to hide, and each product needs registers of its own.
constexpr int kBlockRows[] = {8, 4};
static int panel_vectors(int64_t remaining) { return remaining == 1 ? 1 : 2; }

static Vector splat(float word) { return (Vector)_mm256_set1_ps(word); }

// No code is larger than 127, so two products fit in 16 bits and nothing saturates.
template <bool Signed>
static Vector add_dots(Vector input_words, Vector weight_words, Vector sums) {
  __m256i inputs = (__m256i)input_words, weights = (__m256i)weight_words;
  if constexpr (Signed) {
    weights = _mm256_sign_epi8(weights, inputs);
    inputs = _mm256_abs_epi8(inputs);
  }
  const __m256i pairs = _mm256_maddubs_epi16(inputs, weights);
  return sums + (Vector)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

#define SPCLI_SHORT_SUMS
#include "cpu/kernels/int8_products.inl"

}  // namespace spcli::cpu::int8_avx2
