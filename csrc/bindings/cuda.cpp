// The module `_cuda`. Loading it does not touch the driver; making a Device does.
#include "bindings/shared.hpp"
#include "cuda/convolution.hpp"
#include "cuda/gradients.hpp"
#include "cuda/output_sites.hpp"
#include "cuda/pooling.hpp"
#include "cuda/voxelize.hpp"

namespace spcli::bindings {
namespace {

using namespace cuda;
using Stages = std::array<std::optional<Matrix>, 4>;

template <class Work>
auto on(Device& device, const Work& work) {
  const py::gil_scoped_release release;
  const Device::Current current(device);
  return work();
}

template <class Result, class... Arguments>
auto on_device(Result (*function)(Device&, Arguments...)) {
  return [function](Device& device, Arguments... arguments) {
    return on(device, [&] { return function(device, arguments...); });
  };
}

template <class T>
Array<T> to_array(Device& device, const Buffer<T>& buffer, std::vector<py::ssize_t> shape) {
  Array<T> array(std::move(shape));
  T* values = array.mutable_data();
  on(device, [&] { download(device, buffer, values); });
  return array;
}

// An epilogue as Python states it.
struct EpilogueArrays {
  std::optional<Matrix> bias;
  std::optional<Matrix> scale;
  std::optional<Matrix> shift;
  std::optional<Matrix> residual;
  Activation activation;
  float slope;
  std::array<bool, 3> keep;
};

template <class Work>
Stages run_epilogue(Device& device, const EpilogueArrays& arrays, int64_t rows, int64_t channels,
                    const Work& work) {
  const auto read = [](const std::optional<Matrix>& given, int64_t size) -> const float* {
    require(!given || given->values.size() == size, "an epilogue's array has the wrong size");
    return given ? given->values.data() : nullptr;
  };
  require(arrays.scale.has_value() == arrays.shift.has_value(), "a norm has a scale and a shift");
  Stages stages;
  const auto stage = [&](int index) -> float* {
    if (index < 3 && !arrays.keep[index]) return nullptr;
    return stages[index].emplace(device, rows, channels).values.data();
  };
  const Epilogue epilogue{read(arrays.bias, channels),
                          stage(0),
                          read(arrays.scale, channels),
                          read(arrays.shift, channels),
                          stage(1),
                          read(arrays.residual, rows * channels),
                          stage(2),
                          arrays.activation,
                          arrays.slope,
                          stage(3),
                          channels};
  work(epilogue, *stages[3]);
  return stages;
}

Stages convolve_stages(Device& device, const Matrix& input, const KernelMap& map,
                       const PackedWeights& weights, const EpilogueArrays& arrays) {
  return run_epilogue(device, arrays, map.view.rows, weights.out_channels,
                      [&](const Epilogue& epilogue, Matrix& result) {
                        convolve(device, input, map, weights, epilogue, result);
                      });
}

Stages apply_stages(Device& device, const Matrix& input, const EpilogueArrays& arrays) {
  return run_epilogue(
      device, arrays, input.rows, input.channels,
      [&](const Epilogue& epilogue, Matrix&) { apply_epilogue(device, input, epilogue); });
}

void bind_transfers(py::module_& module) {
  module.def("upload", [](Device& device, const Array<float>& values) {
    require(values.ndim() == 2, "features are [rows, channels]");
    const int64_t rows = values.shape(0), channels = values.shape(1);
    return on(device, [&] {
      return Matrix(upload(device, values.data(), rows * channels), rows, channels);
    });
  });
  module.def("download", [](Device& device, const Matrix& matrix) {
    return to_array(device, matrix.values, {matrix.rows, matrix.channels});
  });
  module.def("pack_sites", [](Device& device, const Array<int32_t>& coords) {
    require(coords.ndim() == 2, "coordinates are [rows, 1 + axes]");
    const int64_t rows = coords.shape(0), axes = coords.shape(1) - 1;
    return on(device, [&] { return pack_sites(device, coords.data(), rows, axes); });
  });
  module.def("unpack_sites", [](Device& device, const Sites& sites) {
    return to_array(device, on_device(unpack_sites)(device, sites), {sites.size(), 1 + sites.axes});
  });
  // Torch's memory. The matrix keeps the tensor that owns it alive.
  module.def(
      "borrow",
      [](Device&, py::handle, uintptr_t address, int64_t rows, int64_t channels) {
        require(address % 16 == 0, "kernels read features sixteen bytes at a time");
        return Matrix(Buffer<float>(reinterpret_cast<float*>(address), rows * channels), rows,
                      channels);
      },
      py::keep_alive<0, 2>());
  module.def("voxelize", [](Device& device, const std::vector<py::array>& position,
                            const std::vector<py::array>& features,
                            const std::optional<Array<bool>>& selected, const VoxelGrid& grid) {
    const Points points = to_points(position, features, selected);
    const Voxels voxels = on_device(voxelize)(device, points, grid);
    return py::make_tuple(voxels.sites, voxels.features,
                          to_array(device, voxels.point_voxel, {points.count}),
                          to_dict(voxels.counts), voxels.shift);
  });
}

template <class Setting>
auto grouping(Pooled (*function)(Device&, const Sites&, const Matrix&, Setting)) {
  return [function](Device& device, const Sites& sites, const Matrix& input, Setting setting) {
    require(input.rows == sites.size(), "features need one row for each site");
    const Pooled pooled = on_device(function)(device, sites, input, setting);
    return std::make_pair(pooled.sites, pooled.features);
  };
}

void bind_operations(py::module_& module) {
  module.def("same_sites", on_device(same_sites));
  module.def("unite_sites", on_device(unite_sites));
  module.def("isolated_share", on_device(isolated_share));
  module.def("output_sites", [](Device& device, const Sites& input, const Geometry& geometry,
                                const std::optional<PerAxis>& shape) {
    return on_device(output_sites)(device, input, geometry, to_extent(shape, input.axes));
  });
  module.def("build_kernel_map", on_device(build_kernel_map));
  module.def("count_pairs", on_device(count_pairs));
  module.def("pack_weights", on_device(pack_weights));
  module.def("convolve", on_device(convolve_stages));
  module.def("apply_epilogue", on_device(apply_stages));
  module.def("softmax", on_device(softmax));
  module.def("concatenate", on_device(concatenate));
  module.def("pool", on_device(pool));
  module.def("pool_samples", grouping(pool_samples));
  module.def("pool_columns", grouping(pool_columns));
  module.def("stack_columns", grouping(stack_columns));
}

void bind_gradients(py::module_& module) {
  module.def("weight_gradient", on_device(weight_gradient));
  module.def("channel_sums", on_device(channel_sums));
  module.def("activation_gradient", on_device(activation_gradient));
  module.def("norm_gradient", on_device(norm_gradient));
  module.def("softmax_gradient", on_device(softmax_gradient));
  module.def("pool_gradient", on_device(pool_gradient));
  module.def("group_gradient", on_device(group_gradient));
  module.def("stack_gradient", on_device(stack_gradient));
}

void bind_types(py::module_& module) {
  using Optional = std::optional<Matrix>;
  const py::module_local local;
  py::register_local_exception<DeviceError>(module, "DeviceError");
  py::class_<Device, std::shared_ptr<Device>>(module, "Device", local)
      .def(py::init<int, std::optional<uintptr_t>>(), py::call_guard<py::gil_scoped_release>())
      .def_property_readonly("name", &Device::name)
      .def_property_readonly("capability", &Device::capability)
      .def("synchronize", [](Device& device) { on(device, [&] { device.synchronize(); }); });
  py::class_<Sites>(module, "Sites", local)
      .def("__len__", &Sites::size)
      .def_property_readonly("extent",
                             [](const Sites& sites) { return to_spans(sites.layout.box()); });
  py::class_<Matrix>(module, "Matrix", local)
      .def_property_readonly("shape",
                             [](const Matrix& m) { return std::make_pair(m.rows, m.channels); })
      .def_property_readonly(
          "address", [](const Matrix& m) { return reinterpret_cast<uintptr_t>(m.values.data()); });
  py::class_<KernelMap>(module, "KernelMap", local);
  py::class_<PackedWeights>(module, "PackedWeights", local);
  py::class_<EpilogueArrays>(module, "Epilogue", local)
      .def(py::init<Optional, Optional, Optional, Optional, Activation, float,
                    std::array<bool, 3>>());
  module.def("device_count", &device_count);
  module.attr("toolkit") = version_text(CUDART_VERSION);
}

}  // namespace
}  // namespace spcli::bindings

PYBIND11_MODULE(_cuda, module) {
  using namespace spcli::bindings;
  bind_shared_types(module);
  bind_types(module);
  bind_transfers(module);
  bind_operations(module);
  bind_gradients(module);
}
