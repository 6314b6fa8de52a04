#include <immintrin.h>

#include "cpu/kernels/kernels.hpp"

namespace spcli::cpu::avx2 {

constexpr char kName[] = "avx2";
using Vector = __m256;

// 16 registers: at most 12 sums, beside the weights and one input.
constexpr int kBlockRows[] = {8, 6, 4};
static int panel_vectors(int64_t remaining) { return remaining <= 3 ? remaining : 2; }

static Vector splat(float value) { return _mm256_set1_ps(value); }
static Vector fused_multiply_add(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }

#define SPCLI_SKIP_ZEROS
constexpr int kSkippingRows[] = {8, 4, 3, 2, 2, 1, 1, 1, 1, 1, 1, 1};
static Mask nonzero_lanes(Vector value) {
  return _mm256_movemask_ps(_mm256_cmp_ps(value, Vector{}, _CMP_NEQ_UQ));
}

#define SPCLI_CODE_LANES
static Vector load_codes(const int8_t* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
}
static void store_nearest_codes(int8_t* to, Vector steps) {
  const __m256i codes = _mm256_cvtps_epi32(steps);
  const __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128(codes), _mm256_extracti128_si256(codes, 1));
  _mm_storeu_si64(to, _mm_packs_epi16(halves, halves));
}

#include "cpu/kernels/kernels.inl"

}  // namespace spcli::cpu::avx2
