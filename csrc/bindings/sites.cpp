#include <optional>

#include "bindings/bindings.hpp"
#include "cpu/kernel_map.hpp"
#include "cpu/output_sites.hpp"

namespace spcli::bindings {
namespace {

using namespace cpu;
using PerAxis = std::vector<int64_t>;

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

Sites pack(Device& device, const Array<int32_t>& coords) {
  require(coords.ndim() == 2, "coordinates are [rows, 1 + axes]");
  const int64_t rows = coords.shape(0), axes = coords.shape(1) - 1;
  return without_gil([&] { return pack_sites(device, coords.data(), rows, axes); });
}

Array<int32_t> unpack(Device& device, const Sites& sites) {
  return to_array(without_gil([&] { return unpack_sites(device, sites); }),
                  {sites.size(), 1 + sites.axes()});
}

Sites reach(Device& device, const Sites& input, const Geometry& geometry,
            const std::optional<PerAxis>& shape) {
  std::optional<Extent> extent;
  if (shape) {
    require(shape->size() == static_cast<size_t>(input.axes()), "one size for each axis");
    extent = Extent{1, 1, 1};
    std::copy_backward(shape->begin(), shape->end(), extent->end());
  }
  return output_sites(device, input, geometry, extent);
}

}  // namespace

void bind_sites(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> released;
  py::class_<Geometry>(module, "Geometry").def(py::init(&make_geometry));
  py::class_<Sites>(module, "Sites").def("__len__", &Sites::size);
  py::class_<KernelMap>(module, "KernelMap").def_readonly("pairs", &KernelMap::pairs);
  module.def("pack_sites", &pack);
  module.def("unpack_sites", &unpack);
  module.def("same_sites", &same_sites, released);
  module.def("unite_sites", &unite_sites, released);
  module.def("isolated_share", &isolated_share, released);
  module.def("output_sites", &reach, released);
  module.def("build_kernel_map", &build_kernel_map, released);
}

}  // namespace spcli::bindings
