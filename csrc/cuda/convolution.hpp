#pragma once

#include "cuda/kernel_map.hpp"
#include "cuda/pointwise.hpp"

namespace spcli::cuda {

// Weights in the order in which the kernels read them.
struct PackedWeights {
  Precision precision;
  int64_t out_channels;
  int64_t in_channels;
  int64_t taps;
  int columns;             // The output channels of one block.
  int width;               // The output channels, padded to whole blocks.
  int chunks;              // The number of 16-byte chunks in one row of input.
  Buffer<uint32_t> words;  // [tap][chunk][output channel], and then `width` zeros and ones.
};

// `weights` is [out_channels][in_channels * taps].
PackedWeights pack_weights(Device& device, const Matrix& weights, int64_t taps,
                           Precision precision);

Stages convolve(Device& device, const Matrix& input, const KernelMap& map,
                const PackedWeights& weights, const EpilogueRequest& request);

// As on the CPU, but for rows of codes that are padded as int8.hpp says.
Matrix convolve_int8(Device& device, const Matrix& words, const KernelMap& map,
                     const PackedWeights& weights, const Matrix& terms,
                     const std::optional<Matrix>& residual, float residual_step, bool relu,
                     float output_factor);

// The multiply-adds that a convolution executes, those on absent neighbours and padding included.
int64_t count_executed(Device& device, const KernelMap& map, const PackedWeights& weights);

}  // namespace spcli::cuda
