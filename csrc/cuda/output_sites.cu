// Output sites come out in order without a sort. Through any one tap, ascending inputs reach
// ascending outputs. Each output is claimed by the first tap that reaches it, in a bitmap of
// [tap][input row]. Its row is then the number of claims, over all taps, to outputs before it.
#include "cuda/kernels/axis_lookup.cuh"
#include "cuda/kernels/launch.cuh"
#include "cuda/output_sites.hpp"
#include "cuda/sort.hpp"

namespace spcli::cuda {
namespace {

// The taps through which one input coordinate may reach an output. Strides make them fewer.
struct AxisReach : AxisLookup {
  AxisReach(const Geometry& geometry, int axis) : AxisLookup(geometry, axis) {
    const int64_t outputs = (window.kernel - 1) * window.dilation / window.stride + 1;
    choices = transposed ? window.kernel : std::min(window.kernel, outputs);
  }

  // -1 if this choice reaches nothing.
  __device__ int tap(int64_t input, int choice) const {
    if (transposed) return choice;
    const int64_t shifted = input + window.padding;
    const int64_t output = choices == window.kernel ? divide(shifted - choice * window.dilation)
                                                    : divide(shifted) - choice;
    const int64_t offset = shifted - output * window.stride;
    const int64_t found = choices == window.kernel ? choice : offset / window.dilation;
    return found < window.kernel && found * window.dilation == offset ? found : -1;
  }

  __device__ int64_t output(int64_t input, int tap) const {
    return transposed ? window.fine(input, tap) : divide(input - window.fine(0, tap));
  }

  int choices;
};

using Tap = std::array<int, kAxes>;

struct Reach {
  std::array<AxisReach, kAxes> axes;
  KeyLayout from;
  KeyLayout to;
  const Key* keys;
  int64_t size;
  int64_t words;  // Of one tap's claims.

  __device__ Tap split(int tap) const {
    const int depth = axes[2].window.kernel, across = axes[1].window.kernel;
    return {tap / depth / across, tap / depth % across, tap % depth};
  }

  __device__ int join(const Tap& tap) const {
    return (tap[0] * axes[1].window.kernel + tap[1]) * axes[2].window.kernel + tap[2];
  }

  __device__ Site output(Site site, const Tap& tap) const {
#pragma unroll
    for (int a = 0; a < kAxes; ++a) site[1 + a] = axes[a].output(site[1 + a], tap[a]);
    return site;
  }

  __device__ Key output_key(const Site& site) const {
    return to.field(0, site[0]) | to.field_or_none(1, site[1]) | to.field_or_none(2, site[2]) |
           to.field_or_none(3, site[3]);
  }

  __device__ bool is_reached_before(const Site& output, int own_tap) const {
    const int depth = axes[2].window.kernel;
    for (int first = 0; first < own_tap; first += depth) {
      const Tap tap = split(first);
      const Key column = from.field(0, output[0]) | axes[0].field(from, 1, output[1], tap[0]) |
                         axes[1].field(from, 2, output[2], tap[1]);
      int64_t cursor = -1;
      for (int step = 0; step < depth; ++step) {
        const int height = axes[2].transposed ? depth - 1 - step : step;  // So that keys ascend.
        const Key key = column | axes[2].field(from, 3, output[3], height);
        if (key == kNoKey || first + height >= own_tap) continue;
        if (cursor < 0) cursor = first_not_below(keys, size, key);
        while (cursor < size && keys[cursor] < key) ++cursor;
        if (cursor < size && keys[cursor] == key) return true;
      }
    }
    return false;
  }

