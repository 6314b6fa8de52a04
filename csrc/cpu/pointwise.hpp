#pragma once

#include <vector>

#include "cpu/device.hpp"

namespace spcli::cpu {

// Row-major features that someone else owns.
struct Matrix {
  const float* data;
  int64_t rows;
  int64_t channels;

  const float* row(int64_t index) const { return data + index * channels; }
};

// Norms, adds and activations on their own run the convolution's epilogue, and so give its bits.
void apply_epilogue(Device& device, const Matrix& input, const Epilogue& epilogue);

Buffer<float> softmax(Device& device, const Matrix& input);
Buffer<float> concatenate(Device& device, const std::vector<Matrix>& parts);

// The nearest values of a narrower type, still stored as float32.
Buffer<float> round_values(Device& device, const Matrix& input, Precision precision);

}  // namespace spcli::cpu
