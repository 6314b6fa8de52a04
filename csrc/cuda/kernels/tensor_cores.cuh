// The fp16 and bf16 convolution. A warp owns 32 rows, and gathers them straight into fragments: the
// order of a step's 16 channels is free, so a lane takes four adjacent ones with one load, and the
// weights are packed to match. Warps never wait for each other, and each skips its own absent taps.
#pragma once

#include "cuda/kernels/accumulate.cuh"

namespace spcli::cuda {

constexpr int kWarpRows = 32;
constexpr int kNarrowThreads = 128;
constexpr int kNarrowTileRows = kNarrowThreads / kWarpLanes * kWarpRows;

struct NarrowProduct {
  MapView map;
  const uint2* input;    // [row][step][lane % 4]: four channels each.
  const uint4* weights;  // [tap][step][16 output channels][lane]: the fragments of two products.
  uint32_t* output;      // If not null, the result as the next layer's `input`.
  int steps;
  int width;
};

template <Precision Type, int Columns>
__global__ void __launch_bounds__(kNarrowThreads)
    convolve_narrow(NarrowProduct product, Epilogue epilogue) {
  const MapView& map = product.map;
  const int lane = threadIdx.x % kWarpLanes, quarter = lane % 4,
            first_column = blockIdx.y * Columns;
  const int64_t first_slot = int64_t{blockIdx.x} * kNarrowTileRows + (threadIdx.x - lane);
  const Word present = across_warp(map.mask(first_slot + lane), Either{});
  int rows[4];
#pragma unroll
  for (int r = 0; r < 4; ++r) rows[r] = map.row(first_slot + 8 * r + lane / 4);

  float sums[2][Columns / 8][4] = {};
  for (int tap = 0; tap < map.taps; ++tap) {
    if (!(present & map.bit(tap))) continue;
    int sources[4];
#pragma unroll
    for (int r = 0; r < 4; ++r) sources[r] = map.source(rows[r], tap);
    const int64_t per_step = product.width / 16 * kWarpLanes;
    const uint4* weights =
        product.weights + int64_t{tap} * product.steps * per_step + first_column / 16 * kWarpLanes;
#pragma unroll 2
    for (int step = 0; step < product.steps; ++step, weights += per_step) {
      uint2 values[4] = {};
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        if (sources[r] < 0) continue;
        values[r] = product.input[(int64_t{sources[r]} * product.steps + step) * 4 + quarter];
      }
#pragma unroll
      for (int n = 0; n < Columns / 16; ++n) {
        const uint4 b = weights[n * kWarpLanes + lane];
#pragma unroll
        for (int m = 0; m < 2; ++m) {
          const uint2 upper = values[2 * m], lower = values[2 * m + 1];
          const uint32_t a[4] = {upper.x, lower.x, upper.y, lower.y};
          multiply_fragments<Type>(sums[m][2 * n], a, b.x, b.y);
          multiply_fragments<Type>(sums[m][2 * n + 1], a, b.z, b.w);
        }
      }
    }
  }

  const int stored_pairs = divide_up(epilogue.channels, kStepChannels) * kStepChannels / 2;
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    if (rows[r] < 0) continue;
#pragma unroll
    for (int n = 0; n < Columns / 8; ++n) {
      const int channel = first_column + 8 * n + 2 * quarter;
      float pair[2] = {};
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        if (channel + c >= epilogue.channels) continue;
        pair[c] = finish(epilogue, sums[r / 2][n][r % 2 * 2 + c], rows[r], channel + c);
      }
      if (product.output && channel / 2 < stored_pairs) {
        product.output[int64_t{rows[r]} * stored_pairs + channel / 2] =
            pack_pair<Type>(pair[0], pair[1]);
      }
    }
  }
}

}  // namespace spcli::cuda