  // A row such that, through this tap, the inputs before it reach earlier outputs and no others do.
  __device__ int64_t inputs_before(const Site& output, const Tap& tap) const {
    Key bound = from.field(0, output[0]);
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      const auto [input, exact] = axes[a].find(output[1 + a], tap[a]);
      if (input < from.box().low[1 + a]) break;
      if (input > from.box().high[1 + a]) {
        bound += Key{1} << from.shift(a);
        break;
      }
      bound |= from.field(1 + a, input);
      if (!exact) break;
    }
    return first_not_below(keys, size, bound);
  }
};

void claim_outputs(Device& device, const Reach reach, uint32_t* claims, uint32_t* counts) {
  const int deep = reach.axes[2].choices, wide = reach.axes[1].choices;
  for_each(device, reach.size * reach.axes[0].choices * wide * deep, [=] __device__(int64_t i) {
    const int64_t row = i % reach.size;
    const int choice = i / reach.size;
    const Site site = reach.from.unpack(reach.keys[row]);
    const Tap tap{reach.axes[0].tap(site[1], choice / deep / wide),
                  reach.axes[1].tap(site[2], choice / deep % wide),
                  reach.axes[2].tap(site[3], choice % deep)};
    if (tap[0] < 0 || tap[1] < 0 || tap[2] < 0) return;
    const Site output = reach.output(site, tap);
    if (reach.output_key(output) == kNoKey || reach.is_reached_before(output, reach.join(tap))) {
      return;
    }
    const int64_t word = reach.join(tap) * reach.words + row / 32;
    atomicOr(claims + word, 1u << row % 32);
    atomicAdd(counts + word, 1u);
  });
}

constexpr int kTeamLanes = 8;  // They share the taps of one output.

// `before` counts the claims in the words before each.
__global__ void place_outputs(Reach reach, int taps, const uint32_t* claims, const uint32_t* before,
                              int64_t count, Key* outputs) {
  const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t claim = thread / kTeamLanes < count ? thread / kTeamLanes : count - 1;
  const int64_t word = first_not_below(before, taps * reach.words, uint32_t(claim + 1)) - 1;
  uint32_t bits = claims[word];
  for (int64_t skipped = before[word]; skipped < claim; ++skipped) bits &= bits - 1;
  const int64_t own_row = word % reach.words * 32 + lowest_bit(bits);
  const Site output =
      reach.output(reach.from.unpack(reach.keys[own_row]), reach.split(word / reach.words));
  uint32_t place = 0;
  for (int tap = thread % kTeamLanes; tap < taps; tap += kTeamLanes) {
    const int64_t row = reach.inputs_before(output, reach.split(tap)), first = tap * reach.words;
    const int64_t at = first + row / 32;
    place += before[at] - before[first] + __popc(claims[at] & ((1u << row % 32) - 1));
  }
  for (int distance = kTeamLanes / 2; distance > 0; distance /= 2) {
    place += __shfl_xor_sync(kWholeWarp, place, distance);
  }
  if (thread % kTeamLanes == 0 && thread / kTeamLanes < count) {
    outputs[place] = reach.output_key(output);
  }
}

}  // namespace

Sites output_sites(Device& device, const Sites& input, const Geometry& geometry,
                   const std::optional<Extent>& shape, int64_t limit) {
  const Box box = reached_box(input.layout.box(), geometry, shape);
  if (input.size() == 0 || box.empty()) return {KeyLayout(Box{}, input.axes), input.axes, {}};
  // Each tap's last word has room for the row after the last.
  const Reach reach{{AxisReach(geometry, 0), AxisReach(geometry, 1), AxisReach(geometry, 2)},
                    input.layout,
                    KeyLayout(box, input.axes),
                    input.keys.data(),
                    input.size(),
                    input.size() / 32 + 1};
  check_site_count(input.size() * reach.axes[0].choices * reach.axes[1].choices *
                   reach.axes[2].choices);
  const int taps = geometry.taps();
  const int64_t words = taps * reach.words;
  const Buffer<uint32_t> scratch = zeros<uint32_t>(device, 2 * words + 1);
  uint32_t *claims = scratch.data(), *counts = claims + words;
  claim_outputs(device, reach, claims, counts);
  sum_before(device, Buffer<uint32_t>(counts, words + 1));
  const int64_t count = read_back(device, counts + words);
  check_site_limit(count, limit);
  const Sites sites{reach.to, input.axes, Buffer<Key>(device, count)};
  constexpr int kThreads = 256;
  launch(device, place_outputs, dim3(divide_up(count * kTeamLanes, kThreads)), kThreads, reach,
         taps, claims, counts, count, sites.keys.data());
  return sites;
}

}  // namespace spcli::cuda
