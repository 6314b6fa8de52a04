// A batch norm whose parameters belong to another library. The arithmetic is that of `Statistics`
// in spcli/nn/derivatives.py, whose every small step would be a launch of torch's.
#pragma once

#include <tuple>

#include "cuda/gradients.hpp"
#include "cuda/strided.hpp"

namespace spcli::cuda {

struct NormStatistics {
  Matrix scale, shift;
  Matrix centres;        // For the gradient's sums: zeros, and the means.
  Buffer<double> exact;  // The means, deviations and scales.
  int64_t rows;          // Of the batch, or zero if the running statistics are used.
};

// `norm` is weight, bias, running mean and running variance. The statistics of a `batch` are used
// in place of the last two, and recorded in them, which must then be float32.
NormStatistics norm_statistics(Device& device, const std::optional<Matrix>& batch, int64_t channels,
                               std::array<Strided, 4> norm, double eps, double momentum,
                               bool rounds_as_torch);

// The gradients of the features, the weight and the bias.
std::tuple<Matrix, Matrix, Matrix> norm_gradients(Device& device, const Matrix& input,
                                                  const Matrix& gradient,
                                                  const NormStatistics& statistics);

}  // namespace spcli::cuda
