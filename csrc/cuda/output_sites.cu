// Each input site lists the few outputs that it can reach, and a sort removes the repeats.
#include "common/neighbours.hpp"
#include "cuda/kernels/launch.cuh"
#include "cuda/output_sites.hpp"

namespace spcli::cuda {
namespace {

// The outputs that one coordinate may reach: by tap, or one by one where strides make them fewer.
struct AxisReach {
  AxisReach(const Window& given, bool transposed)
      : window(given), divide(given.stride), transposed(transposed) {
    const int64_t outputs = (window.kernel - 1) * window.dilation / window.stride + 1;
    choices = transposed ? window.kernel : std::min(window.kernel, outputs);
  }

  __device__ Key field(const KeyLayout& layout, int column, int64_t input, int choice) const {
    if (transposed) return layout.field_or_none(column, window.fine(input, choice));
    const int64_t shifted = input + window.padding;
    const bool by_tap = choices == window.kernel;
    const int64_t output =
        by_tap ? divide(shifted - choice * window.dilation) : divide(shifted) - choice;
    const int offset = shifted - output * window.stride, dilation = window.dilation;
    const bool on_a_tap = offset % dilation == 0 && offset / dilation < window.kernel;
    return on_a_tap ? layout.field_or_none(column, output) : kNoKey;
  }

  Window window;
  FloorDivider divide;
  bool transposed;
  int choices;
};

}  // namespace

Sites output_sites(Device& device, const Sites& input, const Geometry& geometry,
                   const std::optional<Extent>& shape, int64_t limit) {
  const Box box = reached_box(input.layout.box(), geometry, shape);
  if (input.size() == 0 || box.empty()) return {KeyLayout(Box{}, input.axes), input.axes, {}};
  const KeyLayout from = input.layout, to(box, input.axes);
  const AxisReach x(geometry.windows[0], geometry.transposed);
  const AxisReach y(geometry.windows[1], geometry.transposed);
  const AxisReach z(geometry.windows[2], geometry.transposed);
  const int choices = x.choices * y.choices * z.choices;
  check_site_count(input.size() * choices);
  const Buffer<Key> reached(device, input.size() * choices);
  const Key *keys = input.keys.data(), end = end_key(to);
  Key* candidates = reached.data();
  for_each(device, reached.size(), [=] __device__(int64_t i) {
    const int index = i, choice = index % choices, column = choice / z.choices;
    const Site site = from.unpack(keys[index / choices]);
    const Key key = to.field(0, site[0]) | x.field(to, 1, site[1], column / y.choices) |
                    y.field(to, 2, site[2], column % y.choices) |
                    z.field(to, 3, site[3], choice % z.choices);
    candidates[i] = key == kNoKey ? end : key;
  });
  const Sites sites = unique_sites(device, to, input.axes, reached);
  check_site_limit(sites.size(), limit);
  return sites;
}

}  // namespace spcli::cuda
