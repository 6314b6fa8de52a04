// Searching sorted keys, and which sites a window reaches.
#pragma once

#include <optional>

#include "common/key_layout.hpp"
#include "common/numerics.hpp"

namespace spcli {

// Maps a row of sorted keys to its sample, and a sample to its first row.
struct SampleFinder {
  KeyLayout layout;
  const Key* keys;
  int64_t size;

  SPCLI_ANYWHERE int64_t sample(int64_t row) const { return layout.unpack(keys[row], 0); }

  // -1 if the sample has no site.
  SPCLI_ANYWHERE int64_t first_row(int64_t wanted) const {
    const int64_t row = first_not_below(keys, size, layout.field_or_none(0, wanted));
    return row < size && sample(row) == wanted ? row : -1;
  }
};

SPCLI_ANYWHERE inline bool has_neighbour(const KeyLayout& layout, const Key* keys, int64_t size,
                                         int64_t row) {
  const Site site = layout.unpack(keys[row]);
  const Key below = layout.field(kAxes, std::max(site[kAxes] - 1, layout.box().low[kAxes]));
  const Key above = layout.field(kAxes, std::min(site[kAxes] + 1, layout.box().high[kAxes]));
  for (int cell = 0; cell < 27; ++cell) {  // The adjacent cells on all axes but the last.
    Key column = layout.field(0, site[0]);
    for (int c = 1, rest = cell; c < kAxes; ++c, rest /= 3) {
      column |= layout.field_or_none(c, site[c] + rest % 3 - 1);
    }
    if (column == kNoKey) continue;
    int64_t found = first_not_below(keys, size, column | below);
    found += found == row;
    if (found < size && keys[found] <= (column | above)) return true;
  }
  return false;
}

// Bounds on the sites that those in `box` reach, within `shape` if there is one.
inline Box reached_box(Box box, const Geometry& geometry, const std::optional<Extent>& shape) {
  for (int axis = 0; axis < kAxes; ++axis) {
    const Window& window = geometry.windows[axis];
    const FloorDivider divide(window.stride);
    const int64_t last_offset = window.kernel - 1;
    int64_t &low = box.low[1 + axis], &high = box.high[1 + axis];
    low = geometry.transposed ? window.fine(low, 0) : -divide(window.fine(0, last_offset) - low);
    high = geometry.transposed ? window.fine(high, last_offset) : divide(high + window.padding);
    if (shape) {
      low = std::max<int64_t>(low, 0);
      high = std::min(high, (*shape)[axis] - 1);
    }
  }
  return box;
}

// Coordinates are [rows][1 + axes].
SPCLI_ANYWHERE inline Site read_site(const int32_t* coords, int64_t row, int axes) {
  const int32_t* at = coords + row * (1 + axes);
  Site site{at[0]};
  for (int c = 1; c < kColumns; ++c) site[c] = c > kAxes - axes ? at[c - (kAxes - axes)] : 0;
  return site;
}

SPCLI_ANYWHERE inline void write_site(const Site& site, int32_t* coords, int64_t row, int axes) {
  int32_t* at = coords + row * (1 + axes);
  at[0] = site[0];
  for (int c = 1; c < kColumns; ++c) {
    if (c > kAxes - axes) at[c - (kAxes - axes)] = site[c];
  }
}

// The site that stands for a whole sample, or for a column of a 3-D tensor.
SPCLI_ANYWHERE inline Site group_site(const Site& site, bool by_column) {
  Site group{site[0]};
  for (int c = 2; by_column && c < kColumns; ++c) group[c] = site[c - 1];
  return group;
}

inline void check_axes(int axes) {
  require(axes >= 1 && axes <= kAxes, "sites have one to four axes");
}

inline void check_site_limit(int64_t count, int64_t limit) {
  if (count <= limit) return;
  throw SiteLimitError("it would make more than " + std::to_string(limit) + " sites");
}

inline void check_site_count(int64_t count) {
  if (count <= INT32_MAX) return;
  throw InputError(std::to_string(count) + " sites are more than the limit of 2^31 - 1");
}

}  // namespace spcli
