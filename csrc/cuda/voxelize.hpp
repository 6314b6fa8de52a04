#pragma once

#include "common/voxel_grid.hpp"
#include "cuda/pointwise.hpp"
#include "cuda/sites.hpp"

namespace spcli::cuda {

struct Voxels {
  Sites sites;
  Matrix features;
  Buffer<int32_t> point_voxel;  // Each point's row, or -1 where it was dropped.
  PointCounts counts;
  Extent shift;  // What was subtracted from the cells' coordinates, in the user's order of axes.
};

// `points` are on the host.
Voxels voxelize(Device& device, const Points& points, const VoxelGrid& grid);

}  // namespace spcli::cuda
