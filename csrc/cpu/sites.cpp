#include "cpu/sites.hpp"

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

namespace spcli::cpu {
namespace {

Site read_site(const int32_t* coords, int64_t row, int axes) {
  const int32_t* at = coords + row * (1 + axes);
  return axes == 3 ? Site{at[0], at[1], at[2], at[3]} : Site{at[0], 0, at[1], at[2]};
}

std::vector<Key> repack(const Sites& sites, const KeyLayout& layout) {
  std::vector<Key> keys(sites.size());
  for (int64_t row = 0; row < sites.size(); ++row) keys[row] = layout.pack(sites.site(row));
  return keys;
}

bool has_neighbour(const Sites& sites, int64_t row) {
  const KeyLayout& layout = sites.layout();
  const Site site = sites.site(row);
  const Key* end = sites.keys() + sites.size();
  const Key below = layout.field(3, std::max(site[3] - 1, layout.box().low[3]));
  const Key above = layout.field(3, std::min(site[3] + 1, layout.box().high[3]));
  for (const int dx : {0, -1, 1}) {
    for (const int dy : {0, -1, 1}) {
      const Key column = layout.field(0, site[0]) | layout.field_or_none(1, site[1] + dx) |
                         layout.field_or_none(2, site[2] + dy);
      if (column == kNoKey) continue;
      const Key* found = std::lower_bound(sites.keys(), end, column | below);
      if (found == sites.keys() + row) ++found;
      if (*found <= (column | above)) return true;
    }
  }
  return false;
}

}  // namespace

Sites::Sites(Device& device, const KeyLayout& layout, int axes, int64_t size)
    : layout_(layout), axes_(axes), size_(size) {
  if (size > INT32_MAX) {
    throw InputError(std::to_string(size) + " sites are more than the limit of 2^31 - 1");
  }
  keys_ = device.buffer<Key>(size + kLookahead);
  std::fill_n(keys_.data() + size, kLookahead, kEndKey);
}

Sites pack_sites(Device& device, const int32_t* coords, int64_t rows, int axes) {
  require(axes == 2 || axes == 3, "sites have two or three axes");
  std::vector<Box> boxes(device.threads.size());
  device.threads.run_ranges(rows, kRowGrain, [&](int64_t begin, int64_t end, int worker) {
    Box box;
    for (int64_t row = begin; row < end; ++row) box.include(read_site(coords, row, axes));
    boxes[worker].include(box);
  });
  Box whole;
  for (const Box& box : boxes) whole.include(box);

  const KeyLayout layout(whole, axes);
  Sites sites(device, layout, axes, rows);
  Key* keys = sites.keys();
  device.threads.run_ranges(rows, kRowGrain, [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row)
      keys[row] = layout.pack(read_site(coords, row, axes));
  });
  require(std::adjacent_find(keys, keys + rows, std::greater_equal<>()) == keys + rows,
          "sites must be sorted and unique");
  return sites;
}

Buffer<int32_t> unpack_sites(Device& device, const Sites& sites) {
  const int axes = sites.axes();
  const auto coords = device.buffer<int32_t>(sites.size() * (1 + axes));
  device.threads.run_ranges(sites.size(), kRowGrain, [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row) {
      const Site site = sites.site(row);
      int32_t* at = coords.data() + row * (1 + axes);
      at[0] = site[0];
      for (int axis = 0; axis < axes; ++axis) at[1 + axis] = site[kColumns - axes + axis];
    }
  });
  return coords;
}

bool same_sites(const Sites& a, const Sites& b) {
  if (a.size() != b.size() || a.axes() != b.axes()) return false;
  for (int64_t row = 0; row < a.size(); ++row) {
    if (a.site(row) != b.site(row)) return false;
  }
  return true;
}

Sites unite_sites(Device& device, const Sites& a, const Sites& b) {
  require(a.axes() == b.axes(), "sites to unite must have the same axes");
  Box box;
  if (a.size() > 0) box.include(a.layout().box());
  if (b.size() > 0) box.include(b.layout().box());
  const KeyLayout layout(box, a.axes());
  const std::vector<Key> left = repack(a, layout), right = repack(b, layout);
  std::vector<Key> keys(left.size() + right.size());
  const auto end =
      std::set_union(left.begin(), left.end(), right.begin(), right.end(), keys.begin());
  Sites sites(device, layout, a.axes(), end - keys.begin());
  std::copy(keys.begin(), end, sites.keys());
  return sites;
}

double isolated_share(const Sites& sites, int64_t samples) {
  samples = std::min(samples, sites.size());
  int64_t isolated = 0;
  for (int64_t i = 0; i < samples; ++i)
    isolated += !has_neighbour(sites, i * sites.size() / samples);
  return samples > 0 ? static_cast<double>(isolated) / samples : 0;
}

}  // namespace spcli::cpu
