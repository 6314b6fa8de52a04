#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "common/neighbours.hpp"
#include "cuda/kernels/launch.cuh"
#include "cuda/sort.hpp"

namespace spcli::cuda {
namespace {

// Given no scratch, CUB only says how much it needs.
template <class Call>
void with_scratch(Device& device, const char* name, const Call& call) {
  size_t bytes = 0;
  check(call(nullptr, bytes), name);
  const Buffer<char> scratch(device, std::max<size_t>(bytes, 1));
  check(call(scratch.data(), bytes), name);
}

}  // namespace

KeyedRows sort_by_key(Device& device, const Buffer<Key>& keys, int bits) {
  check_site_count(keys.size());
  const int count = keys.size();
  const Buffer<uint32_t> numbers(device, count);
  const KeyedRows sorted{Buffer<Key>(device, count), Buffer<uint32_t>(device, count)};
  if (count == 0) return sorted;
  uint32_t* number = numbers.data();
  for_each(device, count, [=] __device__(int64_t i) { number[i] = i; });
  with_scratch(device, "sorting", [&](void* scratch, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, keys.data(), sorted.keys.data(), number,
                                           sorted.rows.data(), count, 0, std::max(bits, 1),
                                           device.stream());
  });
  return sorted;
}

void sum_before(Device& device, const Buffer<uint32_t>& counts) {
  check_site_count(counts.size());
  with_scratch(device, "scanning", [&](void* scratch, size_t& bytes) {
    return cub::DeviceScan::ExclusiveSum(scratch, bytes, counts.data(), counts.data(),
                                         static_cast<int>(counts.size()), device.stream());
  });
}

MarkedRuns mark_runs(Device& device, const Buffer<Key>& sorted, int shift, Key end) {
  const int64_t size = sorted.size();
  const Buffer<uint32_t> ranks(device, size + 1), starts(device, size + 1);
  const Key* keys = sorted.data();
  uint32_t *rank = ranks.data(), *start = starts.data();
  for_each(device, size + 1, [=] __device__(int64_t i) {
    rank[i] = i < size && keys[i] < end && (i == 0 || keys[i] >> shift != keys[i - 1] >> shift);
  });
  sum_before(device, ranks);
  for_each(device, size + 1, [=] __device__(int64_t i) {
    const bool inside = i < size && keys[i] < end;
    const bool follows_last = !inside && (i == 0 || keys[i - 1] < end);
    if (follows_last || (inside && rank[i + 1] != rank[i])) start[rank[i]] = i;
  });
  return {starts, ranks};
}

Runs find_runs(Device& device, const Buffer<Key>& sorted, int shift, Key end) {
  const MarkedRuns runs = mark_runs(device, sorted, shift, end);
  return {runs.starts, read_back(device, runs.before.data() + sorted.size())};
}

}  // namespace spcli::cuda
