#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "common/geometry.hpp"
#include "cpu/sites.hpp"

namespace spcli::cpu {

// Which input row reaches which output row through which kernel offset. Absent neighbours take no
// room.
struct KernelMap {
  int64_t input_rows = 0;
  int64_t output_rows = 0;
  int64_t volume = 0;
  int64_t pairs = 0;
  std::vector<TilePairs> tiles;
  std::vector<Buffer<char>> storage;
  // In a renumbered map, the caller's number for each row of the pairs. Only convolutions take one.
  std::optional<Matrix> input_numbers, output_numbers;

  int64_t tile_rows(int64_t tile) const {
    return std::min(kTileRows, output_rows - tile * kTileRows);
  }
};

KernelMap build_kernel_map(Device& device, const Sites& input, const Sites& output,
                           const Geometry& geometry);

// Each row reads itself.
KernelMap identity_kernel_map(Device& device, int64_t rows);

// The same pairs, from the outputs to the inputs.
KernelMap reverse_kernel_map(Device& device, const KernelMap& map);

// The same pairs for rows in another order, in which row r has the number `rows[r]`. Either side
// may keep its order. The numbers are int32 bits from sort_sites, which the caller keeps alive.
KernelMap renumber_kernel_map(Device& device, const KernelMap& map,
                              const std::optional<Matrix>& input_rows,
                              const std::optional<Matrix>& output_rows);

inline int64_t count_pairs(Device&, const KernelMap& map) { return map.pairs; }

}  // namespace spcli::cpu
