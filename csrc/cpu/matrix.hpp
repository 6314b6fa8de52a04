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

}  // namespace spcli::cpu
