#pragma once

#include "common/activations.hpp"

namespace spcli {

// The steps that follow a sum, in their order. A null pointer leaves one out.
struct Epilogue {
  const float* bias = nullptr;
  float* after_bias = nullptr;  // The `after_` arrays keep intermediate values, for `--tap`.
  const float* scale = nullptr;
  const float* shift = nullptr;
  float* after_norm = nullptr;
  const float* residual = nullptr;
  float* after_residual = nullptr;
  Activation activation;
  float* output = nullptr;
  int64_t channels = 0;
};

}  // namespace spcli
