#pragma once

#include "common/numerics.hpp"

namespace spcli::cuda {

// Floating-point values on the GPU, in any layout. Strides count values, and may be negative.
struct Strided {
  SPCLI_ANYWHERE float at(int64_t first, int64_t second = 0, int64_t third = 0) const {
    const int64_t index = first * strides[0] + second * strides[1] + third * strides[2];
    if (type == Precision::kFp32) return static_cast<const float*>(data)[index];
    const uint32_t bits = static_cast<const uint16_t*>(data)[index];
    if (type == Precision::kBf16) return from_bits(bits << 16);
    const float moved = from_bits(bits >> 15 << 31 | (bits & 0x7fff) << 13);
    const bool is_finite = (bits & 0x7c00) != 0x7c00;
    // The factor corrects the exponent's bias, of denormals too.
    return is_finite ? moved * 0x1p112f : from_bits(to_bits(moved) | 0x7f800000);
  }

  const void* data = nullptr;  // Null for a parameter that a layer does not have.
  Precision type = Precision::kFp32;
  int64_t strides[3] = {};
};

// One channel of a batch norm, as a scale and a shift. They are found in float64, or else in
// float32, as torch finds them on a CPU.
struct NormChannel {
  SPCLI_ANYWHERE NormChannel(float gain, float centre, double mean, double variance, double eps,
                             bool rounds_as_torch) {
    if (rounds_as_torch) {
      scale = 1 / sqrtf(float(variance) + float(eps)) * gain;
      shift = fmaf(-float(mean), scale, centre);
    } else {
      const double exact = gain / sqrt(variance + eps);
      scale = exact, shift = centre - mean * exact;
    }
  }

  float scale, shift;
};

// A convolution's bias and batch norm, from which each block finds its channels' scale and shift.
// Without a mean and a variance, the gain and the centre are that scale and shift.
struct LayerTerms {
  Strided bias, gain, centre, mean, variance;
  double eps = 0;
  bool rounds_as_torch = false;
};

}  // namespace spcli::cuda
