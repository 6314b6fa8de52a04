#pragma once

#include <vector>

#include "common/epilogue_request.hpp"
#include "cuda/sites.hpp"

namespace spcli::cuda {

// Row-major float32. A narrow layer also leaves a rounded copy, for the next one to gather from.
struct Matrix {
  Matrix(const Buffer<float>& given, int64_t row_count, int64_t channel_count)
      : values(given), rows(row_count), channels(channel_count) {}
  Matrix(Device& device, int64_t row_count, int64_t channel_count)
      : Matrix(Buffer<float>(device, row_count * channel_count), row_count, channel_count) {}

  float* data() const { return values.data(); }

  Buffer<float> values;
  int64_t rows;
  int64_t channels;
  Buffer<uint32_t> rounded;
  Precision rounded_to = Precision::kFp32;
};

using EpilogueRequest = BasicEpilogueRequest<Matrix>;
using Stages = EpilogueRequest::Stages;

Matrix apply_epilogue(Device& device, const Matrix& input, const EpilogueRequest& request);
void activate(Device& device, const Epilogue& epilogue, int64_t rows);

Matrix softmax(Device& device, const Matrix& input);
Matrix concatenate(Device& device, const std::vector<Matrix>& parts, Precisions read_as);

#include "common/row_layers.hpp"

}  // namespace spcli::cuda
