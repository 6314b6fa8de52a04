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
  __device__ int offset(int64_t input, int choice) const {
    if (transposed) return choice;
    const int64_t shifted = input + window.padding;
    const int64_t output = choices == window.kernel ? divide(shifted - choice * window.dilation)
                                                    : divide(shifted) - choice;
    const int64_t distance = shifted - output * window.stride;
    const int64_t found = choices == window.kernel ? choice : distance / window.dilation;
    return found < window.kernel && found * window.dilation == distance ? found : -1;
  }

  __device__ int64_t output(int64_t input, int offset) const {
    return transposed ? window.fine(input, offset) : divide(input - window.fine(0, offset));
  }

  int choices;
};

struct Reach {
  Lookups<AxisReach> axes;
  KeyLayout from;
  KeyLayout to;
  const Key* keys;
  int64_t size;
  int64_t words;  // Of one kernel offset's claims.

  __device__ Site output(Site site, const Cell& cell) const {
#pragma unroll
    for (int a = 0; a < kAxes; ++a) site[1 + a] = axes[a].output(site[1 + a], cell[a]);
    return site;
  }

  int64_t candidates() const {
    int64_t count = size;
    for (int a = 0; a < kAxes; ++a) count *= axes[a].choices;
    return count;
  }

  // One input row through one of its choices. The key is kNoKey if that reaches no output.
  struct Candidate {
    Key key;
    Site output;
    int64_t row;
    int offset;
  };

  __device__ Candidate candidate(int64_t index) const {
    const int64_t row = index % size;
    const Site site = from.unpack(keys[row]);
    int choice = index / size, offset = 0;
    Cell cell;
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      cell[a] = axes[a].offset(site[1 + a], choice % axes[a].choices);
      if (cell[a] < 0) return {kNoKey, {}, row, 0};
      choice /= axes[a].choices;
      offset = offset * axes[a].window.kernel + cell[a];
    }
    const Site reached = output(site, cell);
    return {output_key(reached), reached, row, offset};
  }

  __device__ Key output_key(const Site& site) const {
    Key key = to.field(0, site[0]);
#pragma unroll
    for (int c = 1; c < kColumns; ++c) key |= to.field_or_none(c, site[c]);
    return key;
  }

  __device__ bool is_reached_before(const Site& output, int own_offset) const {
    const int depth = axes[kAxes - 1].window.kernel;
    bool found = false;
    for (int first = 0; first < own_offset && !found; first += depth) {
      axes.search(from, keys, size, output, axes.cell(first), std::min(depth, own_offset - first),
                  [&](int, int64_t) { found = true; });
    }
    return found;
  }

  // A row such that, through this kernel offset, the inputs before it reach earlier outputs and no
  // others do.
  __device__ int64_t inputs_before(const Site& output, const Cell& cell) const {
    Key bound = from.field(0, output[0]);
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      const auto [input, exact] = axes[a].find(output[1 + a], cell[a]);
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
