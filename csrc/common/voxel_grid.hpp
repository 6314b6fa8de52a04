#pragma once

#include <array>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "common/key_layout.hpp"
#include "common/numerics.hpp"

namespace spcli {

// One field of a cloud, read in place. It may be interleaved with others, and unaligned.
struct Column {
  const char* data;
  int64_t stride;
  bool is_double;

  SPCLI_ANYWHERE double operator[](int64_t point) const {
    return is_double ? at<double>(point) : at<float>(point);
  }

  template <class T>
  SPCLI_ANYWHERE T at(int64_t point) const {
    T value;
    memcpy(&value, data + point * stride, sizeof value);
    return value;
  }
};

// Per-axis settings are in the user's order of axes, with any unused axis last.
struct VoxelGrid {
  int axes = 3;
  std::array<double, kAxes> size{};
  std::array<double, kAxes> low{};
  std::optional<Extent> cells;  // Absent for an unbounded grid.
  bool float32 = false;
  bool nearest = false;
  bool shift_to_minimum = false;
  int64_t max_points = INT64_MAX;
  int64_t max_voxels = INT64_MAX;
  Reduction reduction = Reduction::kMean;
};

// A position in cells, before rounding. Multiplying by a reciprocal instead of dividing would move
// points between voxels.
SPCLI_ANYWHERE static inline double in_cells(double position, double low, double size,
                                             bool float32) {
  if (!float32) return (position - low) / size;
  return (static_cast<float>(position) - static_cast<float>(low)) / static_cast<float>(size);
}

// Beyond this a double cannot be rounded by the sum below, and no grid reaches that far.
constexpr double kFarthestCell = 0x1p51;

// Ties go to even. std::floor and std::rint are library calls on baseline x86-64.
SPCLI_ANYWHERE static inline double round_to_cell(double cells, bool nearest) {
  const double rounded = (cells + 0x1.8p52) - 0x1.8p52;
  return rounded - (rounded > cells ? (nearest ? 0.0 : 1.0) : 0.0);
}

struct Points {
  int64_t count;
  std::vector<Column> position;  // One for each axis of the grid.
  std::vector<Column> features;
  const bool* selected;  // Null selects all.
};

inline void check_points(const Points& points, const VoxelGrid& grid) {
  require(grid.axes >= 2 && grid.axes <= kAxes, "a grid has two to four axes");
  require(points.position.size() == static_cast<size_t>(grid.axes), "one column for each axis");
  require(grid.max_points > 0 && grid.max_voxels > 0, "caps must be positive");
  if (points.count > INT32_MAX) {
    throw InputError(std::to_string(points.count) + " points are more than the limit of 2^31 - 1");
  }
}

enum class Fate { kOnGrid, kNonFinite, kCropped, kOutOfRange };

constexpr char kTooFar[] = "a point lies over 2^51 voxels from the origin, far beyond int32";

// Sets `cell`, in the core's order of axes, for a point on the grid. An unbounded grid's range ends
// at kFarthestCell.
SPCLI_ANYWHERE inline Fate place_point(const VoxelGrid& grid, const Column* position,
                                       const Column* features, int64_t channels,
                                       const bool* selected, int64_t point, Extent& cell) {
  bool finite = true, inside = true;
  double cells[kAxes] = {};
  for (int64_t c = 0; c < channels; ++c) finite &= fabs(features[c][point]) <= FLT_MAX;
  for (int axis = 0; axis < grid.axes; ++axis) {
    const double at = position[axis][point];
    finite &= fabs(at) <= DBL_MAX;
    const double exact = in_cells(at, grid.low[axis], grid.size[axis], grid.float32);
    const double index = round_to_cell(exact, grid.nearest);
    inside &=
        grid.cells ? (index >= 0) & (index < (*grid.cells)[axis]) : fabs(index) < kFarthestCell;
    cells[kAxes - grid.axes + axis] = index;
  }
  if (!finite) return Fate::kNonFinite;
  if (selected && !selected[point]) return Fate::kCropped;
  if (!inside) return Fate::kOutOfRange;
  for (int axis = 0; axis < kAxes; ++axis) cell[axis] = static_cast<int64_t>(cells[axis]);
  return Fate::kOnGrid;
}

// Applies `origin: min` to the box of the cells, and returns what is to be subtracted from each.
inline Extent shift_box(Box& box, const VoxelGrid& grid) {
  Extent shift{};
  for (int axis = 0; axis < kAxes && grid.shift_to_minimum && !box.empty(); ++axis) {
    shift[axis] = std::exchange(box.low[1 + axis], 0);
    box.high[1 + axis] -= shift[axis];
  }
  return shift;
}

inline Extent real_axes_first(Extent values, int axes) {
  std::rotate(values.begin(), values.begin() + (kAxes - axes), values.end());
  return values;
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
