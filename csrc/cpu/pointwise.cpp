#include "cpu/pointwise.hpp"

#include <algorithm>

#include "common/neighbours.hpp"
#include "common/row_statistics.hpp"

namespace spcli::cpu {
namespace {

template <class Body>
void for_each_row(Device& device, const Matrix& matrix, const Body& body) {
  for_row_ranges(device, matrix, [&](int64_t first, int64_t rows) {
    const Body own = body;  // A copy cannot alias the stores.
    for (int64_t row = first; row < first + rows; ++row) own(row);
  });
}

template <class Body>
void for_each_value(Device& device, const Matrix& matrix, const Body& body) {
  for_each_row(device, matrix, [body, channels = matrix.channels](int64_t row) {
    for (int64_t c = 0; c < channels; ++c) body(row, c);
  });
}

SampleFinder sample_finder(const Sites& sites) {
  return {sites.layout(), sites.keys(), sites.size()};
}

}  // namespace

#include "common/row_layers.inl"

Matrix apply_epilogue(Device& device, const Matrix& input, const EpilogueRequest& request) {
  Stages stages;
  const Matrix result(device, input.rows, input.channels);
  const Epilogue epilogue = request.prepare(result, device, stages);
  for_row_ranges(device, input, [&](int64_t first, int64_t rows) {
    device.kernels.run_epilogue(epilogue, input.row(first), input.channels, first, rows);
  });
  return result;
}

Matrix softmax(Device& device, const Matrix& input) {
  require(input.channels > 0, "softmax needs a channel");
  return map_rows(device, input, [&](int64_t first, int64_t rows, float* output) {
    device.kernels.softmax(input.row(first), output, rows, input.channels);
  });
}

Matrix concatenate(Device& device, const std::vector<Matrix>& parts) {
  require(!parts.empty(), "nothing to concatenate");
  int64_t channels = 0;
  for (const Matrix& part : parts) {
    require(part.rows == parts[0].rows, "parts must have the same rows");
    channels += part.channels;
  }
  const Matrix result(device, parts[0].rows, channels);
  for_each_row(device, result, [&](int64_t row) {
    float* next = result.row(row);
    for (const Matrix& part : parts) {
      next = std::transform(part.row(row), part.row(row + 1), next,
                            [](float value) { return canonical(value); });
    }
  });
  return result;
}

Matrix round_values(Device& device, const Matrix& input, Precision precision) {
  if (precision == Precision::kFp32) return input;
  return map_rows(device, input, [&](int64_t first, int64_t rows, float* output) {
    device.kernels.round(input.row(first), output, rows * input.channels, precision);
  });
}

}  // namespace spcli::cpu
