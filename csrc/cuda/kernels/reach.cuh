// Which outputs the input sites reach, and through which kernel offsets.
#pragma once

#include "cuda/kernels/axis_lookup.cuh"

namespace spcli::cuda {

// The kernel offsets through which one input coordinate may reach an output. Strides make them
// fewer.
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
  int64_t words;  // Of one kernel offset's claims.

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

  SPCLI_ANYWHERE int64_t candidates() const {
    return size * axes[0].choices * axes[1].choices * axes[2].choices;
  }

  // One input row through one of its choices. The key is kNoKey if that reaches no output.
  struct Candidate {
    Key key;
    Site output;
    int64_t row;
    int tap;
  };

  __device__ Candidate candidate(int64_t index) const {
    const int64_t row = index % size;
    const int choice = index / size, deep = axes[2].choices, wide = axes[1].choices;
    const Site site = from.unpack(keys[row]);
    const Tap tap{axes[0].tap(site[1], choice / deep / wide),
                  axes[1].tap(site[2], choice / deep % wide), axes[2].tap(site[3], choice % deep)};
    if (tap[0] < 0 || tap[1] < 0 || tap[2] < 0) return {kNoKey, {}, row, 0};
    const Site reached = output(site, tap);
    return {output_key(reached), reached, row, join(tap)};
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

  // A row such that, through this kernel offset, the inputs before it reach earlier outputs and no
  // others do.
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

}  // namespace spcli::cuda
