// Gradient arithmetic that must round alike on every device. Static, as in numerics.hpp.
#pragma once

#include "common/numerics.hpp"

namespace spcli {

// A sum over rows is a float32 chain within each block of this many. Blocks are then added in
// float64, in order, so the error does not grow with the rows.
constexpr int64_t kSumBlockRows = 256;

// The gradient through a batch norm in training. Each term is a row of `channels` values.
struct NormTerms {
  const float* scale;
  const float* mean;
  const float* by_value;
  const float* constant;
};

SPCLI_ANYWHERE static inline float through_norm(const NormTerms& terms, int64_t c, float value,
                                                float gradient) {
  const float rest = fmaf(value - terms.mean[c], terms.by_value[c], terms.constant[c]);
  return canonical(fmaf(gradient, terms.scale[c], rest));
}

SPCLI_ANYWHERE static inline void through_softmax(const float* output, const float* gradient,
                                                  float* result, int64_t channels) {
  double mean = 0;
  for (int64_t c = 0; c < channels; ++c) mean += double{gradient[c]} * output[c];
  for (int64_t c = 0; c < channels; ++c) {
    result[c] = canonical(static_cast<float>((gradient[c] - mean) * output[c]));
  }
}

namespace {  // Internal linkage, for the reason given in numerics.hpp.

// What a pool's gradient needs of each window: for kMax the first row that holds the maximum, for
// kMaxFromZero the maximum's bits, and otherwise the divisor.
struct PoolNote {
  float best = 0;
  int32_t note = -1;

  SPCLI_ANYWHERE void see(Reduction reduction, int32_t row, float value) {
    if (reduction == Reduction::kMaxFromZero) {
      best = max_keeping_nan(best, value);
      note = to_bits(best);
    } else if (reduction != Reduction::kMax) {
      note = reduction == Reduction::kMean && note > 0 ? note + 1 : 1;
    } else {
      const bool wins = (note < 0) | (value > best) | ((value != value) & (best == best));
      best = wins ? value : best;
      note = wins ? row : note;
    }
  }
};

}  // namespace

SPCLI_ANYWHERE static inline double pool_share(Reduction reduction, int32_t note, int32_t row,
                                               float value, float gradient) {
  if (reduction == Reduction::kMaxFromZero) return from_bits(note) == value ? gradient : 0.0f;
  if (reduction == Reduction::kMax) return note == row ? gradient : 0.0f;
  return double{gradient} / note;
}

}  // namespace spcli
