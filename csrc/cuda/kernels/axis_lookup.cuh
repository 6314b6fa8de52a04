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

  __device__ Found find(int64_t output, int offset) const {
    if (!transposed) return {window.fine(output, offset), true};
    const int64_t coarse = -divide(window.fine(0, offset) - output);
    return {coarse, window.fine(coarse, offset) == output};
  }

  // The bit field of that input coordinate in a key.
  __device__ Key field(const KeyLayout& layout, int column, int64_t output, int offset) const {
    const Found found = find(output, offset);
    return found.exact ? layout.field_or_none(column, found.input) : kNoKey;
  }

  Window window;
  FloorDivider divide;
  bool transposed;
};

// A kernel offset, as its place on each axis of the window.
using Cell = std::array<int, kAxes>;

template <class Axis>
struct Lookups : std::array<Axis, kAxes> {
  explicit Lookups(const Geometry& geometry)
      : std::array<Axis, kAxes>{Axis(geometry, 0), Axis(geometry, 1), Axis(geometry, 2),
                                Axis(geometry, 3)} {}

  // In a kernel that fills its window.
  __device__ Cell cell(int offset) const {
    Cell found;
#pragma unroll
    for (int a = kAxes - 1; a >= 0; --a) {
      const int size = (*this)[a].window.kernel;
      found[a] = offset % size;
      offset /= size;
    }
    return found;
  }

  // Calls visit(i, input row) for each input that `output` reads through `count` cells from
  // `first` on, along the last axis. Their keys are adjacent, so one binary search serves all.
  template <class Visit>
  __device__ void search(const KeyLayout& layout, const Key* keys, int64_t size, const Site& output,
                         const Cell& first, int count, const Visit& visit) const {
    Key prefix = layout.field_or_none(0, output[0]);
#pragma unroll
    for (int a = 0; a < kAxes - 1; ++a) {
      prefix |= (*this)[a].field(layout, 1 + a, output[1 + a], first[a]);
    }
    const Axis& last = (*this)[kAxes - 1];
    int64_t cursor = -1;
    for (int step = 0; step < count; ++step) {
      const int i = last.transposed ? count - 1 - step : step;  // So that keys ascend.
      const Key key = prefix | last.field(layout, kAxes, output[kAxes], first[kAxes - 1] + i);
      if (key == kNoKey) continue;
      if (cursor < 0) cursor = first_not_below(keys, size, key);
      while (cursor < size && keys[cursor] < key) ++cursor;
      if (cursor < size && keys[cursor] == key) visit(i, cursor);
    }
  }
};

}  // namespace spcli::cuda
