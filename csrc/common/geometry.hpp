#pragma once

#include <array>
#include <cstdint>

#include "common/portable.hpp"

namespace spcli {

// The core always has three axes. A 2-D tensor leaves the first at zero, which keeps the order of
// sites and kernel offsets, and keeps a real axis last, where neighbours are adjacent. The code's
// short name for a kernel offset is `tap`.
constexpr int kAxes = 3;
using Extent = std::array<int64_t, kAxes>;

// Through kernel offset j on one axis: fine = coarse * stride - padding + j * dilation.
struct Window {
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;

  SPCLI_ANYWHERE int64_t fine(int64_t coarse, int64_t tap) const {
    return coarse * stride - padding + tap * dilation;
  }
};

struct Geometry {
  std::array<Window, kAxes> windows;
  bool transposed = false;  // The input is the coarse side.

  SPCLI_ANYWHERE int64_t volume() const {
    return windows[0].kernel * windows[1].kernel * windows[2].kernel;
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
