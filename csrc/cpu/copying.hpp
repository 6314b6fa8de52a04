// Moving values between the layouts of another library and those of the kernels.
#pragma once

#include <array>

#include "cpu/matrix.hpp"

namespace spcli::cpu {

// A number for each axis of an array. Steps count floats, and may be negative.
using Axes = std::array<int64_t, 3>;

// Copies an array to one with other steps, on the calling thread.
void copy_strided(const Axes& sizes, const float* from, Axes from_steps, float* to, Axes to_steps);

// Row i of the result is the input's row rows[i]. `rows` holds the bits of int32 values.
Matrix take_rows(Device& device, const Matrix& input, const Matrix& rows);

// Whether two ranges of memory hold the same bytes.
bool same_bytes(Device& device, uintptr_t a, uintptr_t b, int64_t bytes);

}  // namespace spcli::cpu
