#include "cpu/convolution.hpp"

#include <algorithm>
#include <vector>

namespace spcli::cpu {

PackedWeights pack_weights(Device& device, const float* weights, int64_t out_channels,
                           int64_t in_channels, int64_t taps) {
  require(out_channels > 0 && in_channels > 0 && taps > 0, "weights cannot be empty");
  const Kernels& kernels = device.kernels;
  const int64_t width = (out_channels + kernels.lanes - 1) / kernels.lanes * kernels.lanes;
  const auto packed = device.buffer<float>(taps * in_channels * width);
  device.threads.run(taps, [&](int64_t tap, int) {
    float* next = packed.data() + tap * in_channels * width;
    for (int64_t first = 0, end; first < width; first = end) {
      end = first + kernels.panel_vectors((width - first) / kernels.lanes) * kernels.lanes;
      for (int64_t in = 0; in < in_channels; ++in) {
        for (int64_t out = first; out < end; ++out) {
          *next++ = out < out_channels ? weights[(out * in_channels + in) * taps + tap] : 0;
        }
      }
    }
  });
  return {&kernels, out_channels, in_channels, taps, width, packed};
}

void convolve(Device& device, const float* input, const KernelMap& map,
              const PackedWeights& weights, const Epilogue& epilogue) {
  require(weights.kernels == &device.kernels, "the weights were packed for other kernels");
  require(weights.taps == map.taps, "the weights and the map must have the same taps");
  // Sums stay in the worker's cache until the epilogue writes each output row, once.
  std::vector<Buffer<float>> scratch(device.threads.size());
  device.threads.run(map.tiles.size(), [&](int64_t tile, int worker) {
    Buffer<float>& sums = scratch[worker];
    if (!sums.data()) sums = device.buffer<float>(map.tile_rows(0) * weights.width);
    const int64_t rows = map.tile_rows(tile);
    std::fill_n(sums.data(), rows * weights.width, 0.0f);
    device.kernels.accumulate({map.tiles[tile], map.taps, input, weights.in_channels,
                               weights.values.data(), weights.width, sums.data()});
    device.kernels.finish(epilogue, sums.data(), weights.width, tile * kTileRows, rows);
  });
}

}  // namespace spcli::cpu
