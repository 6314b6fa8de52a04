#include <immintrin.h>

#include "cpu/kernels/kernels.hpp"

namespace spcli::cpu::int8_avx2 {

constexpr char kName[] = "avx2";
using Vector = __m256;

// Integer sums have little latency to hide, and each product needs registers of its own.
constexpr int kBlockRows[] = {8, 4};
static int panel_vectors(int64_t remaining) { return remaining == 1 ? 1 : 2; }

static Vector splat(float word) { return _mm256_set1_ps(word); }

// No code is larger than 127, so two products fit in 16 bits and nothing saturates.
template <bool Signed>
static Vector add_dots(Vector input_words, Vector weight_words, Vector sums) {
  __m256i inputs = _mm256_castps_si256(input_words), weights = _mm256_castps_si256(weight_words);
  if constexpr (Signed) {
    weights = _mm256_sign_epi8(weights, inputs);
    inputs = _mm256_abs_epi8(inputs);
  }
  const __m256i pairs = _mm256_maddubs_epi16(inputs, weights);
  const __m256i dots = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  return _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(sums), dots));
}

#include "cpu/kernels/int8_products.inl"

}  // namespace spcli::cpu::int8_avx2
