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

}  // namespace

PackedWeights pack_weights(Device& device, const float* weights, int64_t out_channels,
                           int64_t in_channels, int64_t taps) {
  require(out_channels > 0 && in_channels > 0 && taps > 0, "weights cannot be empty");
  const Kernels& kernels = device.kernels;
  const int64_t vectors = (out_channels + kernels.lanes - 1) / kernels.lanes;
  const int64_t width = vectors * kernels.lanes;
  const auto pack = [&](int (*panel_vectors)(int64_t)) {
    const auto packed = device.buffer<float>(taps * in_channels * width);
    device.threads.run(taps, [&](int64_t tap, int) {
      float* next = packed.data() + tap * in_channels * width;
      for (int64_t first = 0, end; first < width; first = end) {
        end = first + panel_vectors((width - first) / kernels.lanes) * kernels.lanes;
        for (int64_t in = 0; in < in_channels; ++in) {
          for (int64_t out = first; out < end; ++out) {
            *next++ = out < out_channels ? weights[(out * in_channels + in) * taps + tap] : 0;
          }
        }
      }
    });
    return packed;
  };
  const bool may_skip =
      kernels.skipping && vectors >= kFewestSkippingVectors && in_channels >= kFewestSkippingInputs;
  return {&kernels,
          out_channels,
          in_channels,
          taps,
          width,
          pack(kernels.panel_vectors),
          may_skip ? pack(kernels.skipping->panel_vectors) : Buffer<float>()};
}

void convolve(Device& device, const float* input, const KernelMap& map,
              const PackedWeights& weights, const Epilogue& epilogue) {
  const Kernels& kernels = device.kernels;
  require(weights.kernels == &kernels, "the weights were packed for other kernels");
  require(weights.taps == map.taps, "the weights and the map must have the same taps");
  const int64_t channels = weights.in_channels;
  const bool skip = weights.for_skipping.data() && has_many_zeros(input, map.input_rows, channels);
  const auto masks = skip ? find_nonzero(device, input, map.input_rows, channels) : Buffer<Mask>();
  const float* packed = (skip ? weights.for_skipping : weights.values).data();
  // Sums stay in the worker's cache until the epilogue writes each output row, once.
  std::vector<Buffer<float>> scratch(device.threads.size());
  device.threads.run(map.tiles.size(), [&](int64_t tile, int worker) {
    Buffer<float>& sums = scratch[worker];
    if (!sums.data()) sums = device.buffer<float>(map.tile_rows(0) * weights.width);
    const int64_t rows = map.tile_rows(tile);
    std::fill_n(sums.data(), rows * weights.width, 0.0f);
    const TileProduct product{map.tiles[tile], map.taps,      input,      channels,
                              packed,          weights.width, sums.data()};
    if (skip) {
      kernels.skipping->accumulate(product, masks.data());
    } else {
      kernels.accumulate(product);
    }
    kernels.finish(epilogue, sums.data(), weights.width, tile * kTileRows, rows);
  });
}

}  // namespace spcli::cpu
