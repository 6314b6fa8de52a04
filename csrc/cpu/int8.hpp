// int8 codes are stored in a Matrix of 32-bit words, with four channels in each.
#pragma once

#include "cpu/convolution.hpp"

namespace spcli::cpu {

Matrix quantize(Device& device, const Matrix& values, float factor);

Matrix dequantize(Device& device, const Matrix& words, int64_t channels, float step);

Matrix concatenate_codes(Device& device, const std::vector<Matrix>& parts,
                         const std::vector<int64_t>& channels);

// `codes` is [out_channels][in_channels * volume], as whole floats.
PackedWeights pack_int8_weights(Device& device, const Int8Products& products, const Matrix& codes,
                                int64_t volume);

// `terms` is [multiplier, bias, scale, shift][out_channels]. The residual is floats if its step is
// zero, and so is the result if its factor is.
Matrix convolve_int8(Device& device, const Matrix& words, const KernelMap& map,
                     const PackedWeights& weights, const Matrix& terms,
                     const std::optional<Matrix>& residual, float residual_step, bool relu,
                     float output_factor);

}  // namespace spcli::cpu
