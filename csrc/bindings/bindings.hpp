#pragma once

#include <memory>
#include <vector>

#include "bindings/shared.hpp"
#include "cpu/pointwise.hpp"

namespace spcli::bindings {

void bind_sites(py::module_& module);
void bind_layers(py::module_& module);
void bind_gradients(py::module_& module);
void bind_voxelize(py::module_& module);

// Hands a buffer to NumPy without a copy.
template <class T>
Array<T> to_array(const cpu::Buffer<T>& buffer, std::vector<py::ssize_t> shape) {
  using Owner = std::shared_ptr<void>;
  const py::capsule owner(new Owner(buffer.owner()),
                          [](void* held) { delete static_cast<Owner*>(held); });
  return Array<T>(std::move(shape), buffer.data(), owner);
}

inline cpu::Matrix to_matrix(const Array<float>& features) {
  require(features.ndim() == 2, "features are [rows, channels]");
  return {features.data(), features.shape(0), features.shape(1)};
}

}  // namespace spcli::bindings
