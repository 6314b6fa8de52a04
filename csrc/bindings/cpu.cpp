// The module `_core`. Its features are NumPy arrays.
#include <map>

#include "bindings/values.hpp"
#include "common/lzf.hpp"
#include "cpu/convolution.hpp"
#include "cpu/gradients.hpp"
#include "cpu/int8.hpp"
#include "cpu/output_sites.hpp"
#include "cpu/pooling.hpp"
#include "cpu/voxelize.hpp"

namespace pybind11::detail {

template <>
struct type_caster<spcli::cpu::Matrix> {
  using Matrix = spcli::cpu::Matrix;
  using Floats = spcli::bindings::Array<float>;

  static constexpr auto name = const_name("Matrix");
  template <class T>
  using cast_op_type = movable_cast_op_type<T>;
  operator Matrix&() { return value; }
  operator Matrix&&() && { return std::move(value); }

  bool load(handle given, bool) {
    const Floats array =
        Floats::check_(given) ? reinterpret_borrow<Floats>(given) : Floats::ensure(given);
    if (!array || array.ndim() != 2) return false;
    if (!array.is(given)) loader_life_support::add_patient(array);
    value = Matrix(array.data(), array.shape(0), array.shape(1));
    return true;
  }

  static handle cast(const Matrix& matrix, return_value_policy, handle) {
    return spcli::bindings::to_array<float>(matrix.values.owner(), {matrix.rows, matrix.channels})
        .release();
  }

  Matrix value{nullptr, 0, 0};
};

}  // namespace pybind11::detail

namespace spcli::bindings {
namespace {

using namespace cpu;

template <class Work, class... Arguments>
auto run_on(Device&, const Work& work, const Arguments&...) {
  const py::gil_scoped_release release;
  return work();
}

template <class T>
Array<T> to_host(Device&, const Buffer<T>& buffer, std::vector<py::ssize_t> shape) {
  return to_array<T>(buffer.owner(), std::move(shape));
}

int axes_of(const Sites& sites) { return sites.axes(); }
const Box& box_of(const Sites& sites) { return sites.layout().box(); }

#include "bindings/operations.inl"

unsigned long main_thread = 0;

// Runs Python's signal handlers, which may raise. Only Python's main thread runs them.
void check_signals() {
  if (PyThread_get_thread_ident() != main_thread) return;
  const py::gil_scoped_acquire acquire;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* kernels : available_kernels()) names.emplace_back(kernels->name);
  return names;
}

std::unique_ptr<Device> make_device(const std::string& instruction_set, int threads,
                                    uintptr_t team) {
  for (const Kernels* kernels : available_kernels()) {
    if (instruction_set != kernels->name) continue;
    return std::make_unique<Device>(*kernels, threads, reinterpret_cast<ThreadPool::Team>(team),
                                    check_signals);
  }
  throw InputError("this processor cannot run " + instruction_set);
}

std::optional<std::string> bf16_unit(Device& device) {
  for (const Bf16Kernels* unit : available_bf16_kernels(device.kernels)) return unit->name;
  return std::nullopt;
}

using StridedArray = py::array_t<float, 0>;

WeightLayout layout_of(const StridedArray& weights) {
  std::vector<int64_t> steps(weights.strides(), weights.strides() + weights.ndim());
  for (int64_t& step : steps) step /= int64_t{sizeof(float)};
  return {{weights.shape(), weights.shape() + weights.ndim()}, steps};
}

PackedWeights pack_strided_weights(Device& device, const StridedArray& weights,
                                   const OnlyCall& call) {
  return method(pack_fp32_weights)(device, weights.data(), layout_of(weights), call);
}

Matrix weight_gradient_like(Device& device, const Matrix& input, const Matrix& gradient,
                            const KernelMap& map, const StridedArray& weights) {
  return method(weight_gradient_in)(device, input, gradient, map, layout_of(weights));
}

const uint8_t* bytes_at(uintptr_t address) { return reinterpret_cast<const uint8_t*>(address); }

Array<uint8_t> copy_memory(Device& device, uintptr_t address, int64_t size) {
  return to_host(device, method(copy_bytes)(device, bytes_at(address), size), {size});
}

bool memory_equals(Device& device, uintptr_t address, const Array<uint8_t>& copy) {
  return method(same_bytes)(device, bytes_at(address), copy.data(), copy.size());
}

Array<uint8_t> expand(const Array<uint8_t>& stream, py::ssize_t size) {
  Array<uint8_t> output(size);
  uint8_t* target = output.mutable_data();
  {
    const py::gil_scoped_release release;
    if (!expand_lzf(stream.data(), stream.size(), target, size)) {
      throw InputError("the compressed data is damaged");
    }
  }
  return output;
}

void bind_module(py::module_& module) {
  const py::object threading = py::module_::import("threading");
  main_thread = threading.attr("main_thread")().attr("ident").cast<unsigned long>();
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Cancelled&) {
      PyErr_SetNone(PyExc_KeyboardInterrupt);
    }
  });
  const py::object refusal = py::module_::import("spcli.errors").attr("SpcliError");
  py::exception<InputError>(module, "InputError", refusal);
  py::exception<SiteLimitError>(module, "SiteLimitError", refusal);
  bind_types(module);
  py::class_<Device> device(module, "Device", py::module_local());
  device.def(py::init(&make_device))
      .def("bf16_unit", &bf16_unit)
      .def("int8_unit", [](Device& self) { return available_int8_products(self.kernels)[0]->name; })
      .def("pack_strided_weights", &pack_strided_weights)
      .def("count_skipped_products", method(count_skipped_products))
      .def("start_recording", [](Device& self) { self.threads.start_recording(); })
      .def("stop_recording", [](Device& self) { return self.threads.stop_recording(); })
      .def("weight_gradient_like", &weight_gradient_like)
      .def("identity_kernel_map", method(identity_kernel_map))
      .def("take_rows", method(take_rows))
      .def("copy_memory", &copy_memory)
      .def("memory_equals", &memory_equals)
      .def("limit_memory", [](Device& self, size_t bytes) { self.memory->limit(bytes); })
      .def("cancel", [](Device& self) { self.threads.cancel(); });
  bind_operations(device);
  module.def("instruction_sets", &instruction_sets);
  module.def("expand_lzf", &expand);
  module.attr("compiler") = SPCLI_COMPILER;
}

}  // namespace
}  // namespace spcli::bindings

PYBIND11_MODULE(_core, module) { spcli::bindings::bind_module(module); }
