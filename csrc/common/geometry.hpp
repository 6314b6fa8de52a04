#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "common/portable.hpp"

namespace spcli {

// The core always has four axes. A tensor with fewer leaves the first ones at zero, which keeps the
// order of sites and kernel offsets, and keeps a real axis last, where neighbours are adjacent.
constexpr int kAxes = 4;
using Extent = std::array<int64_t, kAxes>;

// Through kernel offset j on one axis: fine = coarse * stride - padding + j * dilation.
struct Window {
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;

  SPCLI_ANYWHERE int64_t fine(int64_t coarse, int64_t offset) const {
    return coarse * stride - padding + offset * dilation;
  }
};

struct Geometry {
  std::array<Window, kAxes> windows;
  bool transposed = false;  // The input is the coarse side.
  // The cells of the windows that are used, in the weights' order. Empty if all are.
  std::vector<Extent> offsets{};

  // The number of kernel offsets.
  int64_t volume() const {
    int64_t cells = 1;
    for (const Window& window : windows) cells *= window.kernel;
    return offsets.empty() ? cells : offsets.size();
  }

  Extent offset(int64_t index) const {
    if (!offsets.empty()) return offsets[index];
    Extent cell;
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      cell[axis] = index % windows[axis].kernel;
      index /= windows[axis].kernel;
    }
    return cell;
  }

  // The geometry of one kernel offset alone.
  Geometry only(int64_t index) const {
    Geometry single{windows, transposed};
    const Extent cell = offset(index);
    for (int axis = 0; axis < kAxes; ++axis) {
      single.windows[axis] = {1, windows[axis].stride, -windows[axis].fine(0, cell[axis]), 1};
    }
    return single;
  }

  bool is_pointwise() const {
    for (const Window& window : windows) {
      if (window.kernel != 1 || window.stride != 1 || window.padding != 0) return false;
    }
    return true;
  }
};

// Division that rounds down. Strides are nearly always powers of two, where a shift does it.
class FloorDivider {
 public:
  explicit FloorDivider(int64_t divisor)
      : divisor_(divisor), shift_((divisor & (divisor - 1)) == 0 ? __builtin_ctzll(divisor) : -1) {}

  SPCLI_ANYWHERE int64_t operator()(int64_t value) const {
    if (shift_ >= 0) return value >> shift_;
    return value / divisor_ - (value % divisor_ < 0);
  }

 private:
  int64_t divisor_;
  int shift_;
};

}  // namespace spcli
