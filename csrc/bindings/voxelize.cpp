#include "cpu/voxelize.hpp"

#include <optional>

#include "bindings/bindings.hpp"

namespace spcli::bindings {
namespace {

using namespace cpu;

py::tuple voxelize_columns(Device& device, const std::vector<py::array>& position,
                           const std::vector<py::array>& features,
                           const std::optional<Array<bool>>& selected, const VoxelGrid& grid) {
  const Points points = to_points(position, features, selected);
  const Voxels voxels = without_gil([&] { return voxelize(device, points, grid); });
  return py::make_tuple(
      voxels.sites, to_array(voxels.features, {voxels.sites.size(), py::ssize_t(features.size())}),
      to_array(voxels.point_voxel, {points.count}), to_dict(voxels.counts), voxels.shift);
}

}  // namespace

void bind_voxelize(py::module_& module) { module.def("voxelize", &voxelize_columns); }

}  // namespace spcli::bindings
