#pragma once

#include <cstdint>
#include <limits>

#include "common/numerics.hpp"

namespace spcli {

// How voxels and pools combine values: in float64, in the order given, rounded once.
struct Reducer {
  Reduction reduction;

  SPCLI_ANYWHERE double start() const {
    return reduction == Reduction::kMax ? -std::numeric_limits<double>::infinity() : 0.0;
  }

  SPCLI_ANYWHERE double add(double total, double value) const {
    return is_maximum(reduction) ? max_keeping_nan(total, value) : total + value;
  }

  // An empty group gives zero.
  SPCLI_ANYWHERE float finish(double total, int64_t count) const {
    if (count == 0) return 0;
    return canonical(static_cast<float>(reduction == Reduction::kMean ? total / count : total));
  }
};

}  // namespace spcli
