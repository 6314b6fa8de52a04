#include "common/neighbours.hpp"
#include "cuda/kernels/launch.cuh"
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
  require(axes == 2 || axes == 3, "sites have two or three axes");
  check_site_count(rows);
  Box box;  // Computed on the host, to avoid a read-back.
  for (int64_t row = 0; row < rows; ++row) box.include(read_site(coords, row, axes));
  const KeyLayout layout(box, axes);
  return {layout, axes, upload_written<Key>(device, rows, [&](Key* keys) {
            for (int64_t row = 0; row < rows; ++row)
              keys[row] = layout.pack(read_site(coords, row, axes));
          })};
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
