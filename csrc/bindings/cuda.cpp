// The module `_cuda`. Loading it does not touch the driver; making a Device does.
#include <map>

#include "bindings/values.hpp"
#include "cuda/convolution.hpp"
#include "cuda/gradients.hpp"
#include "cuda/output_sites.hpp"
#include "cuda/pooling.hpp"
#include "cuda/voxelize.hpp"

namespace spcli::bindings {
namespace {

using namespace cuda;

template <class Work, class... Arguments>
auto run_on(Device& device, const Work& work, const Arguments&...) {
  const py::gil_scoped_release release;
  try {
    const Device::Current current(device);
    return work();
  } catch (const DeviceError& error) {
    throw DeviceError("cuda:" + std::to_string(device.index()) + ": " + error.what());
  }
}

template <class T>
Array<T> to_host(Device& device, const Buffer<T>& buffer, std::vector<py::ssize_t> shape) {
  Array<T> array(std::move(shape));
  T* values = array.mutable_data();
  run_on(device, [&] { download(device, buffer, values); });
  return array;
}

int axes_of(const Sites& sites) { return sites.axes; }
const Box& box_of(const Sites& sites) { return sites.layout.box(); }

#include "bindings/operations.inl"

Matrix upload_matrix(Device& device, const Array<float>& values) {
  require(values.ndim() == 2, "features are [rows, channels]");
  const int64_t rows = values.shape(0), channels = values.shape(1);
  return run_on(device, [&] {
    return Matrix(upload(device, values.data(), rows * channels), rows, channels);
  });
}

Array<float> download_matrix(Device& device, const Matrix& matrix) {
  return to_host(device, matrix.values, {matrix.rows, matrix.channels});
}

// Another library's memory. The matrix keeps the object that owns it alive.
Matrix borrow(Device&, py::object, uintptr_t address, int64_t rows, int64_t channels) {
  require(address % 16 == 0, "kernels read features sixteen bytes at a time");
  return {Buffer<float>(reinterpret_cast<float*>(address), rows * channels), rows, channels};
}

void bind_module(py::module_& module) {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const DeviceError& error) {
      py::set_error(py::module_::import("spcli.errors").attr("DeviceError"), error.what());
    }
  });
  bind_types(module);
  const py::module_local local;
  py::class_<Matrix>(module, "Matrix", local)
      .def_property_readonly("shape",
                             [](const Matrix& m) { return std::make_pair(m.rows, m.channels); })
      .def_property_readonly("address",
                             [](const Matrix& m) { return reinterpret_cast<uintptr_t>(m.data()); });
  py::class_<Device, std::shared_ptr<Device>> device(module, "Device", local);
  device.def(py::init<int, std::optional<uintptr_t>>(), py::call_guard<py::gil_scoped_release>())
      .def("name", &Device::name)
      .def("capability", &Device::capability)
      .def("synchronize", [](Device& self) { run_on(self, [&] { self.synchronize(); }); })
      .def("upload", &upload_matrix)
      .def("download", &download_matrix)
      .def("borrow", &borrow, py::keep_alive<0, 2>());
  bind_operations(device);
  module.def("device_count", &device_count);
  module.attr("toolkit") = version_text(CUDART_VERSION);
}

}  // namespace
}  // namespace spcli::bindings

PYBIND11_MODULE(_cuda, module) { spcli::bindings::bind_module(module); }
