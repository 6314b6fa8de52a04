// `gradient` is always the gradient of a layer's output. The gradient of a convolution's input
// comes from convolve(), with the map reversed and the weights transposed.
#pragma once

#include "cpu/copying.hpp"
#include "cpu/kernel_map.hpp"
#include "cpu/pointwise.hpp"

namespace spcli::cpu {

// [out_channels][in_channels][volume], summed over blocks of output rows.
Matrix weight_gradient(Device& device, const Matrix& input, const Matrix& gradient,
                       const KernelMap& map);

// The same values, each in the place of its weight. The layout has no gaps and no negative steps.
Matrix weight_gradient_in(Device& device, const Matrix& input, const Matrix& gradient,
                          const KernelMap& map, const WeightLayout& layout);

// One row of [channels][volume], summed in the same way.
Matrix depthwise_weight_gradient(Device& device, const Matrix& input, const Matrix& gradient,
                                 const KernelMap& map);

// Two rows: the sums of (a - centres[0]), and of that times (b - centres[1]).
Matrix channel_sums(Device& device, const Matrix& a, const Matrix& b, const Matrix& centres);

Matrix activation_gradient(Device& device, const Matrix& values, const Matrix& gradient,
                           Activation activation);

// The rows of `terms` are those of NormTerms.
Matrix norm_gradient(Device& device, const Matrix& input, const Matrix& gradient,
                     const Matrix& terms);

}  // namespace spcli::cpu
