// Sites with the same batch and x form a slab. An output slab depends on only a few input slabs, so
// the slabs are found independently and in order, with no global sort.
#include "cpu/output_sites.hpp"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <vector>

#include "common/neighbours.hpp"
#include "cpu/key_set.hpp"

namespace spcli::cpu {
namespace {

// The output coordinates that one input coordinate reaches along an axis.
class AxisReach {
 public:
  AxisReach(const Window& window, bool transposed, int64_t low, int64_t high)
      : window_(window), transposed_(transposed), divide_(window.stride), low_(low), high_(high) {
    step_ = window.dilation / (transposed ? 1 : std::gcd(window.dilation, window.stride));
    if (transposed) return;
    by_remainder_.resize(window.stride);
    for (int64_t offset = 0; offset < window.kernel; ++offset) {
      Outputs& outputs = by_remainder_[offset * window.dilation % window.stride];
      outputs.back = offset * window.dilation / window.stride;
      ++outputs.count;
    }
  }

  template <class Visit>
  void for_each(int64_t input, const Visit& visit) const {
    int64_t output, count;
    if (transposed_) {
      output = window_.fine(input, 0);
      count = window_.kernel;
    } else {
      const int64_t shifted = input + window_.padding, quotient = divide_(shifted);
      const Outputs& outputs = by_remainder_[shifted - quotient * window_.stride];
      output = quotient - outputs.back;
      count = outputs.count;
    }
    for (; count > 0; --count, output += step_) {
      if (output >= low_ && output <= high_) visit(output);
    }
  }

 private:
  struct Outputs {
    int64_t back = 0;  // How many outputs before the quotient the last of them lands.
    int64_t count = 0;
  };

  Window window_;
  bool transposed_;
  FloorDivider divide_;
  int64_t low_;
  int64_t high_;
  std::vector<Outputs> by_remainder_;
  int64_t step_;
};

// The input rows from `begin` to `end` reach the output slab whose keys start with `prefix`.
struct Contribution {
  Key prefix;
  int64_t begin;
  int64_t end;
};

std::vector<Contribution> find_contributions(const Sites& input, const AxisReach& reach,
                                             const KeyLayout& layout) {
  std::vector<Contribution> found;
  const Key* keys = input.keys();
  const int x_column = kColumns - input.axes();
  const Key within_slab = (Key{1} << input.layout().shift(x_column)) - 1;
  for (int64_t begin = 0, end; begin < input.size(); begin = end) {
    const Key last = keys[begin] | within_slab;
    int64_t step = 1;
    while (begin + step < input.size() && keys[begin + step] <= last) step *= 4;
    end = std::upper_bound(keys + begin, keys + std::min(begin + step, input.size()), last) - keys;
    const Site site = input.site(begin);
    reach.for_each(site[x_column], [&](int64_t x) {
      found.push_back({layout.field(0, site[0]) | layout.field(x_column, x), begin, end});
    });
  }
  // For most strided layers they are in order already.
  const auto by_prefix = [](const Contribution& a, const Contribution& b) {
    return a.prefix < b.prefix;
  };
  if (!std::is_sorted(found.begin(), found.end(), by_prefix))
    std::sort(found.begin(), found.end(), by_prefix);
  return found;
}

// Where to cut the contributions into tasks of similar work, never inside an output slab.
std::vector<size_t> cut_into_tasks(const std::vector<Contribution>& contributions) {
  constexpr int64_t kTaskRows = 1024;
  std::vector<size_t> cuts{0};
  int64_t rows = 0;
  for (size_t i = 0; i < contributions.size(); ++i) {
    if (rows >= kTaskRows && contributions[i].prefix != contributions[i - 1].prefix) {
      cuts.push_back(i);
      rows = 0;
    }
    rows += contributions[i].end - contributions[i].begin;
  }
  cuts.push_back(contributions.size());
  return cuts;
}

// Inserts each key that a site reaches along the axes from `Axis` on.
template <int Axis>
void insert_reached(const Site& site, const AxisReach* reach, const KeyLayout& layout, Key key,
                    KeySet& slab) {
  if constexpr (Axis == kAxes) {
    slab.insert(key);
  } else {
    reach[Axis].for_each(site[1 + Axis], [&](int64_t cell) {
      insert_reached<Axis + 1>(site, reach, layout, key | layout.field(1 + Axis, cell), slab);
    });
  }
}

template <int Axis = 1>
void insert_rows(int first_axis, const Sites& input, int64_t begin, int64_t end,
                 const AxisReach* reach, const KeyLayout layout, KeySet& slab) {
  if constexpr (Axis < kAxes) {
    if (Axis < first_axis)
      return insert_rows<Axis + 1>(first_axis, input, begin, end, reach, layout, slab);
  }
  for (int64_t row = begin; row < end; ++row) {
    insert_reached<Axis>(input.site(row), reach, layout, 0, slab);
  }
}

}  // namespace

Sites output_sites(Device& device, const Sites& input, const Geometry& geometry,
                   const std::optional<Extent>& shape, int64_t limit) {
  require(geometry.offsets.empty(), "the sites of listed offsets are found one offset at a time");
  const int axes = input.axes(), x_axis = kAxes - axes;
  const Box box = reached_box(input.layout().box(), geometry, shape);
  std::vector<AxisReach> reach;
  for (int axis = 0; axis < kAxes; ++axis) {
    reach.emplace_back(geometry.windows[axis], geometry.transposed, box.low[1 + axis],
                       box.high[1 + axis]);
  }
  if (input.size() == 0 || box.empty()) return Sites(device, KeyLayout(Box{}, axes), axes, 0);

  const KeyLayout layout(box, axes);
  const std::vector<Contribution> contributions = find_contributions(input, reach[x_axis], layout);
  const std::vector<size_t> cuts = cut_into_tasks(contributions);
  std::vector<std::vector<Key>> parts(cuts.size() - 1);
  std::vector<std::optional<KeySet>> slabs(device.threads.size());
  std::atomic<int64_t> found{0};
  const int64_t most_insertions = input.size() * geometry.volume();
  const int64_t rows_between_checks =
      1 + (1 << 18) * geometry.windows[x_axis].kernel / geometry.volume();
  device.threads.run(parts.size(), [&](int64_t task, int worker) {
    if (!slabs[worker]) slabs[worker].emplace(layout.shift(1 + x_axis), most_insertions);
    KeySet& slab = *slabs[worker];
    std::vector<Key> keys;
    for (size_t i = cuts[task]; i < cuts[task + 1]; ++i) {
      const Contribution& from = contributions[i];
      for (int64_t first = from.begin; first < from.end; first += rows_between_checks) {
        const int64_t end = std::min(from.end, first + rows_between_checks);
        insert_rows(x_axis + 1, input, first, end, reach.data(), layout, slab);
        check_site_limit(found + slab.known_size(), limit);
        ThreadPool::checkpoint();
      }
      if (i + 1 == cuts[task + 1] || contributions[i + 1].prefix != from.prefix) {
        const int64_t before = keys.size();
        slab.drain(from.prefix, keys);
        check_site_limit(found += keys.size() - before, limit);
        check_site_count(found);
      }
    }
    parts[task] = std::move(keys);
  });

  std::vector<int64_t> starts{0};
  for (const auto& part : parts) starts.push_back(starts.back() + part.size());
  Sites sites(device, layout, axes, starts.back());
  device.threads.run(parts.size(), [&](int64_t task, int) {
    std::copy(parts[task].begin(), parts[task].end(), sites.keys() + starts[task]);
    parts[task] = std::vector<Key>();
  });
  return sites;
}

}  // namespace spcli::cpu
