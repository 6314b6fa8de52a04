#pragma once

#include "common/epilogue_request.hpp"
#include "cuda/memory.hpp"

namespace spcli::cuda {

// Tensor cores take this many input channels at a time.
constexpr int64_t kTensorCoreChannels = 16;

// Row-major features: as float32, rounded for the tensor cores, or both.
struct Matrix {
  Matrix(const Buffer<float>& given, int64_t row_count, int64_t channel_count)
      : values(given), rows(row_count), channels(channel_count) {}
  Matrix(Device& device, int64_t row_count, int64_t channel_count)
      : Matrix(Buffer<float>(device, row_count * channel_count), row_count, channel_count) {}

  // With room for the forms that will be read. Readers round for themselves where rows need
  // padding.
  Matrix(Device& device, int64_t row_count, int64_t channel_count, Precisions read_as)
      : rows(row_count), channels(channel_count) {
    for (const Precision low : {Precision::kFp16, Precision::kBf16}) {
      if (read_as.has(low) && channels % kTensorCoreChannels == 0) rounded_to = low;
    }
    const bool is_rounded = rounded_to != Precision::kFp32;
    if (is_rounded) rounded = Buffer<uint32_t>(device, rows * channels / 2);
    if (!is_rounded || read_as.bits != Precisions::bit(rounded_to)) {
      values = Buffer<float>(device, rows * channels);
    }
  }

  bool is_only_rounded() const { return rounded_to != Precision::kFp32 && values.size() == 0; }

  const Buffer<float>& as_fp32() const {
    require(values.size() == rows * channels, "these features were not kept as float32");
    return values;
  }
  float* data() const { return as_fp32().data(); }

  Buffer<float> values;
  int64_t rows;
  int64_t channels;
  // Pairs of values, in rows that are padded for the tensor cores. A convolution that finds none
  // makes them, and leaves them here.
  mutable Buffer<uint32_t> rounded;
  mutable Precision rounded_to = Precision::kFp32;
};

}  // namespace spcli::cuda
