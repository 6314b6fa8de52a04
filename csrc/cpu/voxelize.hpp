#pragma once

#include <vector>

#include "common/voxel_grid.hpp"
#include "cpu/matrix.hpp"
#include "cpu/sites.hpp"

namespace spcli::cpu {

struct Voxels {
  Sites sites;
  Matrix features;
  Buffer<int32_t> point_voxel;  // Each point's row, or -1 where it was dropped.
  PointCounts counts;
  Extent shift;  // What was subtracted from the cells' coordinates, in the user's order of axes.
};

Voxels voxelize(Device& device, const Points& points, const VoxelGrid& grid);

}  // namespace spcli::cpu
