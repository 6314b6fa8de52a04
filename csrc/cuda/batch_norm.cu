#include "cuda/batch_norm.hpp"
#include "cuda/kernels/launch.cuh"

namespace spcli::cuda {
namespace {

// A first pass leaves a rough mean in `centres`, so that the second loses no digits far from zero.
Matrix centred_sums(Device& device, const Matrix& batch, const Matrix& centres) {
  const Matrix rough = channel_sums(device, batch, batch, centres);
  const int64_t channels = batch.channels;
  const float *sums = rough.data(), share = 1.0 / batch.rows;
  float* centre = centres.data();
  for_each(device, 2 * channels,
           [=] __device__(int64_t i) { centre[i] = sums[i % channels] * share; });
  return channel_sums(device, batch, batch, centres);
}

__device__ void record(const Strided& running, int64_t c, double value, double momentum) {
  float& stored = static_cast<float*>(const_cast<void*>(running.data))[c * running.strides[0]];
  if (momentum != 0) stored = stored * (1 - momentum) + value * momentum;
}

}  // namespace

NormStatistics norm_statistics(Device& device, const std::optional<Matrix>& batch, int64_t channels,
                               std::array<Strided, 4> norm, double eps, double momentum,
                               bool rounds_as_torch) {
  const int64_t rows = batch ? batch->rows : 0;
  const NormStatistics found{
      {device, 1, channels},
      {device, 1, channels},
      {batch ? zeros<float>(device, 2 * channels) : Buffer<float>(device, 2 * channels), 2,
       channels},
      {device, size_t(3 * channels)},
      rows};
  std::optional<Matrix> centred;
  if (batch) {
    require(rows > 1 && norm[2].type == Precision::kFp32 && norm[3].type == Precision::kFp32,
            "a batch has several rows, and its statistics are recorded in float32");
    centred = centred_sums(device, *batch, found.centres);
  }
  const float* sums = batch ? centred->data() : nullptr;
  float *scale = found.scale.data(), *shift = found.shift.data(), *centres = found.centres.data();
  double* exact = found.exact.data();
  for_each(device, channels, [=] __device__(int64_t c) {
    const float gain = norm[0].at(c), bias = norm[1].at(c);
    double mean = norm[2].at(c), variance = norm[3].at(c);
    if (rows > 0) {
      const double share = 1.0 / rows, rest = sums[c] * share;
      mean = centres[c] + rest;
      variance = sums[channels + c] * share - rest * rest;
      if (variance < 0) variance = 0;
      record(norm[2], c, mean, momentum);
      record(norm[3], c, variance * (double(rows) / (rows - 1)), momentum);
    }
    const NormChannel terms(gain, bias, mean, variance, eps, rounds_as_torch);
    scale[c] = terms.scale, shift[c] = terms.shift;
    centres[c] = 0, centres[channels + c] = mean;
    const double deviation = sqrt(variance + eps);
    exact[c] = mean, exact[channels + c] = deviation, exact[2 * channels + c] = gain / deviation;
  });
  return found;
}

std::tuple<Matrix, Matrix, Matrix> norm_gradients(Device& device, const Matrix& input,
                                                  const Matrix& gradient,
                                                  const NormStatistics& statistics) {
  const int64_t channels = input.channels, rows = statistics.rows;
  const Matrix summed = channel_sums(device, gradient, input, statistics.centres);
  const Matrix by_weight(device, 1, channels), by_bias(device, 1, channels);
  const Matrix terms(device, rows > 0 ? 4 : 1, channels);
  const float* sums = summed.data();
  const double* exact = statistics.exact.data();
  float *weights = by_weight.data(), *biases = by_bias.data(), *term = terms.data();
  for_each(device, channels, [=] __device__(int64_t c) {
    const double mean = exact[c], deviation = exact[channels + c], scale = exact[2 * channels + c];
    const double bias = sums[c], off_centre = mean - float(mean);
    const double weight = (sums[channels + c] - bias * off_centre) / deviation;
    weights[c] = weight, biases[c] = bias;
    term[c] = rows > 0 ? scale : 0;
    if (rows == 0) return;
    const double share = scale * (-1.0 / rows), slope = share * weight / deviation;
    term[channels + c] = mean;
    term[2 * channels + c] = slope;
    term[3 * channels + c] = share * bias - slope * off_centre;
  });
  if (rows > 0) return {norm_gradient(device, input, gradient, terms), by_weight, by_bias};
  EpilogueRequest scaling;  // Running statistics do not depend on the features.
  scaling.scale = statistics.scale, scaling.shift = terms;
  return {apply_epilogue(device, gradient, scaling), by_weight, by_bias};
}

}  // namespace spcli::cuda
