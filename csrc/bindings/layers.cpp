#include <array>
#include <optional>

#include "bindings/bindings.hpp"
#include "cpu/convolution.hpp"
#include "cpu/pooling.hpp"

namespace spcli::bindings {
namespace {

using namespace cpu;
using Floats = Array<float>;
using Stages = std::array<std::optional<Floats>, 4>;

// An epilogue as Python states it.
struct EpilogueArrays {
  std::optional<Floats> bias;
  std::optional<Floats> scale;
  std::optional<Floats> shift;
  std::optional<Floats> residual;
  Activation activation;
  float slope;
  std::array<bool, 3> keep;  // The values after the bias, the norm and the residual.
};

const float* checked(const std::optional<Floats>& array, int64_t size) {
  if (!array) return nullptr;
  require(array->size() == size, "an epilogue's array has the wrong size");
  return array->data();
}

// Allocates the kept stages and the output, and has `work` fill them.
template <class Work>
Stages run_epilogue(Device& device, const EpilogueArrays& arrays, int64_t rows, int64_t channels,
                    const Work& work) {
  require(arrays.scale.has_value() == arrays.shift.has_value(), "a norm has a scale and a shift");
  Stages stages;
  const auto stage = [&](int index, bool wanted) -> float* {
    if (!wanted) return nullptr;
    stages[index] = to_array(device.buffer<float>(rows * channels), {rows, channels});
    return stages[index]->mutable_data();
  };
  const Epilogue epilogue{checked(arrays.bias, channels),
                          stage(0, arrays.keep[0]),
                          checked(arrays.scale, channels),
                          checked(arrays.shift, channels),
                          stage(1, arrays.keep[1]),
                          checked(arrays.residual, rows * channels),
                          stage(2, arrays.keep[2]),
                          arrays.activation,
                          arrays.slope,
                          stage(3, true),
                          channels};
  without_gil([&] { work(epilogue); });
  return stages;
}

Matrix with_rows(const Floats& features, int64_t rows) {
  const Matrix matrix = to_matrix(features);
  require(matrix.rows == rows, "features need one row for each site");
  return matrix;
}

template <class Work>
Floats make_features(int64_t rows, int64_t channels, const Work& work) {
  return to_array(without_gil(work), {rows, channels});
}

template <class Work>
py::tuple make_pooled(int64_t channels, const Work& work) {
  const Pooled pooled = without_gil(work);
  return py::make_tuple(pooled.sites, to_array(pooled.features, {pooled.sites.size(), channels}));
}

void bind_convolution(py::module_& module) {
  using Optional = std::optional<Floats>;
  py::class_<EpilogueArrays>(module, "Epilogue")
      .def(py::init<Optional, Optional, Optional, Optional, Activation, float,
                    std::array<bool, 3>>());
  py::class_<PackedWeights>(module, "PackedWeights")
      .def_property_readonly("rounds_input",
                             [](const PackedWeights& w) { return w.bf16 != nullptr; });
  module.def("bf16_unit", [](Device& device) -> std::optional<std::string> {
    for (const Bf16Kernels* unit : available_bf16_kernels(device.kernels)) return unit->name;
    return std::nullopt;
  });
  // With `bf16` the weights are rounded already, and the processor's own products are used if any.
  module.def("pack_weights", [](Device& device, const Floats& weights, int64_t taps, bool bf16) {
    const Matrix native = to_matrix(weights);
    require(taps > 0 && native.channels % taps == 0, "weights are [out, in * taps]");
    const int64_t outs = native.rows, ins = native.channels / taps;
    return without_gil([&] {
      if (bf16) {
        for (const Bf16Kernels* unit : available_bf16_kernels(device.kernels)) {
          if ((ins + 1) / 2 > unit->most_words) continue;
          return pack_bf16_weights(device, *unit, native.data, outs, ins, taps);
        }
      }
      return pack_weights(device, native.data, outs, ins, taps);
    });
  });
  module.def("convolve", [](Device& device, const Floats& features, const KernelMap& map,
                            const PackedWeights& weights, const EpilogueArrays& arrays) {
    const Matrix input = with_rows(features, map.input_rows);
    require(input.channels == weights.in_channels, "the weights take other channels");
    return run_epilogue(device, arrays, map.output_rows, weights.out_channels,
                        [&](const Epilogue& e) { convolve(device, input.data, map, weights, e); });
  });
}

void bind_pointwise(py::module_& module) {
  module.def("apply_epilogue",
             [](Device& device, const Floats& features, const EpilogueArrays& arrays) {
               const Matrix input = to_matrix(features);
               return run_epilogue(device, arrays, input.rows, input.channels,
                                   [&](const Epilogue& e) { apply_epilogue(device, input, e); });
             });
  module.def("softmax", [](Device& device, const Floats& features) {
    const Matrix input = to_matrix(features);
    return make_features(input.rows, input.channels, [&] { return softmax(device, input); });
  });
  module.def("round_values", [](Device& device, const Floats& features, Precision precision) {
    const Matrix input = to_matrix(features);
    return make_features(input.rows, input.channels,
                         [&] { return round_values(device, input, precision); });
  });
  module.def("concatenate", [](Device& device, const std::vector<Floats>& features) {
    std::vector<Matrix> parts;
    int64_t channels = 0;
    for (const Floats& part : features) channels += parts.emplace_back(to_matrix(part)).channels;
    return make_features(parts.at(0).rows, channels, [&] { return concatenate(device, parts); });
  });
}

void bind_pooling(py::module_& module) {
  module.def("pool",
             [](Device& device, const Floats& features, const KernelMap& map, Reduction reduction) {
               const Matrix input = with_rows(features, map.input_rows);
               return make_features(map.output_rows, input.channels,
                                    [&] { return pool(device, input, map, reduction); });
             });
  const auto bind_grouped = [&](const char* name, auto pool_groups) {
    module.def(name, [pool_groups](Device& device, const Sites& sites, const Floats& features,
                                   Reduction reduction) {
      const Matrix input = with_rows(features, sites.size());
      return make_pooled(input.channels,
                         [&] { return pool_groups(device, sites, input, reduction); });
    });
  };
  bind_grouped("pool_samples", &pool_samples);
  bind_grouped("pool_columns", &pool_columns);
  module.def("stack_columns",
             [](Device& device, const Sites& sites, const Floats& features, int64_t depth) {
               const Matrix input = with_rows(features, sites.size());
               return make_pooled(input.channels * depth,
                                  [&] { return stack_columns(device, sites, input, depth); });
             });
}

}  // namespace

void bind_layers(py::module_& module) {
  bind_convolution(module);
  bind_pointwise(module);
  bind_pooling(module);
}

}  // namespace spcli::bindings
