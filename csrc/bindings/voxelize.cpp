#include "cpu/voxelize.hpp"

#include <optional>

#include "bindings/bindings.hpp"

namespace spcli::bindings {
namespace {

using namespace cpu;
using namespace py::literals;

std::vector<Column> to_columns(const std::vector<py::array>& arrays, int64_t count) {
  std::vector<Column> columns;
  for (const py::array& array : arrays) {
    const bool is_double = py::isinstance<py::array_t<double>>(array);
    require(is_double || py::isinstance<py::array_t<float>>(array), "columns are native floats");
    require(array.ndim() == 1 && array.size() == count, "columns hold one value for each point");
    columns.push_back({static_cast<const char*>(array.data()), array.strides(0), is_double});
  }
  return columns;
}

py::tuple voxelize_columns(Device& device, const std::vector<py::array>& position,
                           const std::vector<py::array>& features,
                           const std::optional<Array<bool>>& selected, const VoxelGrid& grid) {
  const int64_t count = position.at(0).size();
  require(!selected || selected->size() == count, "the selection holds one value for each point");
  const Points points{count, to_columns(position, count), to_columns(features, count),
                      selected ? selected->data() : nullptr};
  const Voxels voxels = without_gil([&] { return voxelize(device, points, grid); });
  const PointCounts& counts = voxels.counts;
  return py::make_tuple(
      voxels.sites, to_array(voxels.features, {voxels.sites.size(), py::ssize_t(features.size())}),
      to_array(voxels.point_voxel, {count}),
      py::dict("kept"_a = counts.kept, "non_finite"_a = counts.non_finite,
               "cropped"_a = counts.cropped, "out_of_range"_a = counts.out_of_range,
               "over_point_cap"_a = counts.over_point_cap,
               "over_voxel_cap"_a = counts.over_voxel_cap),
      voxels.shift);
}

}  // namespace

void bind_voxelize(py::module_& module) {
  py::class_<VoxelGrid>(module, "VoxelGrid")
      .def(py::init<>())
      .def_readwrite("axes", &VoxelGrid::axes)
      .def_readwrite("size", &VoxelGrid::size)
      .def_readwrite("low", &VoxelGrid::low)
      .def_readwrite("cells", &VoxelGrid::cells)
      .def_readwrite("float32", &VoxelGrid::float32)
      .def_readwrite("nearest", &VoxelGrid::nearest)
      .def_readwrite("shift_to_minimum", &VoxelGrid::shift_to_minimum)
      .def_readwrite("max_points", &VoxelGrid::max_points)
      .def_readwrite("max_voxels", &VoxelGrid::max_voxels)
      .def_readwrite("reduction", &VoxelGrid::reduction);
  module.def("voxelize", &voxelize_columns);
}

}  // namespace spcli::bindings
