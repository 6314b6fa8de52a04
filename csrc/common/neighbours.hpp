// Searching sorted keys, and which sites a window reaches.
#pragma once

#include <optional>

#include "common/key_layout.hpp"

namespace spcli {

// The first of `size` ascending keys that is not below `wanted`.
template <class T>
SPCLI_ANYWHERE inline int64_t first_not_below(const T* keys, int64_t size, T wanted) {
  int64_t low = 0;
  while (size > 0) {
    const int64_t half = size / 2;
    const bool below = keys[low + half] < wanted;
    low = below ? low + half + 1 : low;
    size = below ? size - half - 1 : half;
  }
  return low;
}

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
  const Key below = layout.field(3, std::max(site[3] - 1, layout.box().low[3]));
  const Key above = layout.field(3, std::min(site[3] + 1, layout.box().high[3]));
  for (int cell = 0; cell < 9; ++cell) {
    const Key column = layout.field(0, site[0]) | layout.field_or_none(1, site[1] + cell / 3 - 1) |
                       layout.field_or_none(2, site[2] + cell % 3 - 1);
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
    const int64_t last_tap = window.kernel - 1;
    int64_t &low = box.low[1 + axis], &high = box.high[1 + axis];
    low = geometry.transposed ? window.fine(low, 0) : -divide(window.fine(0, last_tap) - low);
    high = geometry.transposed ? window.fine(high, last_tap) : divide(high + window.padding);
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
  return axes == 3 ? Site{at[0], at[1], at[2], at[3]} : Site{at[0], 0, at[1], at[2]};
}

SPCLI_ANYWHERE inline void write_site(const Site& site, int32_t* coords, int64_t row, int axes) {
  int32_t* at = coords + row * (1 + axes);
  at[0] = site[0];
  at[axes] = site[3];
  at[axes - 1] = site[2];
  if (axes == 3) at[1] = site[1];
}

// The site that stands for a whole sample, or for a column of a 3-D tensor.
SPCLI_ANYWHERE inline Site group_site(const Site& site, bool by_column) {
  return by_column ? Site{site[0], 0, site[1], site[2]} : Site{site[0], 0, 0, 0};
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
