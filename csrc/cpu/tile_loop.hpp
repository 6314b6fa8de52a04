// What convolutions of every precision share: the order of their weights, and the walk over tiles.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/kernel_map.hpp"
#include "cpu/lookahead.hpp"
#include "cpu/matrix.hpp"

namespace spcli::cpu {

constexpr int64_t kMostTileParts = 8;
constexpr int64_t kProductsBetweenCheckpoints = 1 << 26;

// `at(out, in, offset)` gives a weight. Each task reads whole cache lines of a few output channels.
template <class At>
Buffer<float> in_panels(Device& device, int lanes, int (*panel_vectors)(int64_t), int64_t outs,
                        int64_t ins, int64_t volume, const At& at) {
  const int64_t width = round_up(outs, device.kernels.lanes);
  const auto packed = device.buffer<float>(volume * ins * width);
  const int64_t grain = std::max<int64_t>(8, kValueGrain / (volume * width));
  device.threads.run_ranges(ins, grain, [&](int64_t begin, int64_t end, int) {
    for (int64_t first = 0, count; first < width; first += count) {
      count = panel_vectors((width - first) / lanes) * lanes;
      const int64_t real = std::min(count, outs - first);
      for (int64_t offset = 0; offset < volume; ++offset) {
        float* next = &packed[(offset * width + first) * ins + begin * count];
        for (int64_t in = begin; in < end; ++in, next += count) {
          for (int64_t out = 0; out < real; ++out) next[out] = at(first + out, in, offset);
          std::fill(next + real, next + count, 0.0f);
        }
      }
    }
  });
  return packed;
}

// The pairs of a tile whose outputs lie in a range of its rows.
struct TilePart {
  TilePart(const TilePairs& whole, int64_t volume, int64_t first, int64_t end) {
    for (const int64_t row : {first, end}) {
      for (int64_t offset = 0; offset < volume; ++offset) {
        const uint16_t* targets = whole.targets;
        const auto* starts = whole.offset_starts + offset;
        bounds.push_back(std::lower_bound(targets + starts[0], targets + starts[1], row) - targets);
      }
    }
  }

  std::vector<uint32_t> bounds;  // Each kernel offset's start, and then each one's end.
};

// A task's output rows, which lie in one tile.
struct RowRange {
  int64_t first;
  int64_t rows;
};

// Threads share a tile that has many of the pairs, so that they finish together.
inline std::vector<RowRange> cut_tiles(const KernelMap& map, int64_t threads) {
  std::vector<RowRange> ranges;
  for (size_t tile = 0; tile < map.tiles.size(); ++tile) {
    const int64_t pairs = map.tiles[tile].offset_starts[map.volume], rows = map.tile_rows(tile);
    int64_t parts = 1;
    while (parts < kMostTileParts && parts * map.pairs < pairs * 6 * (threads - 1)) parts *= 2;
    const int64_t size = (rows + parts - 1) / parts;
    for (int64_t first = 0; first < rows; first += size) {
      ranges.push_back({int64_t(tile) * kTileRows + first, std::min(size, rows - first)});
    }
  }
  return ranges;
}

// Packed weights, as the walk over tiles needs them.
struct TileWeights {
  const float* values;
  int64_t width;       // Output channels, padded to whole vectors.
  int64_t per_offset;  // The floats for each kernel offset, which are a pair's multiply-adds too.
};

// Calls accumulate(product) for each tile, and then run_epilogue(sums, first output row, rows).
template <class Accumulate, class RunEpilogue>
void sum_tiles(Device& device, const Matrix& input, const KernelMap& map,
               const TileWeights& weights, const Accumulate& accumulate,
               const RunEpilogue& run_epilogue, const EpilogueRows& epilogue_rows) {
  const int64_t threads = device.threads.size(), width = weights.width;
  const bool is_large = map.pairs * weights.per_offset >= kFewestSharedProducts;
  const std::vector<RowRange> ranges = cut_tiles(map, is_large ? threads : 1);
  const int64_t offsets_at_once =
      1 + kProductsBetweenCheckpoints / (kTileRows * weights.per_offset);
  // Sums stay in the worker's cache until the epilogue writes each output row, once.
  std::vector<Buffer<float>> scratch(threads);
  device.threads.run(ranges.size(), [&](int64_t task, int worker) {
    const int64_t tile = ranges[task].first / kTileRows, first = ranges[task].first % kTileRows;
    const int64_t rows = ranges[task].rows;
    const bool is_part = rows < map.tile_rows(tile);
    Buffer<float>& sums = scratch[worker];
    if (!sums.data()) sums = device.buffer<float>(map.tile_rows(0) * width);
    std::fill_n(&sums[first * width], rows * width, 0.0f);
    const TilePairs& whole = map.tiles[tile];
    const TilePart part(whole, is_part ? map.volume : 0, first, first + rows);
    Lookahead ahead =
        is_part ? Lookahead{} : plan_lookahead(input, map, tile, weights.per_offset, epilogue_rows);
    for (int64_t offset = 0; offset < map.volume; offset += offsets_at_once) {
      if (offset > 0) ThreadPool::checkpoint();
      const uint32_t* starts = is_part ? part.bounds.data() : whole.offset_starts;
      accumulate(TileProduct{{starts + offset, whole.sources, whole.targets},
                             starts + offset + (is_part ? map.volume : 1),
                             std::min(offsets_at_once, map.volume - offset),
                             input.data(),
                             input.channels,
                             weights.values + offset * weights.per_offset,
                             width,
                             sums.data(),
                             &ahead});
    }
    run_epilogue(&sums[first * width], tile * kTileRows + first, rows);
  });
}

}  // namespace spcli::cpu
