#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <optional>

#include "common/geometry.hpp"
#include "common/numerics.hpp"

namespace spcli {

// One field of a cloud, read where it lies: perhaps interleaved with others, and unaligned.
struct Column {
  const char* data;
  int64_t stride;
  bool is_double;

  double operator[](int64_t point) const {
    return is_double ? at<double>(point) : at<float>(point);
  }

  template <class T>
  T at(int64_t point) const {
    T value;
    std::memcpy(&value, data + point * stride, sizeof value);
    return value;
  }
};

// Per-axis settings hold the real axes first.
struct VoxelGrid {
  int axes = kAxes;
  std::array<double, kAxes> size{};
  std::array<double, kAxes> low{};
  std::optional<Extent> cells;  // Unbounded without them.
  bool float32 = false;
  bool nearest = false;
  bool shift_to_minimum = false;
  int64_t max_points = INT64_MAX;
  int64_t max_voxels = INT64_MAX;
  Reduction reduction = Reduction::kMean;
};

// A position in cells, before rounding. It truly divides: a reciprocal moves points between voxels.
static inline double in_cells(double position, double low, double size, bool float32) {
  if (!float32) return (position - low) / size;
  return (static_cast<float>(position) - static_cast<float>(low)) / static_cast<float>(size);
}

// Beyond this a double cannot be rounded by the sum below, and no grid reaches that far.
constexpr double kFarthestCell = 0x1p51;

// Ties go to even. std::floor and std::rint are library calls on baseline x86-64.
static inline double round_to_cell(double cells, bool nearest) {
  const double rounded = (cells + 0x1.8p52) - 0x1.8p52;
  return rounded - static_cast<double>(!nearest & (rounded > cells));
}

struct PointCounts {
  int64_t kept = 0;
  int64_t non_finite = 0;
  int64_t cropped = 0;
  int64_t out_of_range = 0;
  int64_t over_point_cap = 0;
  int64_t over_voxel_cap = 0;
};

}  // namespace spcli
