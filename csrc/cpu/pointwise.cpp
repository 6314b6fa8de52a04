#include "cpu/pointwise.hpp"

#include <algorithm>

#include "common/error.hpp"

namespace spcli::cpu {

void apply_epilogue(Device& device, const Matrix& input, const Epilogue& epilogue) {
  for_row_ranges(device, input, [&](int64_t first, int64_t rows) {
    device.kernels.finish(epilogue, input.row(first), input.channels, first, rows);
  });
}

Buffer<float> softmax(Device& device, const Matrix& input) {
  require(input.channels > 0, "softmax needs a channel");
  return map_rows(device, input, [&](int64_t first, int64_t rows, float* output) {
    device.kernels.softmax(input.row(first), output, rows, input.channels);
  });
}

Buffer<float> concatenate(Device& device, const std::vector<Matrix>& parts) {
  require(!parts.empty(), "nothing to concatenate");
  Matrix whole{nullptr, parts[0].rows, 0};
  for (const Matrix& part : parts) {
    require(part.rows == whole.rows, "parts must have the same rows");
    whole.channels += part.channels;
  }
  const auto output = device.buffer<float>(whole.rows * whole.channels);
  for_row_ranges(device, whole, [&](int64_t first, int64_t rows) {
    float* next = &output[first * whole.channels];
    for (int64_t row = first; row < first + rows; ++row) {
      for (const Matrix& part : parts) {
        next = std::transform(part.row(row), part.row(row + 1), next,
                              [](float value) { return canonical(value); });
      }
    }
  });
  return output;
}

Buffer<float> round_values(Device& device, const Matrix& input, Precision precision) {
  require(precision != Precision::kFp32, "values are fp32 already");
  return map_rows(device, input, [&](int64_t first, int64_t rows, float* output) {
    device.kernels.round(input.row(first), output, rows * input.channels, precision);
  });
}

}  // namespace spcli::cpu
