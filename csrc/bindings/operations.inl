// The operations of both cores, as methods of Device. The file that includes this uses its core's
// namespace, and gives:
//   run_on(device, work, arguments...): runs the work without the GIL
//   to_host(device, buffer, shape): a NumPy array
//   axes_of(sites) and box_of(sites)

template <class Result, class... Arguments>
auto method(Result (*function)(Device&, Arguments...)) {
  return [function](Device& device, Arguments... arguments) {
    return run_on(device, [&] { return function(device, arguments...); }, arguments...);
  };
}

template <class... Arguments>
auto method(Pooled (*function)(Device&, Arguments...)) {
  return [function](Device& device, Arguments... arguments) {
    Pooled pooled = run_on(device, [&] { return function(device, arguments...); }, arguments...);
    return std::make_pair(std::move(pooled.sites), std::move(pooled.features));
  };
}

using Optional = const std::optional<Matrix>&;

template <class Weights, auto Convolve>
Stages convolve_with(Device& device, const Matrix& input, const KernelMap& map,
                     const Weights& weights, Optional bias, Optional scale, Optional shift,
                     Optional residual, Activation activation, std::array<bool, 3> keep,
                     Precisions read_as) {
  return Convolve(device, input, map, weights,
                  {bias, scale, shift, residual, activation, keep, read_as});
}

Matrix apply_with(Device& device, const Matrix& input, Optional scale, Optional shift,
                  Optional residual, Activation activation, Precisions read_as) {
  return apply_epilogue(device, input, {{}, scale, shift, residual, activation, {}, read_as});
}

bool gradient_reads_output(Device&, Activation activation) {
  bool reads_output = false;
  with_functor(activation, [&](auto functor) { reads_output = functor.reads_output(); });
  return reads_output;
}

Sites reach(Device& device, const Sites& input, const Geometry& geometry,
            const std::optional<PerAxis>& shape, std::optional<int64_t> limit) {
  return output_sites(device, input, geometry, to_extent(shape, axes_of(input)),
                      limit.value_or(INT64_MAX));
}

Sites load_sites(Device& device, const Array<int32_t>& coords) {
  require(coords.ndim() == 2, "coordinates are [rows, 1 + axes]");
  const int64_t rows = coords.shape(0), axes = coords.shape(1) - 1;
  return run_on(device, [&] { return pack_sites(device, coords.data(), rows, axes); });
}

Array<int32_t> coordinates(Device& device, const Sites& sites) {
  return to_host(device, method(unpack_sites)(device, sites), {sites.size(), 1 + axes_of(sites)});
}

auto voxelize_columns(Device& device, const std::vector<py::array>& position,
                      const std::vector<py::array>& features,
                      const std::optional<Array<bool>>& selected, const VoxelGrid& grid) {
  const int64_t count = position.at(0).size();
  require(!selected || selected->size() == count, "the selection holds one value for each point");
  const Points points{count, to_columns(position, count), to_columns(features, count),
                      selected ? selected->data() : nullptr};
  const Voxels voxels = method(voxelize)(device, points, grid);
  const PointCounts& fates = voxels.counts;
  const std::map<std::string, int64_t> counts{{"kept", fates.kept},
                                              {"non_finite", fates.non_finite},
                                              {"cropped", fates.cropped},
                                              {"out_of_range", fates.out_of_range},
                                              {"over_point_cap", fates.over_point_cap},
                                              {"over_voxel_cap", fates.over_voxel_cap}};
  return std::make_tuple(voxels.sites, voxels.features,
                         to_host(device, voxels.point_voxel, {count}), counts,
                         PerAxis(voxels.shift.begin(), voxels.shift.begin() + grid.axes));
}

std::pair<PerAxis, PerAxis> bounds(const Sites& sites) {
  const auto used_columns = [axes = axes_of(sites)](const Site& corner) {
    PerAxis values(corner.end() - axes - 1, corner.end());
    values[0] = corner[0];
    return values;
  };
  return {used_columns(box_of(sites).low), used_columns(box_of(sites).high)};
}

// Both modules raise the exception classes of `_core`, which is always built.
void raise_as(const char* name, const std::exception& error) {
  py::set_error(py::module_::import("spcli._core").attr(name), error.what());
}

void bind_types(py::module_& module) {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const InputError& error) {
      raise_as("InputError", error);
    } catch (const SiteLimitError& error) {
      raise_as("SiteLimitError", error);
    }
  });
  const py::module_local local;
  py::class_<Sites>(module, "Sites", local).def("__len__", &Sites::size).def("bounds", &bounds);
  py::class_<KernelMap>(module, "KernelMap", local);
  py::class_<PackedWeights>(module, "PackedWeights", local);
}

template <class DeviceClass>
void bind_operations(DeviceClass& device) {
  device.def("voxelize", &voxelize_columns)
      .def("load_sites", &load_sites)
      .def("sort_sites", method(sort_sites))
      .def("coords", &coordinates)
      .def("same_sites", method(same_sites))
      .def("unite_sites", method(unite_sites))
      .def("isolated_share", method(isolated_share))
      .def("output_sites", method(reach))
      .def("kernel_map", method(build_kernel_map))
      .def("reverse_kernel_map", method(reverse_kernel_map))
      .def("renumber_kernel_map", method(renumber_kernel_map), py::keep_alive<0, 3>(),
           py::keep_alive<0, 4>())
      .def("count_pairs", method(count_pairs));

  device.def("pack_weights", method(pack_weights))
      .def("convolve", method(convolve_with<PackedWeights, convolve>))
      .def("convolve_depthwise", method(convolve_with<Matrix, convolve_depthwise>))
      .def("apply", method(apply_with))
      .def("softmax", method(softmax))
      .def("concatenate", method(concatenate))
      .def("multiply", method(multiply))
      .def("spread_samples", method(spread_samples))
      .def("layer_norm", method(layer_norm))
      .def("slice_channels", method(slice_channels))
      .def("sum_channels", method(sum_channels))
      .def("repeat_channels", method(repeat_channels))
      .def("slice_rows", method(slice_rows))
      .def("pool", method(pool))
      .def("pool_samples", method(pool_samples))
      .def("pool_columns", method(pool_columns))
      .def("stack_columns", method(stack_columns));

  device.def("quantize", method(quantize))
      .def("dequantize", method(dequantize))
      .def("concatenate_codes", method(concatenate_codes))
      .def("convolve_int8", method(convolve_int8));

  device.def("weight_gradient", method(weight_gradient))
      .def("depthwise_weight_gradient", method(depthwise_weight_gradient))
      .def("channel_sums", method(channel_sums))
      .def("gradient_reads_output", &gradient_reads_output)
      .def("activation_gradient", method(activation_gradient))
      .def("norm_gradient", method(norm_gradient))
      .def("layer_norm_gradient", method(layer_norm_gradient))
      .def("softmax_gradient", method(softmax_gradient))
      .def("pool_gradient", method(pool_gradient))
      .def("group_gradient", method(group_gradient))
      .def("stack_gradient", method(stack_gradient));
}
