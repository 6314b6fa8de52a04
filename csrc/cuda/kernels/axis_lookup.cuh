#pragma once

#include "common/neighbours.hpp"

namespace spcli::cuda {

// Along one axis, the input coordinate that an output coordinate reads through a kernel offset.
struct AxisLookup {
  AxisLookup(const Geometry& geometry, int axis)
      : window(geometry.windows[axis]), divide(window.stride), transposed(geometry.transposed) {}

  // The least input that reaches this output or a later one, and whether it reaches this one.
  struct Found {
    int64_t input;
    bool exact;
  };

  __device__ Found find(int64_t output, int tap) const {
    if (!transposed) return {window.fine(output, tap), true};
    const int64_t coarse = -divide(window.fine(0, tap) - output);
    return {coarse, window.fine(coarse, tap) == output};
  }

  // The bit field of that input coordinate in a key.
  __device__ Key field(const KeyLayout& layout, int column, int64_t output, int tap) const {
    const Found found = find(output, tap);
    return found.exact ? layout.field_or_none(column, found.input) : kNoKey;
  }

  Window window;
  FloorDivider divide;
  bool transposed;
};

}  // namespace spcli::cuda
