#include "cpu/pointwise.hpp"

#include <algorithm>

#include "common/error.hpp"

namespace spcli::cpu {
namespace {

int64_t rows_per_task(int64_t channels) { return 1 + 32768 / std::max<int64_t>(channels, 1); }

template <class Body>
void for_row_ranges(Device& device, const Matrix& matrix, const Body& body) {
  device.threads.run_ranges(matrix.rows, rows_per_task(matrix.channels),
                            [&](int64_t begin, int64_t end, int) { body(begin, end - begin); });
}

}  // namespace

void apply_epilogue(Device& device, const Matrix& input, const Epilogue& epilogue) {
  for_row_ranges(device, input, [&](int64_t first, int64_t rows) {
    device.kernels.finish(epilogue, input.row(first), input.channels, first, rows);
  });
}

Buffer<float> softmax(Device& device, const Matrix& input) {
  require(input.channels > 0, "softmax needs a channel");
  const auto output = device.buffer<float>(input.rows * input.channels);
  for_row_ranges(device, input, [&](int64_t first, int64_t rows) {
    device.kernels.softmax(input.row(first), &output[first * input.channels], rows, input.channels);
  });
  return output;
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
  const auto output = device.buffer<float>(input.rows * input.channels);
  for_row_ranges(device, input, [&](int64_t first, int64_t rows) {
    device.kernels.round(input.row(first), &output[first * input.channels], rows * input.channels,
                         precision);
  });
  return output;
}

}  // namespace spcli::cpu
