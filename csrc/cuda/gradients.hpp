#pragma once

#include "common/gradients.hpp"
#include "cuda/kernel_map.hpp"
#include "cuda/pointwise.hpp"

namespace spcli::cuda {

// Each does what its namesake in cpu/gradients.hpp does, in the same order. The exception is a
// weight gradient from two operands that are held only rounded, which the tensor cores sum.
Matrix weight_gradient(Device& device, const Matrix& input, const Matrix& gradient,
                       const KernelMap& map);
Matrix depthwise_weight_gradient(Device& device, const Matrix& input, const Matrix& gradient,
                                 const KernelMap& map);
Matrix channel_sums(Device& device, const Matrix& a, const Matrix& b, const Matrix& centres);
Matrix activation_gradient(Device& device, const Matrix& values, const Matrix& gradient,
                           Activation activation);
Matrix norm_gradient(Device& device, const Matrix& input, const Matrix& gradient,
                     const Matrix& terms);
Matrix pool_gradient(Device& device, const Matrix& input, const Matrix& gradient,
                     const KernelMap& map, const KernelMap& reversed, Reduction reduction);
Matrix group_gradient(Device& device, const Matrix& input, const Matrix& gradient,
                      const Sites& sites, bool by_column, Reduction reduction);
Matrix stack_gradient(Device& device, const Matrix& input, const Matrix& gradient,
                      const Sites& sites);

}  // namespace spcli::cuda
