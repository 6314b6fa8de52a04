#include "cpu/sort.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "cpu/select.hpp"

namespace spcli::cpu {

// A radix sort from the lowest digit up, in which each thread moves its own share of the items.
KeyedRows sort_by_key(Device& device, KeyedRows items, int bits) {
  constexpr int kWidestDigit = 11;
  constexpr int64_t kLargestShare = 1 << 22;  // A signal waits for one task at most.
  const int64_t count = items.keys.size();
  if (count < 2 || bits == 0) return items;
  const int passes = (bits + kWidestDigit - 1) / kWidestDigit;
  const int digit_bits = (bits + passes - 1) / passes;
  const int64_t buckets = int64_t{1} << digit_bits;
  const int64_t share = std::clamp(count / device.threads.size() + 1, kRowGrain, kLargestShare);
  const int64_t shares = (count + share - 1) / share;

  KeyedRows spare{device.buffer<Key>(count), device.buffer<uint32_t>(count)};
  std::vector<uint32_t> slots;
  for (int shift = 0; shift < bits; shift += digit_bits) {
    const auto digit = [shift, buckets](Key key) { return (key >> shift) & (buckets - 1); };
    slots.assign(shares * buckets, 0);
    device.threads.run_ranges(count, share, [&](int64_t begin, int64_t end, int) {
      uint32_t* counts = &slots[begin / share * buckets];
      const Key* keys = items.keys.data();
      for (int64_t i = begin; i < end; ++i) ++counts[digit(keys[i])];
    });
    uint32_t next = 0;
    for (int64_t bucket = 0; bucket < buckets; ++bucket) {
      for (int64_t s = 0; s < shares; ++s) next += std::exchange(slots[s * buckets + bucket], next);
    }
    device.threads.run_ranges(count, share, [&](int64_t begin, int64_t end, int) {
      uint32_t* places = &slots[begin / share * buckets];
      const Key* keys = items.keys.data();
      const uint32_t* rows = items.rows.data();
      Key* to_keys = spare.keys.data();
      uint32_t* to_rows = spare.rows.data();
      const auto digit_of = digit;  // A copy cannot alias the stores.
      for (int64_t i = begin; i < end; ++i) {
        const uint32_t place = places[digit_of(keys[i])]++;
        to_keys[place] = keys[i];
        to_rows[place] = rows[i];
      }
    });
    std::swap(items, spare);
  }
  return items;
}

Runs find_runs(Device& device, const Buffer<Key>& sorted) {
  const auto starts = device.buffer<uint32_t>(sorted.size() + 1);
  const Key* keys = sorted.data();
  const int64_t count = select(
      device, sorted.size(), [keys](int64_t i) { return i == 0 || keys[i] != keys[i - 1]; },
      [to = starts.data()](int64_t run, int64_t i) { to[run] = i; });
  starts[count] = sorted.size();
  return {starts, count};
}

}  // namespace spcli::cpu
