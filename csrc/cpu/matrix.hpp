#pragma once

#include "cpu/device.hpp"

namespace spcli::cpu {

// Row-major float32 features.
struct Matrix {
  Matrix(const Buffer<float>& given, int64_t row_count, int64_t channel_count)
      : values(given), rows(row_count), channels(channel_count) {}
  Matrix(Device& device, int64_t row_count, int64_t channel_count)
      : Matrix(device.buffer<float>(row_count * channel_count), row_count, channel_count) {}
  // A view of memory that the caller keeps alive. Operations only read their inputs.
  Matrix(const float* data, int64_t row_count, int64_t channel_count)
      : Matrix(Buffer<float>(const_cast<float*>(data), row_count * channel_count), row_count,
               channel_count) {}

  float* data() const { return values.data(); }
  float* row(int64_t index) const { return data() + index * channels; }

  Buffer<float> values;
  int64_t rows;
  int64_t channels;
};

// Calls body(first row, rows) on every thread.
template <class Body>
void for_row_ranges(Device& device, const Matrix& matrix, const Body& body) {
  device.threads.run_ranges(matrix.rows, 1 + kValueGrain / std::max<int64_t>(matrix.channels, 1),
                            [&](int64_t begin, int64_t end, int) { body(begin, end - begin); });
}

// A matrix of the same shape, of which body(first row, rows, output) fills each part.
template <class Body>
Matrix map_rows(Device& device, const Matrix& matrix, const Body& body) {
  const Matrix output(device, matrix.rows, matrix.channels);
  for_row_ranges(device, matrix,
                 [&](int64_t first, int64_t rows) { body(first, rows, output.row(first)); });
  return output;
}

inline int64_t round_up(int64_t value, int64_t step) { return (value + step - 1) / step * step; }

// The rows, padded with zeros to whole vectors.
inline Matrix in_whole_vectors(Device& device, const Matrix& matrix) {
  const int64_t width = round_up(matrix.channels, device.kernels.lanes);
  if (width == matrix.channels) return matrix;
  const Matrix wide(device, matrix.rows, width);
  for_row_ranges(device, wide, [&](int64_t first, int64_t rows) {
    std::fill_n(wide.row(first), rows * width, 0.0f);
    for (int64_t row = first; row < first + rows; ++row) {
      std::copy(matrix.row(row), matrix.row(row + 1), wide.row(row));
    }
  });
  return wide;
}

}  // namespace spcli::cpu
