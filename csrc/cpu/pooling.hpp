#pragma once

#include "cpu/kernel_map.hpp"
#include "cpu/pointwise.hpp"

namespace spcli::cpu {

// Reduces, for each output row, the inputs that are present in its window.
Matrix pool(Device& device, const Matrix& input, const KernelMap& map, Reduction reduction);

// Runs of consecutive rows, and the site that stands for each.
struct Groups {
  Buffer<int64_t> starts;  // One more than there are groups.
  Sites sites;
};

// Groups the rows by column if `by_column`, and otherwise by sample.
Groups group_rows(Device& device, const Sites& sites, bool by_column);

inline int64_t groups_per_task(const Matrix& input, int64_t groups) {
  return 1 + groups * kValueGrain / (1 + input.rows * input.channels);
}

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

}  // namespace spcli::cpu
