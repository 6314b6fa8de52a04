#pragma once

#include "cuda/kernel_map.hpp"
#include "cuda/pointwise.hpp"
#include "cuda/strided.hpp"

namespace spcli::cuda {

// Weights in the order in which the kernels read them.
struct PackedWeights {
  Precision precision;
  int64_t out_channels;
  int64_t in_channels;
  int64_t volume;
  int columns;             // The output channels of one block.
  int width;               // The output channels, padded to whole blocks.
  int chunks;              // The number of 16-byte chunks in one row of input.
  Buffer<uint32_t> words;  // [kernel offset][chunk][output channel], and then the terms.
  bool has_terms;

  // `width` values each of the layer's bias, scale and shift, or else of zeros, ones and zeros.
  const float* terms() const {
    return reinterpret_cast<const float*>(words.data()) + words.size() - 3 * width;
  }
};

// `weights` is [out_channels][in_channels * volume].
PackedWeights pack_weights(Device& device, const Matrix& weights, int64_t volume,
                           Precision precision);

// Packs a layer from where its parameters lie, with its bias and its batch norm, in one launch.
// `shape` is that of the weight: [out, in, volume]. `norm` is weight, bias, mean and variance.
// Its scale and shift are found in float64, or else as torch finds them on a CPU.
PackedWeights pack_layer(Device& device, Strided weight, std::array<int64_t, 3> shape,
                         Precision precision, Strided bias, std::array<Strided, 4> norm, double eps,
                         bool float32_terms);

// Rows of fp16 or bf16 values as features. They are copied only if they need padding.
Matrix rounded_features(Device& device, const Buffer<uint16_t>& values, int64_t rows,
                        int64_t channels, Precision precision);

Stages convolve(Device& device, const Matrix& input, const KernelMap& map,
                const PackedWeights& weights, const EpilogueRequest& request);

// `weights` is [channels][volume].
Stages convolve_depthwise(Device& device, const Matrix& input, const KernelMap& map,
                          const Matrix& weights, const EpilogueRequest& request);

// As on the CPU, but for rows of codes that are padded as int8.hpp says.
Matrix convolve_int8(Device& device, const Matrix& words, const KernelMap& map,
                     const PackedWeights& weights, const Matrix& terms,
                     const std::optional<Matrix>& residual, float residual_step, bool relu,
                     float output_factor);

// The multiply-adds that a convolution executes, those on absent neighbours and padding included.
int64_t count_executed(Device& device, const KernelMap& map, const PackedWeights& weights);

}  // namespace spcli::cuda
