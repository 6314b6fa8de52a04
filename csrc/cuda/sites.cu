#include "common/neighbours.hpp"
#include "cuda/kernels/bounds.cuh"
#include "cuda/sites.hpp"
#include "cuda/sort.hpp"

namespace spcli::cuda {
namespace {

void repack(Device& device, const Sites& sites, KeyLayout to, Key* packed) {
  const KeyLayout from = sites.layout;
  const Key* keys = sites.keys.data();
  for_each(device, sites.size(),
           [=] __device__(int64_t row) { packed[row] = to.pack(from.unpack(keys[row])); });
}

// All that the host needs to know of a caller's rows.
struct RowSurvey {
  Box box;
  int64_t sites = 0;
  int is_unsorted = 0;
};

__global__ void survey_rows(const int32_t* coords, int64_t rows, int axes, RowSurvey* survey) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  include_in_box(survey->box, row < rows ? read_site(coords, row, axes) : Site{}, row < rows);
}

}  // namespace

Sites unique_sites(Device& device, const KeyLayout& layout, int axes, const Buffer<Key>& keys) {
  const Buffer<Key> sorted = sort_by_key(device, keys, layout.bits() + 1).keys;
  const Runs runs = find_runs(device, sorted, 0, end_key(layout));
  const Sites sites{layout, axes, Buffer<Key>(device, runs.count)};
  const Key* all = sorted.data();
  const uint32_t* starts = runs.starts.data();
  Key* unique = sites.keys.data();
  for_each(device, runs.count, [=] __device__(int64_t row) { unique[row] = all[starts[row]]; });
  return sites;
}

Sites pack_sites(Device& device, const int32_t* coords, int64_t rows, int axes) {
  check_axes(axes);
  check_site_count(rows);
  Box box;  // Computed on the host, to avoid a read-back.
  for (int64_t row = 0; row < rows; ++row) box.include(read_site(coords, row, axes));
  const KeyLayout layout(box, axes);
  return {layout, axes, upload_written<Key>(device, rows, [&](Key* keys) {
            for (int64_t row = 0; row < rows; ++row)
              keys[row] = layout.pack(read_site(coords, row, axes));
          })};
}

SortedSites sort_sites(Device& device, const Matrix& coords) {
  const auto integers = [](const Matrix& bits) { return reinterpret_cast<int32_t*>(bits.data()); };
  const int64_t rows = coords.rows;
  const int axes = coords.channels - 1;
  if (rows == 0) return {pack_sites(device, nullptr, 0, axes), std::nullopt, std::nullopt};
  check_axes(axes);
  RowSurvey found;
  const Buffer<RowSurvey> surveyed = upload(device, &found, 1);
  RowSurvey* survey = surveyed.data();
  const int32_t* given = integers(coords);
  constexpr int kThreads = 256;
  launch(device, survey_rows, dim3(divide_up(rows, kThreads)), kThreads, given, rows, axes, survey);

  // The host does not know the keys' layout yet. So each thread derives it, and all bits are
  // sorted.
  const Buffer<Key> unsorted(device, rows);
  Key* keys = unsorted.data();
  for_each(device, rows, [=] __device__(int64_t row) {
    const KeyLayout layout(survey->box);
    keys[row] = layout.bits() > kKeyBits ? 0 : layout.pack(read_site(given, row, axes));
  });
  const KeyedRows items = sort_by_key(device, unsorted, kKeyBits);
  const MarkedRuns runs = mark_runs(device, items.keys, 0, kEndKey);
  const uint32_t *order = items.rows.data(), *before = runs.before.data();
  const Matrix site_of_row(device, rows, 1);
  int32_t* site_of = integers(site_of_row);
  for_each(device, rows, [=] __device__(int64_t i) {
    site_of[order[i]] = before[i + 1] - 1;
    if (i == 0) survey->sites = before[rows];
    if (i > 0 && keys[i - 1] >= keys[i]) survey->is_unsorted = 1;
  });
  download(device, surveyed, &found);

  const KeyLayout layout(found.box, axes);  // It refuses a box that needs too many bits.
  if (!found.is_unsorted) return {Sites{layout, axes, unsorted}, std::nullopt, std::nullopt};
  const Sites sites{layout, axes, Buffer<Key>(device, found.sites)};
  const Matrix first_rows(device, found.sites, 1);
  const uint32_t* starts = runs.starts.data();
  Key* unique = sites.keys.data();
  int32_t* first = integers(first_rows);
  for_each(device, found.sites, [=] __device__(int64_t site) {
    first[site] = order[starts[site]];
    unique[site] = keys[first[site]];
  });
  return {sites, first_rows, site_of_row};
}

Buffer<int32_t> unpack_sites(Device& device, const Sites& sites) {
  const KeyLayout layout = sites.layout;
  const int axes = sites.axes;
  const Buffer<int32_t> coords(device, sites.size() * (1 + axes));
  const Key* keys = sites.keys.data();
  int32_t* to = coords.data();
  for_each(device, sites.size(),
           [=] __device__(int64_t row) { write_site(layout.unpack(keys[row]), to, row, axes); });
  return coords;
}

bool same_sites(Device& device, const Sites& a, const Sites& b) {
  if (a.size() != b.size() || a.axes != b.axes) return false;
  const Buffer<int> flag = zeros<int>(device, 1);
  const KeyLayout left = a.layout, right = b.layout;
  const Key *lefts = a.keys.data(), *rights = b.keys.data();
  int* differs = flag.data();
  for_each(device, a.size(), [=] __device__(int64_t row) {
    for (int column = 0; column < kColumns; ++column) {
      if (left.unpack(lefts[row], column) != right.unpack(rights[row], column))
        atomicOr(differs, 1);
    }
  });
  return !read_back(device, differs);
}

Sites unite_sites(Device& device, const Sites& a, const Sites& b) {
  require(a.axes == b.axes, "sites to unite must have the same axes");
  Box box;
  if (a.size() > 0) box.include(a.layout.box());
  if (b.size() > 0) box.include(b.layout.box());
  const KeyLayout layout(box, a.axes);
  const Buffer<Key> both(device, a.size() + b.size());
  repack(device, a, layout, both.data());
  repack(device, b, layout, both.data() + a.size());
  return unique_sites(device, layout, a.axes, both);
}

double isolated_share(Device& device, const Sites& sites, int64_t samples) {
  const int64_t size = sites.size(), taken = std::min(samples, size);
  if (taken == 0) return 0;
  const Buffer<int> count = zeros<int>(device, 1);
  const KeyLayout layout = sites.layout;
  const Key* keys = sites.keys.data();
  int* isolated = count.data();
  for_each(device, taken, [=] __device__(int64_t i) {
    if (!has_neighbour(layout, keys, size, i * size / taken)) atomicAdd(isolated, 1);
  });
  return static_cast<double>(read_back(device, isolated)) / taken;
}

}  // namespace spcli::cuda
