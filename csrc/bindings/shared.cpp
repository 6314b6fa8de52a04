#include "bindings/shared.hpp"

namespace spcli::bindings {
namespace {

Geometry make_geometry(const PerAxis& kernel, const PerAxis& stride, const PerAxis& padding,
                       const PerAxis& dilation, bool transposed) {
  const size_t axes = kernel.size();
  require(
      axes <= kAxes && stride.size() == axes && padding.size() == axes && dilation.size() == axes,
      "a geometry has one value for each axis");
  Geometry geometry{{}, transposed};
  for (size_t axis = 0; axis < axes; ++axis) {
    require(kernel[axis] > 0 && stride[axis] > 0 && dilation[axis] > 0, "sizes must be positive");
    geometry.windows[kAxes - axes + axis] = {kernel[axis], stride[axis], padding[axis],
                                             dilation[axis]};
  }
  return geometry;
}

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

}  // namespace

std::optional<Extent> to_extent(const std::optional<PerAxis>& shape, int axes) {
  if (!shape) return std::nullopt;
  require(shape->size() == static_cast<size_t>(axes), "one size for each axis");
  Extent extent{1, 1, 1};
  std::copy_backward(shape->begin(), shape->end(), extent.end());
  return extent;
}

Points to_points(const std::vector<py::array>& position, const std::vector<py::array>& features,
                 const std::optional<Array<bool>>& selected) {
  const int64_t count = position.at(0).size();
  require(!selected || selected->size() == count, "the selection holds one value for each point");
  return {count, to_columns(position, count), to_columns(features, count),
          selected ? selected->data() : nullptr};
}

py::dict to_dict(const PointCounts& counts) {
  using namespace py::literals;
  return py::dict("kept"_a = counts.kept, "non_finite"_a = counts.non_finite,
                  "cropped"_a = counts.cropped, "out_of_range"_a = counts.out_of_range,
                  "over_point_cap"_a = counts.over_point_cap,
                  "over_voxel_cap"_a = counts.over_voxel_cap);
}

void bind_shared_types(py::module_& module) {
  py::register_local_exception<InputError>(module, "InputError");
  py::enum_<Activation>(module, "Activation", py::module_local())
      .value("none", Activation::kNone)
      .value("relu", Activation::kRelu)
      .value("leaky_relu", Activation::kLeakyRelu)
      .value("sigmoid", Activation::kSigmoid);
  py::enum_<Reduction>(module, "Reduction", py::module_local())
      .value("mean", Reduction::kMean)
      .value("sum", Reduction::kSum)
      .value("max", Reduction::kMax)
      .value("first", Reduction::kFirst);
  py::enum_<Precision>(module, "Precision", py::module_local())
      .value("fp32", Precision::kFp32)
      .value("fp16", Precision::kFp16)
      .value("bf16", Precision::kBf16);
  py::class_<Geometry>(module, "Geometry", py::module_local()).def(py::init(&make_geometry));
  py::class_<VoxelGrid>(module, "VoxelGrid", py::module_local())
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
}

}  // namespace spcli::bindings
