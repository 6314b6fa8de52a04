// Conversions from Python values to the cores' types. spcli/_operations.pyi uses the same names.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "common/epilogue_request.hpp"
#include "common/voxel_grid.hpp"

namespace spcli::bindings {

namespace py = pybind11;

template <class T>
using Array = py::array_t<T, py::array::c_style>;
using PerAxis = std::vector<int64_t>;

// Each specialization has the Python type's name, and a function that reads a value of that type.
template <class T>
struct FromPython;

// An attribute's name, made once: making it for each call would cost more than the lookup.
inline py::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

template <class Enum, size_t Count>
Enum from_name(py::handle given, const char* const (&names)[Count]) {
  const auto name = given.cast<std::string_view>();
  for (size_t index = 0; index < Count; ++index) {
    if (name == names[index]) return static_cast<Enum>(index);
  }
  throw std::invalid_argument("the core does not know '" + std::string(name) + "'");
}

template <>
struct FromPython<Reduction> {
  static constexpr char kName[] = "str";
  static Reduction read(py::handle given) {
    return from_name<Reduction>(given, {"mean", "sum", "max", "first", "max_from_zero"});
  }
};

template <>
struct FromPython<Precision> {
  static constexpr char kName[] = "Precision";
  static Precision read(py::handle given) {
    return from_name<Precision>(given, {"fp32", "fp16", "bf16", "int8"});
  }
};

template <>
struct FromPython<Precisions> {
  static constexpr char kName[] = "Collection[Precision]";
  static Precisions read(py::handle given) {
    Precisions precisions{0};
    for (py::handle each : given) {
      precisions.bits |= Precisions::bit(FromPython<Precision>::read(each));
    }
    return precisions;
  }
};

template <>
struct FromPython<Activation> {
  static constexpr char kName[] = "Activation | None";
  static Activation read(py::handle given) {
    if (given.is_none()) return {};
    static const py::handle fields[] = {interned("kind"), interned("settings")};
    const auto name = given.attr(fields[0]).cast<std::string>();
    const auto settings = given.attr(fields[1]).cast<std::vector<float>>();
    for (const ActivationName& known : kActivationNames) {
      if (name != known.name) continue;
      require(settings.size() == known.settings, "the activation has other settings");
      Activation activation{known.kind};
      std::copy(settings.begin(), settings.end(), activation.settings);
      return activation;
    }
    throw std::invalid_argument("the core has no activation '" + name + "'");
  }
};

template <>
struct FromPython<Geometry> {
  static constexpr char kName[] = "Geometry";
  static Geometry read(py::handle given) {
    static const py::handle fields[] = {interned("kernel"),     interned("stride"),
                                        interned("padding"),    interned("dilation"),
                                        interned("transposed"), interned("offsets")};
    const auto field = [&](int index) { return given.attr(fields[index]).cast<PerAxis>(); };
    const PerAxis kernel = field(0), stride = field(1), padding = field(2), dilation = field(3);
    const size_t axes = kernel.size();
    require(
        axes <= kAxes && stride.size() == axes && padding.size() == axes && dilation.size() == axes,
        "a geometry has one value for each axis");
    Geometry geometry{{}, given.attr(fields[4]).cast<bool>()};
    for (size_t axis = 0; axis < axes; ++axis) {
      require(kernel[axis] > 0 && stride[axis] > 0 && dilation[axis] > 0, "sizes must be positive");
      geometry.windows[kAxes - axes + axis] = {kernel[axis], stride[axis], padding[axis],
                                               dilation[axis]};
    }
    const py::object listed = given.attr(fields[5]);
    if (listed.is_none()) return geometry;
    for (const PerAxis& cell : listed.cast<std::vector<PerAxis>>()) {
      require(cell.size() == axes, "an offset has one value for each axis");
      Extent& offset = geometry.offsets.emplace_back();
      for (size_t axis = 0; axis < axes; ++axis) {
        require(cell[axis] >= 0 && cell[axis] < kernel[axis], "offsets lie inside the kernel");
        offset[kAxes - axes + axis] = cell[axis];
      }
    }
    require(!geometry.offsets.empty(), "a kernel needs an offset");
    return geometry;
  }
};

template <>
struct FromPython<VoxelGrid> {
  static constexpr char kName[] = "Grid";
  static VoxelGrid read(py::handle given) {
    const py::object settings = given.attr("settings");
    const auto is = [&](const char* name, const char* value) {
      return settings.attr(name).cast<std::string>() == value;
    };
    const auto cap = [&](const char* name) {
      return settings.attr(name).cast<std::optional<int64_t>>().value_or(INT64_MAX);
    };
    VoxelGrid grid;
    grid.axes = given.attr("axes").cast<int>();
    grid.size = per_axis<double>(given.attr("size"));
    grid.low = per_axis<double>(given.attr("low"));
    if (!given.attr("cells").is_none()) grid.cells = per_axis<int64_t>(given.attr("cells"));
    grid.float32 = is("arithmetic", "float32");
    grid.nearest = is("rounding", "nearest");
    grid.shift_to_minimum = is("origin", "min");
    grid.max_points = cap("max_points");
    grid.max_voxels = cap("max_voxels");
    grid.reduction = FromPython<Reduction>::read(settings.attr("reduce"));
    return grid;
  }

