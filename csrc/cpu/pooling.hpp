#pragma once

#include "cpu/kernel_map.hpp"
#include "cpu/pointwise.hpp"

namespace spcli::cpu {

// Reduces, for each output row, the inputs that are present in its window.
Matrix pool(Device& device, const Matrix& input, const KernelMap& map, Reduction reduction);

struct Pooled {
  Sites sites;
  Matrix features;
};

// One site at the origin for each sample.
Pooled pool_samples(Device& device, const Sites& sites, const Matrix& input, Reduction reduction);

// One 2-D site for each column of a 3-D tensor.
Pooled pool_columns(Device& device, const Sites& sites, const Matrix& input, Reduction reduction);

// The same sites, with channel c of height z in channel c * depth + z.
Pooled stack_columns(Device& device, const Sites& sites, const Matrix& input, int64_t depth);

// In these, `gradient` is the gradient of the layer's output.
Matrix pool_gradient(Device& device, const Matrix& input, const Matrix& gradient,
                     const KernelMap& map, const KernelMap& reversed, Reduction reduction);

// The gradient of pool_columns if `by_column`, and otherwise of pool_samples.
Matrix group_gradient(Device& device, const Matrix& input, const Matrix& gradient,
                      const Sites& sites, bool by_column, Reduction reduction);

Matrix stack_gradient(Device& device, const Matrix& input, const Matrix& gradient,
                      const Sites& sites);

}  // namespace spcli::cpu
