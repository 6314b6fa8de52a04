#pragma once

#include "cpu/kernel_map.hpp"

namespace spcli::cpu {

// Weights in the order in which one set of kernels reads them.
struct PackedWeights {
  const Kernels* kernels;
  int64_t out_channels;
  int64_t in_channels;
  int64_t taps;
  int64_t width;
  Buffer<float> values;
  Buffer<float> for_skipping;  // Empty unless skipping zeros can pay.
  const Bf16Kernels* bf16 = nullptr;
};

// `weights` is [out_channels][in_channels][taps].
PackedWeights pack_weights(Device& device, const float* weights, int64_t out_channels,
                           int64_t in_channels, int64_t taps);

// Rounds them. A convolution with these rounds its input too.
PackedWeights pack_bf16_weights(Device& device, const Bf16Kernels& unit, const float* weights,
                                int64_t out_channels, int64_t in_channels, int64_t taps);

// `input` is [map.input_rows][weights.in_channels]. The results go where the epilogue says.
void convolve(Device& device, const float* input, const KernelMap& map,
              const PackedWeights& weights, const Epilogue& epilogue);

}  // namespace spcli::cpu
