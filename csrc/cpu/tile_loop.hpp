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

inline int64_t round_up(int64_t value, int64_t step) { return (value + step - 1) / step * step; }

// `at(out, in, tap)` gives a weight. Each task reads whole cache lines of a few output channels.
template <class At>
Buffer<float> in_panels(Device& device, int lanes, int (*panel_vectors)(int64_t), int64_t outs,
                        int64_t ins, int64_t taps, const At& at) {
  const int64_t width = round_up(outs, device.kernels.lanes);
  const auto packed = device.buffer<float>(taps * ins * width);
  const int64_t grain = std::max<int64_t>(8, kValueGrain / (taps * width));
  device.threads.run_ranges(ins, grain, [&](int64_t begin, int64_t end, int) {
    for (int64_t first = 0, count; first < width; first += count) {
      count = panel_vectors((width - first) / lanes) * lanes;
      const int64_t real = std::min(count, outs - first);
      for (int64_t tap = 0; tap < taps; ++tap) {
        float* next = &packed[(tap * width + first) * ins + begin * count];
        for (int64_t in = begin; in < end; ++in, next += count) {
          for (int64_t out = 0; out < real; ++out) next[out] = at(first + out, in, tap);
          std::fill(next + real, next + count, 0.0f);
        }
      }
    }
  });
  return packed;
}

// The pairs of a tile whose outputs lie in a range of its rows.
struct TilePart {
  TilePart(const TilePairs& whole, int64_t taps, int64_t first, int64_t end) {
    for (const int64_t row : {first, end}) {
      for (int64_t tap = 0; tap < taps; ++tap) {
        const uint16_t* targets = whole.targets;
        const auto* starts = whole.tap_starts + tap;
        bounds.push_back(std::lower_bound(targets + starts[0], targets + starts[1], row) - targets);
      }
    }
  }

  std::vector<uint32_t> bounds;  // Each kernel offset's start, and then each one's end.
};

// Calls accumulate(product) for each tile, and then finish(sums, first output row, rows).
template <class Accumulate, class Finish>
void sum_tiles(Device& device, const Matrix& input, const KernelMap& map, const float* packed,
               int64_t width, const Accumulate& accumulate, const Finish& finish,
               const FinishedRows& finished) {
  // A coarse layer has too few tiles to keep many threads busy, so they share them.
  const int64_t tiles = map.tiles.size(), threads = device.threads.size(),
                channels = input.channels;
  int64_t parts = 1;
  const bool is_large = map.pairs * channels * width >= kFewestSharedProducts;
  while (is_large && parts < kMostTileParts && parts * tiles < 4 * (threads - 1)) parts *= 2;
  const int64_t taps_at_once = 1 + kProductsBetweenCheckpoints / (kTileRows * channels * width);
  // Sums stay in the worker's cache until the epilogue writes each output row, once.
  std::vector<Buffer<float>> scratch(threads);
  device.threads.run(tiles * parts, [&](int64_t task, int worker) {
    const int64_t tile = task / parts, first = task % parts * (kTileRows / parts);
    const int64_t rows = std::min(kTileRows / parts, map.tile_rows(tile) - first);
    if (rows <= 0) return;
    Buffer<float>& sums = scratch[worker];
    if (!sums.data()) sums = device.buffer<float>(map.tile_rows(0) * width);
    std::fill_n(&sums[first * width], rows * width, 0.0f);
    const TilePairs& whole = map.tiles[tile];
    const TilePart part(whole, parts > 1 ? map.taps : 0, first, first + rows);
    Lookahead ahead = parts > 1 ? Lookahead{} : plan_lookahead(input, map, tile, width, finished);
    for (int64_t tap = 0; tap < map.taps; tap += taps_at_once) {
      if (tap > 0) ThreadPool::checkpoint();
      const uint32_t* starts = parts > 1 ? part.bounds.data() : whole.tap_starts;
      accumulate(TileProduct{{starts + tap, whole.sources, whole.targets},
                             starts + tap + (parts > 1 ? map.taps : 1),
                             std::min(taps_at_once, map.taps - tap),
                             input.data(),
                             channels,
                             packed + tap * channels * width,
                             width,
                             sums.data(),
                             &ahead});
    }
    finish(&sums[first * width], tile * kTileRows + first, rows);
  });
}

}  // namespace spcli::cpu
