#include "common/gradients.hpp"
#include "common/neighbours.hpp"
#include "common/row_statistics.hpp"
#include "cuda/kernels/launch.cuh"
#include "cuda/kernels/pointwise.cuh"
#include "cuda/pointwise.hpp"

namespace spcli::cuda {

template <class Body>
void for_each_row(Device& device, const Matrix& matrix, const Body& body) {
  for_each(device, matrix.rows, body);
}

template <class Body>
struct ByRowAndChannel {
  Body body;
  int64_t channels;

  __device__ void operator()(int64_t i) const { body(i / channels, i % channels); }
};

template <class Body>
void for_each_value(Device& device, const Matrix& matrix, const Body& body) {
  for_each(device, matrix.rows * matrix.channels, ByRowAndChannel<Body>{body, matrix.channels});
}

static SampleFinder sample_finder(const Sites& sites) {
  return {sites.layout, sites.keys.data(), sites.size()};
}

#include "common/row_layers.inl"

Matrix apply_epilogue(Device& device, const Matrix& input, const EpilogueRequest& request) {
  const float* values = input.data();
  Stages stages;
  const Epilogue steps =
      request.prepare(Matrix(device, input.rows, input.channels), device, stages);
  for_each(device, input.values.size(), [=] __device__(int64_t i) {
    finish(steps, values[i], i / steps.channels, i % steps.channels);
  });
  activate(device, steps, input.rows);
  return *stages.back();
}

void activate(Device& device, const Epilogue& epilogue, int64_t rows) {
  const Activation activation = epilogue.activation;
  if (activation.kind == ActivationKind::kIdentity) return;
  float* values = epilogue.output;
  for_each(device, rows * epilogue.channels, [=] __device__(int64_t i) {
    with_functor(activation,
                 [&](auto functor) { values[i] = canonical(functor.forward(values[i])); });
  });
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

Matrix concatenate(Device& device, const std::vector<Matrix>& parts, Precisions) {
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
