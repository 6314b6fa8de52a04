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

// Calls body(first row, rows) on every thread.
template <class Body>
void for_row_ranges(Device& device, const Matrix& matrix, const Body& body) {
  device.threads.run_ranges(matrix.rows, 1 + 32768 / std::max<int64_t>(matrix.channels, 1),
                            [&](int64_t begin, int64_t end, int) { body(begin, end - begin); });
}

// A matrix of the same shape, of which body(first row, rows, output) fills each part.
template <class Body>
Buffer<float> map_rows(Device& device, const Matrix& matrix, const Body& body) {
  const auto output = device.buffer<float>(matrix.rows * matrix.channels);
  for_row_ranges(device, matrix, [&](int64_t first, int64_t rows) {
    body(first, rows, &output[first * matrix.channels]);
  });
  return output;
}

// Norms, adds and activations on their own run the convolution's epilogue, and so give its bits.
void apply_epilogue(Device& device, const Matrix& input, const Epilogue& epilogue);

Buffer<float> softmax(Device& device, const Matrix& input);
Buffer<float> concatenate(Device& device, const std::vector<Matrix>& parts);

// The nearest values of a narrower type, still stored as float32.
Buffer<float> round_values(Device& device, const Matrix& input, Precision precision);

}  // namespace spcli::cpu
