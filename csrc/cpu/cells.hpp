#pragma once

#include "common/voxel_grid.hpp"
#include "cpu/sort.hpp"

namespace spcli::cpu {

// The points that fall on the grid, by cell and then in the order of the file.
struct SortedPoints {
  KeyLayout layout;
  KeyedRows items;
  PointCounts counts;  // Of the points that were dropped.
  Extent shift;
};

SortedPoints sort_into_cells(Device& device, const Points& points, const VoxelGrid& grid);

}  // namespace spcli::cpu
