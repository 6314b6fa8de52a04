#pragma once

#include <utility>
#include <vector>

#include "common/epilogue_request.hpp"
#include "cpu/matrix.hpp"
#include "cpu/sites.hpp"

namespace spcli::cpu {

using EpilogueRequest = BasicEpilogueRequest<Matrix>;
using Stages = EpilogueRequest::Stages;

// A separate norm, add or activation runs the convolution's epilogue, so fusing changes no bit.
Matrix apply_epilogue(Device& device, const Matrix& input, const EpilogueRequest& request);

Matrix softmax(Device& device, const Matrix& input);
Matrix concatenate(Device& device, const std::vector<Matrix>& parts);

// The nearest values of that precision, still stored as float32.
Matrix round_values(Device& device, const Matrix& input, Precision precision);

#include "common/row_layers.hpp"

}  // namespace spcli::cpu
