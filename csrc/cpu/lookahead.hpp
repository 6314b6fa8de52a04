// Prefetching. Without it, narrow layers spend more time waiting for memory than multiplying.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/kernel_map.hpp"
#include "cpu/matrix.hpp"

namespace spcli::cpu {

// An array with a row for each output row. `data` may be null, and `stride` counts floats.
struct StridedRows {
  const float* data;
  int64_t stride;
};

// What the epilogue writes and reads: the output and the residual.
using EpilogueRows = std::array<StridedRows, 2>;

// One past the last input row that a tile reads.
inline int64_t end_of_sources(const TilePairs& tile, int64_t volume) {
  int64_t end = 0;
  for (int64_t offset = 0; offset < volume; ++offset) {
    const uint32_t stop = tile.offset_starts[offset + 1];
    if (stop > tile.offset_starts[offset]) end = std::max<int64_t>(end, tile.sources[stop - 1] + 1);
  }
  return end;
}

// While a tile is summed, fetch what its epilogue needs, and the inputs that the next tile is the
// first to read. Sites are sorted, so those follow this tile's.
inline Lookahead plan_lookahead(const Matrix& input, const KernelMap& map, int64_t tile,
                                int64_t products_per_pair, const EpilogueRows& epilogue_rows) {
  Lookahead ahead;
  int64_t steps = 0;
  const auto add = [&](const float* first, int64_t floats) {
    ahead.spans[ahead.left++] = {uintptr_t(first), uintptr_t(first + floats)};
    steps += 1 + floats * sizeof(float) / Lookahead::kStep;
  };
  if (tile + 1 < int64_t(map.tiles.size())) {
    const int64_t end = end_of_sources(map.tiles[tile + 1], map.volume);
    const int64_t first =
        std::max(end_of_sources(map.tiles[tile], map.volume), end - 4 * kTileRows);
    if (first < end) add(input.row(first), (end - first) * input.channels);
  }
  for (const auto& [data, stride] : epilogue_rows) {
    if (data) add(data + tile * kTileRows * stride, map.tile_rows(tile) * stride);
  }
  const int64_t products = map.tiles[tile].offset_starts[map.volume] * products_per_pair;
  if (steps > 0) ahead.interval = products / steps * 7 / 8;  // Short blocks fetch nothing.
  return ahead;
}

}  // namespace spcli::cpu
