#pragma once

#include "cpu/kernel_map.hpp"

namespace spcli::cpu {

// Finds the pairs of the kernel offsets from `first_offset` on, which the map numbers from zero.
KernelMap search_pairs(Device& device, const Sites& input, const Sites& output,
                       const Geometry& geometry, int64_t first_offset);

}  // namespace spcli::cpu
