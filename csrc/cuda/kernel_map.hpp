#pragma once

#include "cuda/sites.hpp"

namespace spcli::cuda {

// A bit for each kernel offset. Kernels of over 32 offsets share each bit among several.
using OffsetMask = uint32_t;
constexpr int kMaskBits = 32;

// A convolution skips a kernel offset for this many adjacent slots at a time, if none of them has
// it.
constexpr int kGroupRows = 8;

// A kernel map as the GPU reads it. Rows are ordered into slots, so that rows with similar sets of
// neighbours are adjacent.
struct MapView {
  const int32_t*
      neighbours;  // [output row][kernel offset]: the input row + 1. Null if each reads itself.
  const uint32_t* order;    // The row in each slot.
  const OffsetMask* masks;  // The kernel offsets that each row has.
  int64_t rows;
  int volume;
  int offsets_per_bit_log2;

  // The last tile has slots beyond the rows. They have the row -1, which has no kernel offsets.
  SPCLI_ANYWHERE int row(int64_t slot) const {
    if (slot >= rows) return -1;
    return order ? order[slot] : slot;
  }
  SPCLI_ANYWHERE OffsetMask mask(int row) const { return row < 0 ? 0 : masks ? masks[row] : 1; }
  SPCLI_ANYWHERE int entry(int row, int offset) const {
    return !neighbours ? row + 1 : neighbours[int64_t{row} * volume + offset];
  }
  // -1 where there is no neighbour.
  SPCLI_ANYWHERE int source(int row, int offset) const {
    return row < 0 ? -1 : entry(row, offset) - 1;
  }
  SPCLI_ANYWHERE OffsetMask bit(int offset) const {
    return OffsetMask{1} << (offset >> offsets_per_bit_log2);
  }
};

struct KernelMap {
  int64_t input_rows;
  MapView view;
  Geometry geometry;
  Buffer<int32_t> storage;  // All that the view points to.
};

KernelMap build_kernel_map(Device& device, const Sites& input, const Sites& output,
                           const Geometry& geometry);

// The map from the output's sites back to the input's, with no search.
KernelMap reverse_kernel_map(Device& device, const KernelMap& map);

// The same pairs for rows in another order, in which row r has the number `rows[r]`. Either side
// may keep its order. The numbers are int32 bits, as sort_sites gives them.
KernelMap renumber_kernel_map(Device& device, const KernelMap& map,
                              const std::optional<Matrix>& input_rows,
                              const std::optional<Matrix>& output_rows);

// Counts the pairs as if each group of slots had every kernel offset that any of its rows has. Only
// reports need these counts, and they wait for the GPU.
int64_t count_in_groups(Device& device, const KernelMap& map, int group_rows);
inline int64_t count_pairs(Device& device, const KernelMap& map) {
  return count_in_groups(device, map, 1);
}

}  // namespace spcli::cuda
