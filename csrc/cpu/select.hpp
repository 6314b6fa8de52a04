#pragma once

#include <numeric>
#include <vector>

#include "cpu/device.hpp"

namespace spcli::cpu {

// Calls write(n, item) for the nth item that passes, on all threads, and returns how many do.
template <class Passes, class Write>
int64_t select(Device& device, int64_t items, const Passes& passes, const Write& write) {
  constexpr int64_t kWord = 64;
  const auto words = device.buffer<uint64_t>((items + kWord - 1) / kWord);
  std::vector<int64_t> before((items + kRowGrain - 1) / kRowGrain + 1);
  device.threads.run_ranges(items, kRowGrain, [&](int64_t begin, int64_t end, int) {
    int64_t count = 0;
    for (int64_t first = begin; first < end; first += kWord) {
      uint64_t word = 0;
      for (int64_t i = std::min(end, first + kWord); i-- > first;) word = 2 * word + passes(i);
      words[first / kWord] = word;
      count += __builtin_popcountll(word);
    }
    before[begin / kRowGrain + 1] = count;
  });
  std::partial_sum(before.begin(), before.end(), before.begin());
  device.threads.run_ranges(items, kRowGrain, [&](int64_t begin, int64_t end, int) {
    for (int64_t first = begin, at = before[begin / kRowGrain]; first < end; first += kWord) {
      for (uint64_t word = words[first / kWord]; word != 0; word &= word - 1) {
        write(at++, first + __builtin_ctzll(word));
      }
    }
  });
  return before.back();
}

}  // namespace spcli::cpu
