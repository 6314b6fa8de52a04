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
  int chunks;              // The number of 16-byte chunks in one row of input.
  Buffer<uint32_t> words;  // [output channel][kernel offset][chunk], as spconv stores them.
  std::optional<LayerTerms> terms = {};
};

// `weights` is [out_channels][in_channels * volume].
PackedWeights pack_weights(Device& device, const Matrix& weights, int64_t volume,
                           Precision precision);

// A layer whose parameters belong to another library, and must outlive the result. Its kernel reads
// the bias and the batch norm where they lie. So it does the weight, if that has the kernels'
// layout and precision, and else one launch packs it. `shape` is that of the weight: [out, in,
// volume]. `norm` is weight, bias, mean and variance.
PackedWeights pack_layer(Device& device, Strided weight, std::array<int64_t, 3> shape,
                         Precision precision, Strided bias, std::array<Strided, 4> norm, double eps,
                         bool rounds_as_torch);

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
