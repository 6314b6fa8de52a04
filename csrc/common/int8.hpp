// int8's arithmetic, which every device must do alike. A code from -127 to 127 stands for that
// many steps. Sums of codes are exact, so only what is here is ever rounded.
#pragma once

#include "common/numerics.hpp"

namespace spcli {

constexpr float kLargestCode = 127;
constexpr int64_t kCodesInWord = 4;
constexpr int64_t kMostInt8Terms = INT32_MAX / (127 * 127);  // So that no sum overflows.

// `factor` is the number of code steps in 1.0. NaN gives the largest code.
SPCLI_ANYWHERE static inline float in_steps(float value, float factor) {
  value *= factor;
  value = value < kLargestCode ? value : kLargestCode;
  return value > -kLargestCode ? value : -kLargestCode;
}

// Ties round to even.
SPCLI_ANYWHERE static inline int8_t nearest_code(float steps) {
  return static_cast<int8_t>(to_bits(steps + 0x1.8p23f));  // The sum's lowest bit is worth 1.
}

SPCLI_ANYWHERE static inline int8_t to_code(float value, float factor) {
  return nearest_code(in_steps(value, factor));
}

SPCLI_ANYWHERE static inline float from_code(int8_t code, float step) { return code * step; }

// Converts an exact integer sum to the layer's float value. `floor` is zero for a ReLU.
SPCLI_ANYWHERE static inline float rescaled(int32_t sum, float multiplier, float bias, float scale,
                                            float shift, float residual, float floor) {
  const float value = fmaf(static_cast<float>(sum) * multiplier + bias, scale, shift) + residual;
  return value < floor ? floor : value;
}

// Rows of floats, or of codes if `scale` is not zero.
struct Int8Rows {
  float* data = nullptr;
  int64_t stride = 0;  // In floats.
  float scale = 0;     // The step of codes that are read, or the factor of those that are written.
};

struct Int8Epilogue {
  const float* terms;  // [multiplier, bias, scale, shift][channels]
  Int8Rows residual;   // Its data may be null.
  float floor;
  Int8Rows output;
  int64_t channels;
};

}  // namespace spcli
