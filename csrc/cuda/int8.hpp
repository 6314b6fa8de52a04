// int8 codes are stored in a Matrix of words, and cpu/int8.hpp describes these operations. Here
// each row is padded with zeros to whole chunks of 16 bytes, which the convolution copies.
#pragma once

#include "cuda/matrix.hpp"

namespace spcli::cuda {

SPCLI_ANYWHERE constexpr int64_t words_for(int64_t channels) { return (channels + 15) / 16 * 4; }

Matrix quantize(Device& device, const Matrix& values, float factor);

Matrix dequantize(Device& device, const Matrix& words, int64_t channels, float step);

Matrix concatenate_codes(Device& device, const std::vector<Matrix>& parts,
                         const std::vector<int64_t>& channels);

}  // namespace spcli::cuda
