// Sites with the same batch and x form a slab. An output slab depends on only a few input slabs, so
// the slabs are found independently and in order, with no global sort.
#include "cpu/output_sites.hpp"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <utility>
#include <vector>

#include "common/neighbours.hpp"
#include "cpu/key_set.hpp"

namespace spcli::cpu {
namespace {

// Coordinates or keys at even steps.
template <class T>
struct Run {
  T first;
  T step;
  int64_t count;
};

// The output coordinates that one input coordinate reaches along an axis.
class AxisReach {
 public:
  AxisReach(const Window& window, bool transposed, int64_t low, int64_t high)
      : low_(low), high_(high), divide_(transposed ? 1 : window.stride) {
    scale_ = transposed ? window.stride : 1;
    shift_ = transposed ? -window.padding : window.padding;
    step_ = window.dilation / (transposed ? 1 : std::gcd(window.dilation, window.stride));
    by_remainder_.resize(transposed ? 1 : window.stride, {0, transposed ? window.kernel : 0});
    for (int64_t offset = 0; !transposed && offset < window.kernel; ++offset) {
      Outputs& outputs = by_remainder_[offset * window.dilation % window.stride];
      outputs.back = offset * window.dilation / window.stride;
      ++outputs.count;
    }
  }

  Run<int64_t> from(int64_t input) const {
    const int64_t shifted = input * scale_ + shift_, quotient = divide_(shifted);
    const Outputs& outputs = by_remainder_[shifted - quotient * int64_t(by_remainder_.size())];
    int64_t first = quotient - outputs.back, count = outputs.count;
    for (; first < low_ && count > 0; --count) first += step_;
    while (first + (count - 1) * step_ > high_ && count > 0) --count;
    return {first, step_, count};
  }

 private:
  struct Outputs {
    int64_t back;  // How many outputs before the quotient the first of them lands.
    int64_t count;
  };

  int64_t low_, high_;
  FloorDivider divide_;
  int64_t scale_, shift_, step_;
  std::vector<Outputs> by_remainder_;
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
    for (auto [x, x_step, left] = reach.from(site[x_column]); left > 0; --left, x += x_step) {
      found.push_back({layout.field(0, site[0]) | layout.field(x_column, x), begin, end});
    }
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

// One worker's view of an axis, from input keys to output keys. It keeps the runs of the cells
// that it has met, since rows have few different ones.
class CachedReach {
 public:
  CachedReach(const AxisReach& reach, const Sites& input, const KeyLayout& layout, int column)
      : reach_(reach), input_(input.layout()), layout_(layout), column_(column) {
    Key size = 1;
    while (size <= std::min<Key>({input_.mask(column), Key(input.size() / 4), 4095})) size *= 2;
    known_.resize(size, {kNoKey, {}});
    shift_ = input_.shift(column), mask_ = input_.mask(column), last_ = size - 1;
  }

  const Run<Key>& from(Key key) {
    const Key cell = key >> shift_ & mask_;
    auto& [known_cell, run] = known_[cell & last_];
    if (known_cell != cell) known_cell = cell, run = find(key);
    return run;
  }

 private:
  [[gnu::noinline]] Run<Key> find(Key key) const {
    const auto [first, step, count] = reach_.from(input_.unpack(key, column_));
    return {layout_.field(column_, first), Key(step) << layout_.shift(column_), count};
  }

  const AxisReach& reach_;
  const KeyLayout &input_, &layout_;
  int column_, shift_;
  Key mask_, last_;
  std::vector<std::pair<Key, Run<Key>>> known_;
};

// Inserts each key that an input key reaches along these axes.
template <int Axes>
[[gnu::always_inline]] inline void insert_reached(Key input, CachedReach* axes, Key key,
                                                  KeySet& slab) {
  if constexpr (Axes == 0) {
    slab.insert(key, 1, 1);
  } else if constexpr (Axes == 1) {
    const auto [first, step, count] = axes->from(input);
    slab.insert(key + first, step, count);
  } else {
    for (auto [next, step, left] = axes->from(input); left > 0; --left, next += step) {
      insert_reached<Axes - 1>(input, axes + 1, key + next, slab);
    }
  }
}

// One worker's state: the keys of the slab that it is filling, and the axes after x.
struct Slab {
  KeySet keys;
  std::vector<CachedReach> axes{};

  template <size_t Axes = kAxes - 1>
  void add(const Key* begin, const Key* end) {
    if constexpr (Axes > 0) {
      if (axes.size() < Axes) return add<Axes - 1>(begin, end);
    }
    for (CachedReach* all = axes.data(); begin < end; ++begin)
      insert_reached<Axes>(*begin, all, 0, keys);
  }
};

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
  std::vector<std::optional<Slab>> slabs(device.threads.size());
  std::atomic<int64_t> found{0};
  const int64_t most_insertions = input.size() * geometry.volume();
  const int64_t rows_between_checks =
      1 + (1 << 18) * geometry.windows[x_axis].kernel / geometry.volume();
  device.threads.run(parts.size(), [&](int64_t task, int worker) {
    auto& slab = slabs[worker];
    if (!slab) {
      slab.emplace(Slab{{layout.shift(1 + x_axis), most_insertions}});
      for (int axis = x_axis + 1; axis < kAxes; ++axis)
        slab->axes.emplace_back(reach[axis], input, layout, 1 + axis);
    }
    std::vector<Key> keys;
    for (size_t i = cuts[task]; i < cuts[task + 1]; ++i) {
      const Contribution& from = contributions[i];
      for (int64_t first = from.begin; first < from.end; first += rows_between_checks) {
        const int64_t end = std::min(from.end, first + rows_between_checks);
        slab->add(input.keys() + first, input.keys() + end);
        check_site_limit(found + slab->keys.known_size(), limit);
        ThreadPool::checkpoint();
      }
      if (i + 1 == cuts[task + 1] || contributions[i + 1].prefix != from.prefix) {
        const int64_t before = keys.size();
        slab->keys.drain(from.prefix, keys);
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
