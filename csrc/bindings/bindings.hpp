#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <vector>

#include "common/error.hpp"
#include "cpu/pointwise.hpp"

namespace spcli::bindings {

namespace py = pybind11;

void bind_sites(py::module_& module);
void bind_layers(py::module_& module);
void bind_voxelize(py::module_& module);

template <class T>
using Array = py::array_t<T, py::array::c_style>;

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

template <class Work>
auto without_gil(const Work& work) {
  const py::gil_scoped_release release;
  return work();
}

}  // namespace spcli::bindings
