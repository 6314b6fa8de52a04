// Moving values between the layouts of another library and those of the kernels.
#pragma once

#include <array>
#include <vector>

#include "cpu/matrix.hpp"

namespace spcli::cpu {

// A number for each axis of an array. Steps count floats, and may be negative.
using Axes = std::array<int64_t, 3>;

// Copies an array to one with other steps, on the calling thread.
void copy_strided(const Axes& sizes, const float* from, Axes from_steps, float* to, Axes to_steps);

// Where each of a convolution's weights lies in memory, counted in floats from the first.
struct WeightLayout {
  // From the sizes and steps of the axes [out, in, *kernel].
  WeightLayout(const std::vector<int64_t>& sizes, const std::vector<int64_t>& steps);

  int64_t volume() const { return offsets.size(); }

  int64_t outs, ins, out_step, in_step;
  std::vector<int64_t> offsets;  // The place of each kernel offset.
  // 1 or -1 if the kernel offsets are adjacent, and so are best copied together. Otherwise 0.
  int64_t offset_step = 0;
};

// Row i of the result is the input's row rows[i]. `rows` holds the bits of int32 values.
Matrix take_rows(Device& device, const Matrix& input, const Matrix& rows);

// Copies `count` adjacent rows to the output's rows `rows`, on the calling thread.
void put_rows(const float* from, int64_t count, const Matrix& output, const uint32_t* rows);

Buffer<uint8_t> copy_bytes(Device& device, const uint8_t* from, int64_t size);

bool same_bytes(Device& device, const uint8_t* a, const uint8_t* b, int64_t size);

}  // namespace spcli::cpu
