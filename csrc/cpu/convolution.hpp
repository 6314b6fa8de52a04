#pragma once

#include "cpu/copying.hpp"
#include "cpu/kernel_map.hpp"
#include "cpu/pointwise.hpp"

namespace spcli::cpu {

// Weights in the order in which one set of kernels reads them.
struct PackedWeights {
  const Kernels* kernels;
  int64_t out_channels;
  int64_t in_channels;
  int64_t volume;
  int64_t width;
  Buffer<float> values;  // Either of these two orders may be empty.
  Buffer<float> for_skipping;
  const Bf16Kernels* bf16 = nullptr;
  Precision precision = Precision::kFp32;
  const Int8Products* int8 = nullptr;
};

// The input and map of weights that are used once, and so need only the order that is faster there.
using OnlyCall = std::optional<std::pair<Matrix, const KernelMap*>>;

PackedWeights pack_fp32_weights(Device& device, const float* weights, const WeightLayout& layout,
                                const OnlyCall& call = {});

// `weights` is [out_channels][in_channels * volume]. bf16 uses the processor's own products, if it
// has any. Otherwise a low precision rounds the operands and multiplies them as float32.
// For int8 the weights are already codes.
PackedWeights pack_weights(Device& device, const Matrix& weights, int64_t volume,
                           Precision precision);

PackedWeights pack_bf16_weights(Device& device, const Bf16Kernels& unit, const Matrix& weights,
                                int64_t volume);

Stages convolve(Device& device, const Matrix& input, const KernelMap& map,
                const PackedWeights& weights, const EpilogueRequest& request);

// Each channel reads only itself. `weights` is [channels][volume].
Stages convolve_depthwise(Device& device, const Matrix& input, const KernelMap& map,
                          const Matrix& weights, const EpilogueRequest& request);

// The multiply-adds that convolve() leaves out, because their input is zero.
int64_t count_skipped_products(Device& device, const Matrix& input, const KernelMap& map,
                               const PackedWeights& weights);

}  // namespace spcli::cpu
