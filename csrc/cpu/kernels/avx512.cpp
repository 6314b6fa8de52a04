#include <immintrin.h>

#include "cpu/kernels/kernels.hpp"

namespace spcli::cpu::avx512 {

constexpr char kName[] = "avx512";
using Vector = __m512;

#include "cpu/kernels/wide_blocks.inl"

static Vector splat(float value) { return _mm512_set1_ps(value); }
static Vector fused_multiply_add(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }

#define SPCLI_SKIP_ZEROS
static Mask nonzero_lanes(Vector value) { return _mm512_cmp_ps_mask(value, Vector{}, _CMP_NEQ_UQ); }

#define SPCLI_MASKED_LANES
static Vector load_first(const float* from, int64_t count) {
  return _mm512_maskz_loadu_ps((1 << count) - 1, from);
}
static void store_first(float* to, Vector value, int64_t count) {
  _mm512_mask_storeu_ps(to, (1 << count) - 1, value);
}

#define SPCLI_CODE_LANES
constexpr __mmask16 kAll = 0xffff;  // Without a mask, GCC 12 warns about its own header.
static Vector load_codes(const int8_t* from) {
  const __m128i codes = _mm_loadu_si128((const __m128i*)from);
  return _mm512_maskz_cvtepi32_ps(kAll, _mm512_maskz_cvtepi8_epi32(kAll, codes));
}
static void store_nearest_codes(int8_t* to, Vector steps) {
  const __m512i codes = _mm512_maskz_cvtps_epi32(kAll, steps);
  _mm_storeu_si128((__m128i*)to, _mm512_maskz_cvtepi32_epi8(kAll, codes));
}

#define SPCLI_VECTOR_SEARCH
#include "cpu/kernels/avx512_search.inl"
// This uses everything above.
#include "cpu/kernels/kernels.inl"

}  // namespace spcli::cpu::avx512
