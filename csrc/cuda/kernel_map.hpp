#pragma once

#include "cuda/sites.hpp"

namespace spcli::cuda {

constexpr int kMaskBits = 64;

// A map as kernels read it. They walk slots, in which rows with like neighbours stand together.
struct MapView {
  const int32_t* neighbours;  // [output row][tap], or -1. Null where each row reads itself.
  const uint32_t* order;      // The row in each slot.
  const Key* masks;           // For each slot, the taps that its row has.
  int64_t rows;
  int taps;
  int taps_per_bit_log2;  // Kernels of over 64 taps share each bit among several.

  // The last tile has slots beyond the rows, for which these give nothing.
  SPCLI_ANYWHERE int row(int64_t slot) const {
    if (slot >= rows) return -1;
    return order ? order[slot] : slot;
  }
  SPCLI_ANYWHERE unsigned long long mask(int64_t slot) const {
    return slot >= rows ? 0 : masks ? masks[slot] : 1;
  }
  SPCLI_ANYWHERE int source(int row, int tap) const {
    return row < 0 || !neighbours ? row : neighbours[int64_t{row} * taps + tap];
  }
  SPCLI_ANYWHERE unsigned long long bit(int tap) const {
    return 1ull << (tap >> taps_per_bit_log2);
  }
};

struct KernelMap {
  int64_t input_rows;
  MapView view;
  Buffer<int32_t> neighbours;
  Buffer<uint32_t> order;
  Buffer<Key> masks;
};

KernelMap build_kernel_map(Device& device, const Sites& input, const Sites& output,
                           const Geometry& geometry);

// Only reports need it, and it waits for the GPU.
int64_t count_pairs(Device& device, const KernelMap& map);

}  // namespace spcli::cuda
