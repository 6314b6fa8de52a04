#include "common/gradients.hpp"
#include "common/neighbours.hpp"
#include "common/row_statistics.hpp"
#include "cuda/kernels/epilogue.cuh"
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

void run_epilogue(Device& device, const Matrix& sums, const Epilogue& epilogue,
                  const Matrix& result) {
  const ValueEpilogue each{epilogue, result.rounded.data(), result.rounded_to};
  const float* from = sums.data();
  const int64_t width = sums.channels;
  for_each_value(device, result, [=] __device__(int64_t row, int64_t c) {
    each.finish(row, c, from[row * width + c]);
  });
}

Matrix apply_epilogue(Device& device, const Matrix& input, const EpilogueRequest& request) {
  const Matrix result(device, input.rows, input.channels, request.read_as);
  Stages stages;
  run_epilogue(device, input, request.prepare(result, device, stages), result);
  return result;
}

Matrix softmax(Device& device, const Matrix& input) {
  const int64_t channels = input.channels;
  const Matrix output(device, input.rows, channels);
  const float* from = input.data();
  float* to = output.data();
  for_each(device, input.rows, [=] __device__(int64_t row) {
    softmax_row(from + row * channels, to + row * channels, channels);
  });
  return output;
}

Matrix concatenate(Device& device, const std::vector<Matrix>& parts) {
  require(!parts.empty(), "nothing to concatenate");
  int64_t width = 0;
  for (const Matrix& part : parts) {
    require(part.rows == parts[0].rows, "parts must have the same rows");
    width += part.channels;
  }
  const Matrix result(device, parts[0].rows, width);
  float* to = result.data();
  int64_t first = 0;
  for (size_t index = 0; index < parts.size(); index += 2) {  // There are nearly always two.
    const bool is_pair = index + 1 < parts.size();
    const float *left = parts[index].data(), *right = is_pair ? parts[index + 1].data() : nullptr;
    const int64_t lefts = parts[index].channels, rights = is_pair ? parts[index + 1].channels : 0;
    for_each(device, result.rows * (lefts + rights), [=] __device__(int64_t i) {
      const int64_t row = i / (lefts + rights), c = i % (lefts + rights);
      const float value = c < lefts ? left[row * lefts + c] : right[row * rights + c - lefts];
      to[row * width + first + c] = canonical(value);
    });
    first += lefts + rights;
  }
  return result;
}

}  // namespace spcli::cuda