  template <class T>
  static std::array<T, kAxes> per_axis(py::handle given) {
    std::array<T, kAxes> values{};
    size_t axis = 0;
    for (py::handle value : given) values.at(axis++) = value.cast<T>();
    return values;
  }
};

inline std::optional<Extent> to_extent(const std::optional<PerAxis>& shape, int axes) {
  if (!shape) return std::nullopt;
  require(shape->size() == static_cast<size_t>(axes), "one size for each axis");
  Extent extent;
  extent.fill(1);
  std::copy_backward(shape->begin(), shape->end(), extent.end());
  return extent;
}

inline std::vector<Column> to_columns(const std::vector<py::array>& arrays, int64_t count) {
  std::vector<Column> columns;
  for (const py::array& array : arrays) {
    const bool is_double = py::isinstance<py::array_t<double>>(array);
    require(is_double || py::isinstance<py::array_t<float>>(array), "columns are native floats");
    require(array.ndim() == 1 && array.size() == count, "columns hold one value for each point");
    columns.push_back({static_cast<const char*>(array.data()), array.strides(0), is_double});
  }
  return columns;
}

// Hands memory to NumPy without a copy.
template <class T>
Array<T> to_array(const std::shared_ptr<void>& memory, std::vector<py::ssize_t> shape) {
  using Owner = std::shared_ptr<void>;
  const py::capsule owner(new Owner(memory), [](void* held) { delete static_cast<Owner*>(held); });
  return Array<T>(std::move(shape), static_cast<T*>(memory.get()), owner);
}

}  // namespace spcli::bindings

namespace pybind11::detail {

template <class T>
struct ReadFromPython {
  PYBIND11_TYPE_CASTER(T, const_name(spcli::bindings::FromPython<T>::kName));

  bool load(handle given, bool) {
    value = spcli::bindings::FromPython<T>::read(given);
    return true;
  }
};

template <>
struct type_caster<spcli::Activation> : ReadFromPython<spcli::Activation> {};
template <>
struct type_caster<spcli::Geometry> : ReadFromPython<spcli::Geometry> {};
template <>
struct type_caster<spcli::Precision> : ReadFromPython<spcli::Precision> {};
template <>
struct type_caster<spcli::Precisions> : ReadFromPython<spcli::Precisions> {};
template <>
struct type_caster<spcli::Reduction> : ReadFromPython<spcli::Reduction> {};
template <>
struct type_caster<spcli::VoxelGrid> : ReadFromPython<spcli::VoxelGrid> {};

}  // namespace pybind11::detail
