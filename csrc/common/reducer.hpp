#pragma once

#include <cstdint>

#include "common/numerics.hpp"

namespace spcli {
namespace {  // Internal linkage, for the reason given in numerics.hpp.

// How voxels and pools combine values: in float64, in the order given, rounded once.
struct Reducer {
  Reduction reduction;

  SPCLI_ANYWHERE double start() const { return reduction == Reduction::kMax ? -INFINITY : 0; }

  // A maximum is as exact in a float.
  template <class Total>
  SPCLI_ANYWHERE Total add(Total total, double value) const {
    return is_maximum(reduction) ? max_keeping_nan<Total>(total, value) : total + value;
  }

  // An empty group gives zero.
  SPCLI_ANYWHERE float finish(double total, int32_t count) const {
    const float value = canonical(reduction == Reduction::kMean ? total / count : total);
    return count == 0 ? 0 : value;
  }
};

}  // namespace
}  // namespace spcli
