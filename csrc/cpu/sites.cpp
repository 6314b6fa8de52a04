#include "cpu/sites.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "common/neighbours.hpp"
#include "cpu/sort.hpp"

namespace spcli::cpu {
namespace {

std::vector<Key> repack(const Sites& sites, const KeyLayout& layout) {
  std::vector<Key> keys(sites.size());
  for (int64_t row = 0; row < sites.size(); ++row) keys[row] = layout.pack(sites.site(row));
  return keys;
}

// Calls work(begin, end, worker, axes) on ranges of rows, with the axes as a constant.
template <int Axes = kAxes, class Work>
void for_site_ranges(Device& device, int64_t rows, int axes, const Work& work) {
  if constexpr (Axes > 1) {
    if (axes < Axes) return for_site_ranges<Axes - 1>(device, rows, axes, work);
  }
  device.threads.run_ranges(rows, kRowGrain, [&](int64_t begin, int64_t end, int worker) {
    work(begin, end, worker, std::integral_constant<int, Axes>{});
  });
}

template <int Axes>
Box box_of_rows(const int32_t* coords, int64_t rows) {
  typedef int32_t Quad __attribute__((vector_size(16), aligned(4), may_alias));
  Quad low[1 + Axes], high[1 + Axes];  // Four rows, which fill whole vectors for any axes.
  for (int i = 0; i <= Axes; ++i) low[i] = Quad{} + INT32_MAX, high[i] = Quad{} + INT32_MIN;
  Box box;
  for (; rows % 4 != 0; --rows) box.include(read_site(coords, rows - 1, Axes));
  for (int64_t at = 0; at < rows * (1 + Axes);) {
    for (int i = 0; i <= Axes; ++i, at += 4) {
      const Quad values = *reinterpret_cast<const Quad*>(coords + at);
      low[i] = values < low[i] ? values : low[i];
      high[i] = values > high[i] ? values : high[i];
    }
  }
  int32_t lows[4 * (1 + Axes)], highs[4 * (1 + Axes)];
  std::memcpy(lows, low, sizeof low);
  std::memcpy(highs, high, sizeof high);
  for (int row = 0; row < 4; ++row)
    box.include(Box{read_site(lows, row, Axes), read_site(highs, row, Axes)});
  return box;
}

// The keys in the order of the rows, and whether they ascend, without which they are not yet sites.
std::pair<Sites, bool> pack_rows(Device& device, const int32_t* coords, int64_t rows, int axes) {
  check_axes(axes);
  std::vector<Box> boxes(device.threads.size());
  for_site_ranges(device, rows, axes, [&](int64_t begin, int64_t end, int worker, auto count) {
    boxes[worker].include(box_of_rows<count>(coords + begin * (1 + count), end - begin));
  });
  Box whole;
  for (const Box& box : boxes) whole.include(box);

  const KeyLayout layout(whole, axes);
  Sites sites(device, layout, axes, rows);
  Key* keys = sites.keys();
  std::atomic<bool> all_ascend{true};
  for_site_ranges(device, rows, axes, [&](int64_t begin, int64_t end, int, auto count) {
    const KeyLayout own = layout;  // A copy cannot alias the stores.
    bool ascending = true;
    int64_t before = begin > 0 ? own.pack(read_site(coords, begin - 1, axes)) : Key(-1);
    for (int64_t row = begin; row < end; ++row) {
      const int64_t key = keys[row] = own.pack(read_site(coords, row, count));
      ascending &= std::exchange(before, key) < key;
    }
    if (!ascending) all_ascend = false;
  });
  return {sites, all_ascend};
}

}  // namespace

Sites::Sites(Device& device, const KeyLayout& layout, int axes, int64_t size)
    : layout_(layout), axes_(axes), size_(size) {
  check_site_count(size);
  keys_ = device.buffer<Key>(size + kLookahead);
  std::fill_n(keys_.data() + size, kLookahead, kEndKey);
}

Sites pack_sites(Device& device, const int32_t* coords, int64_t rows, int axes) {
  const auto [sites, ascending] = pack_rows(device, coords, rows, axes);
  require(ascending, "sites must be sorted and unique");
  return sites;
}

SortedSites sort_sites(Device& device, const Matrix& coords) {
  const auto integers = [](const Matrix& bits) { return reinterpret_cast<int32_t*>(bits.data()); };
  const int64_t rows = coords.rows;
  auto [unsorted, ascending] = pack_rows(device, integers(coords), rows, coords.channels - 1);
  if (ascending) return {unsorted, std::nullopt, std::nullopt};

  KeyedRows items{Buffer<Key>(unsorted.keys(), rows), device.buffer<uint32_t>(rows)};
  std::iota(items.rows.data(), items.rows.data() + rows, 0u);
  items = sort_by_key(device, items, unsorted.layout().bits());
  const Runs runs = find_runs(device, items.keys);
  Sites sites(device, unsorted.layout(), unsorted.axes(), runs.count);
  const Matrix first_rows(device, runs.count, 1), site_of_row(device, rows, 1);
  device.threads.run_ranges(runs.count, kRowGrain, [&](int64_t begin, int64_t end, int) {
    for (int64_t site = begin; site < end; ++site) {
      const int64_t first = runs.starts[site], stop = runs.starts[site + 1];
      sites.keys()[site] = items.keys[first];
      integers(first_rows)[site] = items.rows[first];
      for (int64_t i = first; i < stop; ++i) integers(site_of_row)[items.rows[i]] = site;
    }
  });
  return {sites, first_rows, site_of_row};
}

Buffer<int32_t> unpack_sites(Device& device, const Sites& sites) {
  const int axes = sites.axes();
  const auto coords = device.buffer<int32_t>(sites.size() * (1 + axes));
  for_site_ranges(device, sites.size(), axes, [&](int64_t begin, int64_t end, int, auto count) {
    const KeyLayout layout = sites.layout();
    const Key* keys = sites.keys();
    int32_t* to = coords.data();
    for (int64_t row = begin; row < end; ++row)
      write_site(layout.unpack(keys[row]), to, row, count);
  });
  return coords;
}

bool same_sites(Device&, const Sites& a, const Sites& b) {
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

double isolated_share(Device&, const Sites& sites, int64_t samples) {
  samples = std::min(samples, sites.size());
  int64_t isolated = 0;
  for (int64_t i = 0; i < samples; ++i)
    isolated +=
        !has_neighbour(sites.layout(), sites.keys(), sites.size(), i * sites.size() / samples);
  return samples > 0 ? static_cast<double>(isolated) / samples : 0;
}

}  // namespace spcli::cpu
