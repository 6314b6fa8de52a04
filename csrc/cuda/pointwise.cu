#include "cuda/kernels/launch.cuh"
#include "cuda/kernels/pointwise.cuh"
#include "cuda/pointwise.hpp"

namespace spcli::cuda {

void apply_epilogue(Device& device, const Matrix& input, const Epilogue& epilogue) {
  const float* values = input.values.data();
  const Epilogue steps = epilogue;
  for_each(device, input.values.size(), [=] __device__(int64_t i) {
    finish(steps, values[i], i / steps.channels, i % steps.channels);
  });
  finish_sigmoid(device, epilogue, input.rows);
}

void finish_sigmoid(Device& device, const Epilogue& epilogue, int64_t rows) {
  if (epilogue.activation != Activation::kSigmoid) return;
  float* values = epilogue.output;
  for_each(device, rows * epilogue.channels,
           [=] __device__(int64_t i) { values[i] = canonical(sigmoid(values[i])); });
}

Matrix softmax(Device& device, const Matrix& input) {
  const int64_t channels = input.channels;
  const Matrix output(device, input.rows, channels);
  const float* from = input.values.data();
  float* to = output.values.data();
  for_each(device, input.rows, [=] __device__(int64_t row) {
    softmax_row(from + row * channels, to + row * channels, channels);
  });
  return output;
}

Matrix concatenate(Device& device, const std::vector<Matrix>& parts) {
  require(!parts.empty(), "nothing to concatenate");
  int64_t width = 0, first = 0;
  for (const Matrix& part : parts) width += part.channels;
  const Matrix output(device, parts[0].rows, width);
  float* to = output.values.data();
  for (const Matrix& part : parts) {
    require(part.rows == output.rows, "parts must have the same rows");
    const float* from = part.values.data();
    const int64_t channels = part.channels;
    for_each(device, part.values.size(), [=] __device__(int64_t i) {
      to[i / channels * width + first + i % channels] = canonical(from[i]);
    });
    first += channels;
  }
  return output;
}

}  // namespace spcli::cuda
