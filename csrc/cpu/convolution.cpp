#include "cpu/convolution.hpp"

#include <algorithm>
#include <vector>

namespace spcli::cpu {
namespace {

// Skipping zeros pays with enough sums to hide the latency of each, and enough zeros to skip.
// Either way the bits are the same.
constexpr int64_t kFewestSkippingVectors = 6;
constexpr int64_t kFewestSkippingInputs = 32;
constexpr double kLeastZeroShare = 0.28;

constexpr int64_t kMostTileParts = 8;
constexpr int64_t kProductsBetweenCheckpoints = 1 << 26;

bool has_many_zeros(const float* input, int64_t rows, int64_t channels) {
  constexpr int64_t kSampledRows = 64;
  int64_t zeros = 0, values = 0;
  for (int64_t row = 0; row < rows; row += 1 + rows / kSampledRows, values += channels) {
    zeros += std::count(input + row * channels, input + (row + 1) * channels, 0.0f);
  }
  return zeros > kLeastZeroShare * values;
}

Buffer<Mask> find_nonzero(Device& device, const float* input, int64_t rows, int64_t channels) {
  const int64_t groups = (channels + kMaskChannels - 1) / kMaskChannels;
  const auto masks = device.buffer<Mask>(rows * groups);
  device.threads.run_ranges(rows, kTileRows, [&](int64_t begin, int64_t end, int) {
    device.kernels.skipping->find_nonzero(input + begin * channels, end - begin, channels,
                                          masks.data() + begin * groups);
  });
  return masks;
}

int64_t round_up(int64_t value, int64_t step) { return (value + step - 1) / step * step; }

int64_t words_of(const Bf16Kernels& unit, int64_t channels) {
  return round_up((channels + 1) / 2, unit.word_step);
}

Matrix to_words(Device& device, const Bf16Kernels& unit, const Matrix& input) {
  const Matrix words(device, input.rows, words_of(unit, input.channels));
  for_row_ranges(device, input, [&](int64_t first, int64_t rows) {
    unit.to_words(input.row(first), rows, input.channels, words.channels, words.row(first));
  });
  return words;
}

// `at(out, in, tap)` gives a weight. Each task reads whole cache lines of a few output channels.
template <class At>
Buffer<float> in_panels(Device& device, int (*panel_vectors)(int64_t), int64_t outs, int64_t ins,
                        int64_t taps, const At& at) {
  const int64_t lanes = device.kernels.lanes, width = round_up(outs, lanes);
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

// The pairs of a tile that end in some of its rows.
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

  std::vector<uint32_t> bounds;  // Each tap's start, and then each one's end.
};

}  // namespace

PackedWeights pack_fp32_weights(Device& device, const StridedWeights& weights) {
  const int64_t out_channels = weights.out_channels, in_channels = weights.in_channels;
  const int64_t taps = weights.taps;
  require(out_channels > 0 && in_channels > 0 && taps > 0, "weights cannot be empty");
  const Kernels& kernels = device.kernels;
  const int64_t width = round_up(out_channels, kernels.lanes);
  const auto pack = [&](int (*panel_vectors)(int64_t)) {
    return in_panels(
        device, panel_vectors, out_channels, in_channels, taps,
        [=](int64_t out, int64_t in, int64_t tap) {
          return weights
              .data[out * weights.out_step + in * weights.in_step + tap * weights.tap_step];
        });
  };
  const bool may_skip = kernels.skipping && width >= kFewestSkippingVectors * kernels.lanes &&
                        in_channels >= kFewestSkippingInputs;
  return {&kernels,
          out_channels,
          in_channels,
          taps,
          width,
          pack(kernels.panel_vectors),
          may_skip ? pack(kernels.skipping->panel_vectors) : Buffer<float>()};
}

PackedWeights pack_weights(Device& device, const Matrix& weights, int64_t taps,
                           Precision precision) {
  require(weights.values.size() > 0 && taps > 0 && weights.channels % taps == 0,
          "weights are [out, in * taps]");
  const Matrix rounded = round_values(device, weights, precision);
  if (precision == Precision::kBf16) {
    for (const Bf16Kernels* unit : available_bf16_kernels(device.kernels)) {
      if ((weights.channels / taps + 1) / 2 > unit->most_words) continue;
      return pack_bf16_weights(device, *unit, rounded, taps);
    }
  }
  PackedWeights packed = pack_fp32_weights(
      device,
      {rounded.data(), rounded.rows, rounded.channels / taps, taps, rounded.channels, taps, 1});
  packed.precision = precision;
  return packed;
}

PackedWeights pack_bf16_weights(Device& device, const Bf16Kernels& unit, const Matrix& native,
                                int64_t taps) {
  const float* weights = native.data();
  const int64_t out_channels = native.rows, in_channels = native.channels / taps;
  const int64_t words = words_of(unit, in_channels), lanes = device.kernels.lanes;
  require(lanes == 16 && words <= unit.most_words, "these bf16 kernels do not fit");
  const auto word_at = [&](int64_t out, int64_t word, int64_t tap) {
    float two[2] = {}, both;
    for (int64_t in = 2 * word; in < std::min(in_channels, 2 * word + 2); ++in) {
      two[in % 2] = weights[(out * in_channels + in) * taps + tap];
    }
    unit.to_words(two, 1, 2, 1, &both);
    return both;
  };
  const auto packed = in_panels(device, unit.panel_vectors, out_channels, words, taps, word_at);
  const int64_t width = round_up(out_channels, lanes);
  return {&device.kernels, out_channels,    in_channels, taps, width, packed, {},
          &unit,           Precision::kBf16};
}

Stages convolve(Device& device, const Matrix& features, const KernelMap& map,
                const PackedWeights& weights, const EpilogueRequest& request) {
  const Kernels& kernels = device.kernels;
  require(weights.kernels == &kernels, "the weights were packed for other kernels");
  require(weights.taps == map.taps, "the weights and the map must have the same taps");
  require_shape(features, map.input_rows, weights.in_channels);
  const Bf16Kernels* bf16 = weights.bf16;
  const Matrix operand =
      bf16 ? to_words(device, *bf16, features) : round_values(device, features, weights.precision);
  const float* input = operand.data();
  const int64_t channels = operand.channels;
  Stages stages;
  const Epilogue epilogue =
      request.prepare(Matrix(device, map.output_rows, weights.out_channels), device, stages);
  const bool skip = weights.for_skipping.data() && has_many_zeros(input, map.input_rows, channels);
  const auto masks = skip ? find_nonzero(device, input, map.input_rows, channels) : Buffer<Mask>();
  const float* packed = (skip ? weights.for_skipping : weights.values).data();
  // A coarse layer has too few tiles to keep many threads busy, so they share them.
  const int64_t tiles = map.tiles.size(), width = weights.width, threads = device.threads.size();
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
    for (int64_t tap = 0; tap < map.taps; tap += taps_at_once) {
      if (tap > 0) ThreadPool::checkpoint();
      const uint32_t* starts = parts > 1 ? part.bounds.data() : whole.tap_starts;
      const TileProduct product{{starts + tap, whole.sources, whole.targets},
                                starts + tap + (parts > 1 ? map.taps : 1),
                                std::min(taps_at_once, map.taps - tap),
                                input,
                                channels,
                                packed + tap * channels * width,
                                width,
                                sums.data()};
      if (skip) {
        kernels.skipping->accumulate(product, masks.data());
      } else {
        (bf16 ? bf16->accumulate : kernels.accumulate)(product);
      }
    }
    kernels.finish(epilogue, &sums[first * width], width, tile * kTileRows + first, rows);
  });
  return stages;
}

}  // namespace spcli::cpu
