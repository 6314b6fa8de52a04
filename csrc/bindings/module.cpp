#include <string>

#include "bindings/bindings.hpp"
#include "common/lzf.hpp"

namespace spcli::bindings {
namespace {

using namespace cpu;

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* kernels : available_kernels()) names.emplace_back(kernels->name);
  return names;
}

std::unique_ptr<Device> make_device(const std::string& instruction_set, int threads,
                                    uintptr_t team) {
  for (const Kernels* kernels : available_kernels()) {
    if (instruction_set == kernels->name) {
      return std::make_unique<Device>(*kernels, threads, reinterpret_cast<ThreadPool::Team>(team));
    }
  }
  throw InputError("this processor cannot run " + instruction_set);
}

Array<uint8_t> expand(const Array<uint8_t>& stream, py::ssize_t size) {
  Array<uint8_t> output(size);
  uint8_t* target = output.mutable_data();
  if (!without_gil([&] { return expand_lzf(stream.data(), stream.size(), target, size); })) {
    throw InputError("the compressed data is damaged");
  }
  return output;
}

void bind_device(py::module_& module) {
  py::class_<Device>(module, "Device")
      .def(py::init(&make_device))
      .def("limit_memory", [](Device& device, size_t bytes) { device.memory->limit(bytes); });
  module.def("instruction_sets", &instruction_sets);
  module.def("expand_lzf", &expand);
  module.attr("compiler") = SPCLI_COMPILER;
}

}  // namespace
}  // namespace spcli::bindings

PYBIND11_MODULE(_core, module) {
  using namespace spcli::bindings;
  bind_shared_types(module);
  bind_device(module);
  bind_sites(module);
  bind_layers(module);
  bind_gradients(module);
  bind_voxelize(module);
}
