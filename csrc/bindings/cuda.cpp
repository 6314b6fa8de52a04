// The module `_cuda`. Loading it does not touch the driver; making a Device does.
#include <map>

#include "bindings/values.hpp"
#include "cuda/batch_norm.hpp"
#include "cuda/convolution.hpp"
#include "cuda/gradients.hpp"
#include "cuda/int8.hpp"
#include "cuda/output_sites.hpp"
#include "cuda/pooling.hpp"
#include "cuda/voxelize.hpp"

template <>
struct spcli::bindings::FromPython<spcli::cuda::Strided> {
  static constexpr char kName[] = "Strided | None";
  static cuda::Strided read(py::handle given) {
    if (given.is_none()) return {};
    const auto [owner, address, type, strides] =
        given.cast<std::tuple<py::object, uintptr_t, Precision, PerAxis>>();
    require(strides.size() <= 3 && type != Precision::kInt8,
            "a parameter is floats on up to 3 axes");
    cuda::Strided values{reinterpret_cast<const void*>(address), type};
    std::copy(strides.begin(), strides.end(), values.strides);
    return values;
  }
};

template <>
struct pybind11::detail::type_caster<spcli::cuda::Strided> : ReadFromPython<spcli::cuda::Strided> {
};

namespace spcli::bindings {
namespace {

using namespace cuda;

template <class T>
void share(const Buffer<T>& buffer, Device& device) {
  if (buffer.block()) buffer.block()->share_with(device);
}

// Sites, maps and packed weights are cached, and so may have been made on another stream.
void share(const Sites& sites, Device& device) { share(sites.keys, device); }
void share(const KernelMap& map, Device& device) { share(map.storage, device); }
void share(const PackedWeights& weights, Device& device) { share(weights.words, device); }
template <class Other>
void share(const Other&, Device&) {}

template <class Work, class... Arguments>
auto run_on(Device& device, const Work& work, const Arguments&... arguments) {
  const py::gil_scoped_release release;
  try {
    const CurrentGpu current(device.index());
    (share(arguments, device), ...);
    return work();
  } catch (const DeviceError& error) {
    throw DeviceError("cuda:" + std::to_string(device.index()) + ": " + error.what());
  }
}

// The returned array is a view of the pinned memory that the GPU wrote to.
template <class T>
Array<T> to_host(Device& device, const Buffer<T>& buffer, std::vector<py::ssize_t> shape) {
  const auto copy = [&] {
    const std::shared_ptr<void> memory = device.pinned().allocate(buffer.size() * sizeof(T));
    download(device, buffer, static_cast<T*>(memory.get()));
    return memory;
  };
  return to_array<T>(run_on(device, copy, buffer), std::move(shape));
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
  return to_host(device, matrix.as_fp32(), {matrix.rows, matrix.channels});
}

// A reference that any thread may drop.
std::shared_ptr<py::object> hold(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            const py::gil_scoped_acquire acquire;
            delete held;
          }};
}

// `allocate(bytes)` gives an object that owns the memory, and its address.
std::shared_ptr<Device> make_guest_device(int index, uintptr_t stream, py::function allocate) {
  const auto lend = [function = hold(std::move(allocate))](size_t bytes) {
    const py::gil_scoped_acquire acquire;
    auto [owner, address] = (*function)(bytes).cast<std::pair<py::object, uintptr_t>>();
    return Loan{reinterpret_cast<void*>(address), hold(std::move(owner))};
  };
  return std::make_shared<Device>(index, Host{stream, lend});
}

Matrix borrow(Device& device, py::object owner, uintptr_t address, int64_t rows, int64_t channels,
              Precision precision) {
  require(address % 16 == 0, "kernels read features sixteen bytes at a time");
  const auto held = hold(std::move(owner));
  if (precision == Precision::kFp32) {
    return {Buffer<float>(reinterpret_cast<float*>(address), rows * channels, held), rows,
            channels};
  }
  const Buffer<uint16_t> values(reinterpret_cast<uint16_t*>(address), rows * channels, held);
  return method(rounded_features)(device, values, rows, channels, precision);
}

// The object that owns the values, if a host allocated them, and the name of their precision.
std::pair<py::object, std::string> stored(const Matrix& matrix) {
  const bool is_half = matrix.is_only_rounded();
  const std::shared_ptr<Block>& block = is_half ? matrix.rounded.block() : matrix.values.block();
  const auto* owner = block ? static_cast<py::object*>(block->lender().get()) : nullptr;
  const char* half_name = matrix.rounded_to == Precision::kFp16 ? "fp16" : "bf16";
  return {owner ? *owner : py::none(), is_half ? half_name : "fp32"};
}

Matrix device_coords(Device& device, const Sites& sites) {
  return {Buffer<float>(unpack_sites(device, sites)), sites.size(), 1 + sites.axes};
}

// Finished values that another library reads in place, on streams that the core does not know.
// So freeing them waits for the whole GPU.
struct Exported {
  Exported(std::shared_ptr<Block> given, Device& device)
      : block(std::move(given)), gpu(device.index()) {
    device.synchronize();
  }
  Exported(const Exported&) = delete;
  ~Exported() {
    const py::gil_scoped_release release;
    const CurrentGpu current(gpu);
    cudaDeviceSynchronize();
  }

  uintptr_t address() const { return block ? reinterpret_cast<uintptr_t>(block->data()) : 0; }

  std::shared_ptr<Block> block;
  int gpu;
};

std::unique_ptr<Exported> export_features(Device& device, const Matrix& matrix) {
  return std::make_unique<Exported>(matrix.as_fp32().block(), device);
}

Event record_event(Device& device) { return Event(device); }

double milliseconds_between(Device&, const Event& start, const Event& end) {
  return end.milliseconds_since(start);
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
      .def("stored", &stored);
  py::class_<Exported>(module, "Exported", local).def("address", &Exported::address);
  py::class_<NormStatistics>(module, "NormStatistics", local)
      .def_readonly("scale", &NormStatistics::scale)
      .def_readonly("shift", &NormStatistics::shift);
  py::class_<Event>(module, "Event", local);
  py::class_<Device, std::shared_ptr<Device>> device(module, "Device", local);
  device.def("name", &Device::name)
      .def("has_bf16", &Device::has_bf16)
      .def_readwrite("narrows_tiles", &Device::narrows_tiles)
      .def("synchronize", [](Device& self) { run_on(self, [&] { self.synchronize(); }); })
      .def("record_event", method(record_event))
      .def("milliseconds_between", method(milliseconds_between))
      .def("upload", &upload_matrix)
      .def("download", &download_matrix)
      .def("borrow", &borrow)
      .def("export_features", method(export_features))
      .def("device_coords", method(device_coords))
      // The result points into the weight, the bias and the norm.
      .def("pack_layer", method(pack_layer), py::keep_alive<0, 2>(), py::keep_alive<0, 5>(),
           py::keep_alive<0, 6>())
      .def("norm_statistics", method(norm_statistics))
      .def("norm_gradients", method(norm_gradients))
      .def("count_executed", method(count_executed));
  bind_operations(device);
  module.def(
      "open_device", [](int index) { return std::make_shared<Device>(index, std::nullopt); },
      py::call_guard<py::gil_scoped_release>());
  module.def("open_guest_device", &make_guest_device);
  module.def("device_count", &device_count);
  module.attr("toolkit") = version_text(CUDART_VERSION);
}

}  // namespace
}  // namespace spcli::bindings

PYBIND11_MODULE(_cuda, module) { spcli::bindings::bind_module(module); }
