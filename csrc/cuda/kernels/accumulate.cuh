// The float32 convolution: an implicit GEMM in which a block owns a tile of the output. Each sum is
// one thread's chain of fused multiply-adds, over taps and then channels, as on the CPU. An absent
// neighbour is a row of zeros, which changes no sum since weights are finite.
#pragma once

#include "cuda/kernel_map.hpp"
#include "cuda/kernels/launch.cuh"
#include "cuda/kernels/pointwise.cuh"
#include "cuda/kernels/primitives.cuh"

namespace spcli::cuda {

constexpr int kTileRows = 128;
constexpr int kTileThreads = 256;
constexpr int kStepChannels = 16;

struct Product {
  MapView map;
  const float* input;
  const float* weights;  // [tap][input channel, padded to whole steps][output channel, padded]
  int in_channels;
  int width;
};

// Four channels of one row, with zeros for an absent row and beyond the last channel.
__device__ inline float4 gather(const Product& product, int source, int channel) {
  if (source < 0 || channel >= product.in_channels) return {0, 0, 0, 0};
  const float* at = product.input + int64_t{source} * product.in_channels + channel;
  if (product.in_channels % 4 == 0) return *reinterpret_cast<const float4*>(at);
  const int left = product.in_channels - channel;
  return {at[0], left > 1 ? at[1] : 0, left > 2 ? at[2] : 0, left > 3 ? at[3] : 0};
}

template <int Columns>
__global__ void __launch_bounds__(kTileThreads) convolve_fp32(Product product, Epilogue epilogue) {
  constexpr int kAcross = Columns / 4, kRows = kTileRows * kAcross / kTileThreads;
  // Channel-major, so that a thread's rows are adjacent. The padding spreads stores over banks.
  auto& inputs = shared<struct Inputs, float[kStepChannels][kTileRows + 4]>();
  auto& weights = shared<struct Weights, float4[kStepChannels][kAcross]>();
  auto& masks = shared<struct Masks, Word[kTileThreads / kWarpLanes]>();

  const MapView& map = product.map;
  const int thread = threadIdx.x, first_column = blockIdx.y * Columns;
  const int64_t first_slot = int64_t{blockIdx.x} * kTileRows;
  // Two threads fetch each row, eight channels each.
  const int fetched_slot = thread / 2, fetched_channel = thread % 2 * 8;
  const int fetched_row = map.row(first_slot + fetched_slot);
  const Word own = across_warp(map.mask(first_slot + fetched_slot), Either{});
  if (thread % kWarpLanes == 0) masks[thread / kWarpLanes] = own;
  __syncthreads();  // Every warp's mask is stored.
  Word present = 0;
  for (const Word mask : masks) present |= mask;

  const int row = thread / kAcross * kRows, across = thread % kAcross;
  const int64_t padded_channels = divide_up(product.in_channels, kStepChannels) * kStepChannels;
  float sums[kRows][4] = {};
  for (int tap = 0; tap < map.taps; ++tap) {
    if (!(present & map.bit(tap))) continue;
    const int source = map.source(fetched_row, tap);
    for (int first = 0; first < product.in_channels; first += kStepChannels) {
      // Fetched before the barrier, so that the wait for memory overlaps the last step's sums.
      const float4 low = gather(product, source, first + fetched_channel);
      const float4 high = gather(product, source, first + fetched_channel + 4);
      const bool fetches_weights = thread < kStepChannels * kAcross;
      float4 weight{};
      if (fetches_weights) {
        const int64_t line = tap * padded_channels + first + thread / kAcross;
        const float* at = product.weights + line * product.width + first_column;
        weight = reinterpret_cast<const float4*>(at)[across];
      }
      __syncthreads();  // The last step's values have been read.
      const float fetched[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
      for (int c = 0; c < 8; ++c) inputs[fetched_channel + c][fetched_slot] = fetched[c];
      if (fetches_weights) weights[thread / kAcross][across] = weight;
      __syncthreads();  // This step's values are stored.
#pragma unroll
      for (int c = 0; c < kStepChannels; ++c) {
        if (c % 4 == 0 && first + c >= product.in_channels) break;
        const float4 w = weights[c][across];
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const float value = inputs[c][row + r];
          sums[r][0] = fmaf(value, w.x, sums[r][0]);
          sums[r][1] = fmaf(value, w.y, sums[r][1]);
          sums[r][2] = fmaf(value, w.z, sums[r][2]);
          sums[r][3] = fmaf(value, w.w, sums[r][3]);
        }
      }
    }
  }

#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const int target = map.row(first_slot + row + r);
    if (target < 0) continue;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const int channel = first_column + 4 * across + c;
      if (channel < epilogue.channels) finish(epilogue, sums[r][c], target, channel);
    }
  }
}

}  // namespace spcli::cuda
