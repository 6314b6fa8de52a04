#include <optional>

#include "bindings/bindings.hpp"
#include "cpu/kernel_map.hpp"
#include "cpu/output_sites.hpp"

namespace spcli::bindings {
namespace {

using namespace cpu;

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
  return output_sites(device, input, geometry, to_extent(shape, input.axes()));
}

}  // namespace

void bind_sites(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> released;
  py::class_<Sites>(module, "Sites")
      .def("__len__", &Sites::size)
      .def_property_readonly("extent",
                             [](const Sites& sites) { return to_spans(sites.layout().box()); });
  py::class_<KernelMap>(module, "KernelMap");
  module.def("count_pairs", [](Device&, const KernelMap& map) { return map.pairs; });
  module.def("pack_sites", &pack);
  module.def("unpack_sites", &unpack);
  module.def(
      "same_sites", [](Device&, const Sites& a, const Sites& b) { return same_sites(a, b); },
      released);
  module.def("unite_sites", &unite_sites, released);
  module.def(
      "isolated_share",
      [](Device&, const Sites& sites, int64_t samples) { return isolated_share(sites, samples); },
      released);
  module.def("output_sites", &reach, released);
  module.def("build_kernel_map", &build_kernel_map, released);
}

}  // namespace spcli::bindings
