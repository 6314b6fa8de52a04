#pragma once

#include "cuda/kernel_map.hpp"
#include "cuda/pointwise.hpp"

namespace spcli::cuda {

// Weights in the order in which one precision's kernel reads them.
struct PackedWeights {
  Precision precision;
  int64_t out_channels;
  int64_t in_channels;
  int64_t taps;
  int columns;  // The output channels of one block.
  int width;    // All of them, padded to whole blocks.
  Buffer<uint32_t> words;
};

// `weights` is [out_channels][in_channels * taps].
PackedWeights pack_weights(Device& device, const Matrix& weights, int64_t taps,
                           Precision precision);

Stages convolve(Device& device, const Matrix& input, const KernelMap& map,
                const PackedWeights& weights, const EpilogueRequest& request);

}  // namespace spcli::cuda
