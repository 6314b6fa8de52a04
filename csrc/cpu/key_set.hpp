#pragma once

#include <algorithm>
#include <vector>

#include "common/key_layout.hpp"

namespace spcli::cpu {

// Collects keys of a known width, and gives them back sorted and unique. Narrow keys go in a
// bitmap, with a summary bit for each word so that emptying it does not cost its whole size.
class alignas(64) KeySet {
 public:
  explicit KeySet(int bits) : use_bitmap_(bits <= kWidestBitmap) {
    if (!use_bitmap_) return;
    words_.resize((size_t{1} << bits) / 64 + 1);
    summary_.resize(words_.size() / 64 + 1);
  }

  void insert(Key key) {
    if (!use_bitmap_) return listed_.push_back(key);
    words_[key >> 6] |= uint64_t{1} << (key & 63);
    summary_[key >> 12] |= uint64_t{1} << (key >> 6 & 63);
  }

  // Appends prefix | key for each key, and leaves the set empty.
  void drain(Key prefix, std::vector<Key>& sorted) {
    std::sort(listed_.begin(), listed_.end());
    listed_.erase(std::unique(listed_.begin(), listed_.end()), listed_.end());
    for (const Key key : listed_) sorted.push_back(prefix | key);
    listed_.clear();
    for (size_t group = 0; group < summary_.size(); ++group) {
      for (uint64_t& used = summary_[group]; used != 0; used &= used - 1) {
        const size_t word = group * 64 + __builtin_ctzll(used);
        for (uint64_t& bits = words_[word]; bits != 0; bits &= bits - 1) {
          sorted.push_back(prefix | (word * 64 + __builtin_ctzll(bits)));
        }
      }
    }
  }

 private:
  static constexpr int kWidestBitmap = 22;  // Half a megabyte.

  bool use_bitmap_;
  std::vector<uint64_t> words_;
  std::vector<uint64_t> summary_;
  std::vector<Key> listed_;
};

}  // namespace spcli::cpu
