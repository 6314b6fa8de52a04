#pragma once

#include <vector>

#include "common/epilogue.hpp"
#include "cuda/memory.hpp"

namespace spcli::cuda {

// Row-major float32. A narrow layer also leaves a rounded copy, for the next one to gather from.
struct Matrix {
  Matrix(const Buffer<float>& given, int64_t row_count, int64_t channel_count)
      : values(given), rows(row_count), channels(channel_count) {}
  Matrix(Device& device, int64_t row_count, int64_t channel_count)
      : Matrix(Buffer<float>(device, row_count * channel_count), row_count, channel_count) {}

  Buffer<float> values;
  int64_t rows;
  int64_t channels;
  Buffer<uint32_t> rounded;
  Precision rounded_to = Precision::kFp32;
};

void apply_epilogue(Device& device, const Matrix& input, const Epilogue& epilogue);

// The one activation that kernels leave for afterwards.
void finish_sigmoid(Device& device, const Epilogue& epilogue, int64_t rows);

Matrix softmax(Device& device, const Matrix& input);
Matrix concatenate(Device& device, const std::vector<Matrix>& parts);

}  // namespace spcli::cuda
