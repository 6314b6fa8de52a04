#pragma once

#include "cuda/kernel_map.hpp"

namespace spcli::cuda {

constexpr int kBucketBits = 12;
constexpr int kBuckets = 1 << kBucketBits;

// Fills `masks` and `order` from the map's neighbours. `counts` is kBuckets zeros to work in.
void order_rows(Device& device, const KernelMap& map, OffsetMask* masks, uint32_t* order,
                uint32_t* counts);

}  // namespace spcli::cuda
