#pragma once

#include <utility>
#include <vector>

#include "cuda/matrix.hpp"
#include "cuda/sites.hpp"

namespace spcli::cuda {

using EpilogueRequest = BasicEpilogueRequest<Matrix>;
using Stages = EpilogueRequest::Stages;

// Any epilogue, a value at a time. The rows of `sums` may be wider than the result's.
void run_epilogue(Device& device, const Matrix& sums, const Epilogue& steps, const Matrix& result);

Matrix apply_epilogue(Device& device, const Matrix& input, const EpilogueRequest& request);
Matrix softmax(Device& device, const Matrix& input);
Matrix concatenate(Device& device, const std::vector<Matrix>& parts);

#include "common/row_layers.hpp"

}  // namespace spcli::cuda
