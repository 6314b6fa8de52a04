#pragma once

#include "cuda/kernel_map.hpp"
#include "cuda/pointwise.hpp"

namespace spcli::cuda {

// Runs of consecutive rows, and the site that stands for each.
struct Groups {
  Buffer<uint32_t> starts;  // One more than there are groups.
  Sites sites;
};

// Groups the rows by column if `by_column`, and otherwise by sample.
Groups group_rows(Device& device, const Sites& sites, bool by_column);

// One row for each group.
Matrix pool_groups(Device& device, const Groups& groups, const Matrix& input, Reduction reduction);

struct Pooled {
  Sites sites;
  Matrix features;
};

// Each does what its namesake in cpu/pooling.hpp does, in the same order.
Matrix pool(Device& device, const Matrix& input, const KernelMap& map, Reduction reduction);
Pooled pool_samples(Device& device, const Sites& sites, const Matrix& input, Reduction reduction);
Pooled pool_columns(Device& device, const Sites& sites, const Matrix& input, Reduction reduction);
Pooled stack_columns(Device& device, const Sites& sites, const Matrix& input, int64_t depth);

}  // namespace spcli::cuda
