// What the CPU's module and the GPU's have in common. Each registers its own copy.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <vector>

#include "common/voxel_grid.hpp"

namespace spcli::bindings {

namespace py = pybind11;

template <class T>
using Array = py::array_t<T, py::array::c_style>;
using PerAxis = std::vector<int64_t>;

void bind_shared_types(py::module_& module);

std::optional<Extent> to_extent(const std::optional<PerAxis>& shape, int axes);
Points to_points(const std::vector<py::array>& position, const std::vector<py::array>& features,
                 const std::optional<Array<bool>>& selected);
py::dict to_dict(const PointCounts& counts);

template <class Work>
auto without_gil(const Work& work) {
  const py::gil_scoped_release release;
  return work();
}

inline std::array<std::array<int64_t, 2>, kAxes> to_spans(const Box& box) {
  return {{{box.low[1], box.high[1]}, {box.low[2], box.high[2]}, {box.low[3], box.high[3]}}};
}

}  // namespace spcli::bindings
