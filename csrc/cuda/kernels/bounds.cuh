#pragma once

#include "common/key_layout.hpp"
#include "cuda/kernels/launch.cuh"

namespace spcli::cuda {

// Widens a box in global memory. Every lane of the warp must call it, with a site or without.
__device__ inline void include_in_box(Box& box, const Site& site, bool exists) {
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    const long long low = across_warp<long long>(exists ? site[c] : INT64_MAX, Least{});
    const long long high = across_warp<long long>(exists ? site[c] : INT64_MIN, Greatest{});
    if (lane_index() > 0) continue;
    atomicMin(reinterpret_cast<long long*>(&box.low[c]), low);
    atomicMax(reinterpret_cast<long long*>(&box.high[c]), high);
  }
}

}  // namespace spcli::cuda
