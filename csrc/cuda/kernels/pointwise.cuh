#pragma once

#include "common/epilogue.hpp"

namespace spcli::cuda {

// One value's epilogue, but for the activation, which would make every kernel several times as
// long.
__device__ inline float finish(const Epilogue& steps, float value, int64_t row, int channel) {
  const int64_t at = row * steps.channels + channel;
  if (steps.bias) value += steps.bias[channel];
  if (steps.after_bias) steps.after_bias[at] = canonical(value);
  if (steps.scale) value = fmaf(value, steps.scale[channel], steps.shift[channel]);
  if (steps.after_norm) steps.after_norm[at] = canonical(value);
  if (steps.residual) value += steps.residual[at];
  if (steps.after_residual) steps.after_residual[at] = canonical(value);
  return steps.output[at] = canonical(value);
}

}  // namespace spcli::cuda
