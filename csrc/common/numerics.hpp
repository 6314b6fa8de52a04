// Scalar arithmetic that every device must do alike. Everything is static, because this header is
// also compiled with wider instruction sets, whose copies the linker must not hand to others.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>

#include "common/portable.hpp"

namespace spcli {

// kMaxFromZero is spconv's: it is never below zero, and each input that equals it gets its whole
// gradient.
enum class Reduction { kMean, kSum, kMax, kFirst, kMaxFromZero };
enum class Precision { kFp32, kFp16, kBf16, kInt8 };

constexpr uint32_t kCanonicalNan = 0x7fc00000;

SPCLI_ANYWHERE static constexpr bool is_maximum(Reduction reduction) {
  return reduction == Reduction::kMax || reduction == Reduction::kMaxFromZero;
}

SPCLI_ANYWHERE static inline uint32_t to_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

SPCLI_ANYWHERE static inline float from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// The stored form of a value: one zero and one NaN.
SPCLI_ANYWHERE static inline float canonical(float value) {
  return value == value ? value + 0.0f : from_bits(kCanonicalNan);
}

template <class T>
SPCLI_ANYWHERE static inline T max_keeping_nan(T best, T value) {
  return ((value > best) | (value != value)) ? value : best;
}

// The first of `size` ascending keys that is not below `wanted`.
template <class T>
SPCLI_ANYWHERE static inline int64_t first_not_below(const T* keys, int64_t size, T wanted) {
  int64_t low = 0;
  while (size > 0) {
    const int64_t half = size / 2;
    const bool below = keys[low + half] < wanted;
    low = below ? low + half + 1 : low;
    size = below ? size - half - 1 : half;
  }
  return low;
}

// e^x for x <= 0, which is all that the activations and softmax need.
SPCLI_ANYWHERE static inline float exp_nonpositive(float x) {
  const bool in_range = x >= -104.0f;
  const float otherwise = x == x ? 0.0f : x;
  x = in_range ? x : 0.0f;  // Choosing, and not returning early, lets loops be vectorized.
  const float rounder = 0x1.8p23f;
  const float n = fmaf(x, 0x1.715476p0f, rounder) - rounder;
  // ln 2 in two parts, of which the first times n is exact.
  const float r = fmaf(n, -0x1.7f7d1cp-20f, fmaf(n, -0x1.62e4p-1f, x));
  float series = 1.0f / 5040;
  series = fmaf(series, r, 1.0f / 720);
  series = fmaf(series, r, 1.0f / 120);
  series = fmaf(series, r, 1.0f / 24);
  series = fmaf(series, r, 1.0f / 6);
  series = fmaf(series, r, 0.5f);
  series = fmaf(series, r, 1.0f);
  series = fmaf(series, r, 1.0f);
  // 2^n may be a denormal, so it is applied in two steps.
  const float power = series * from_bits((static_cast<int>(n) + 64 + 127) << 23) * 0x1p-64f;
  return in_range ? power : otherwise;
}

SPCLI_ANYWHERE static inline void softmax_row(const float* in, float* out, int64_t channels) {
  float top = in[0];
  for (int64_t c = 1; c < channels; ++c) top = max_keeping_nan(top, in[c]);
  double total = 0;
  for (int64_t c = 0; c < channels; ++c) total += out[c] = exp_nonpositive(in[c] - top);
  for (int64_t c = 0; c < channels; ++c) out[c] = canonical(static_cast<float>(out[c] / total));
}

// Clears the low bits of the significand, rounding to nearest and ties to even.
SPCLI_ANYWHERE static inline float round_off_bits(float value, int dropped) {
  const uint32_t bits = to_bits(value);
  const uint32_t half = (1u << (dropped - 1)) - 1 + ((bits >> dropped) & 1);
  return value == value ? from_bits((bits + half) >> dropped << dropped) : value;
}

SPCLI_ANYWHERE static inline float round_to_bf16(float value) { return round_off_bits(value, 16); }

SPCLI_ANYWHERE static inline float round_to_fp16(float value) {
  const float size = fabsf(value);
  // fp16's denormals are 2^-24 apart, as floats are between 0.5 and 1.
  const float rounded = size < 0x1p-14f ? (size + 0.5f) - 0.5f : round_off_bits(size, 13);
  return copysignf(rounded > 65504.0f ? INFINITY : rounded, value);
}

}  // namespace spcli
