#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "common/key_layout.hpp"
#include "cpu/thread_pool.hpp"

namespace spcli::cpu {

// Collects keys of a known width, and gives them back sorted and unique. Narrow keys go in a
// bitmap, with a summary bit for each word so that emptying it does not cost its whole size.
class alignas(64) KeySet {
 public:
  // For a few keys, sorting a list is faster than clearing a large bitmap.
  KeySet(int bits, int64_t most_insertions)
      : use_bitmap_(bits <= kWidestBitmap && (int64_t{1} << bits) / 1024 <= most_insertions) {
    if (!use_bitmap_) return;
    words_.resize((size_t{1} << bits) / 64 + 1);
    summary_.resize(words_.size() / 64 + 1);
  }

  // Inserts `count` keys at even steps. Consecutive ones in one word take a single store.
  void insert(Key key, Key step, int64_t count) {
    if (!use_bitmap_) {
      for (; count > 0; --count, key += step) listed_.push_back(key);
    } else if (step == 1 && count > 0 && (key & 63) + count < 64) {
      set_bits(key, (uint64_t{1} << count) - 1);
    } else {
      for (; count > 0; --count, key += step) set_bits(key, 1);
    }
  }

  // A lower bound on the keys held. A long list loses its repeats here, which bounds its memory.
  int64_t known_size() {
    if (listed_.size() >= 2 * sorted_ + kLongList) compact();
    return sorted_;
  }

  // Appends prefix | key for each key, and leaves the set empty.
  void drain(Key prefix, std::vector<Key>& sorted) {
    compact();
    for (const Key key : listed_) sorted.push_back(prefix | key);
    listed_.clear();
    sorted_ = 0;
    for (size_t group = 0; group < summary_.size(); ++group) {
      for (uint64_t used = std::exchange(summary_[group], 0); used != 0; used &= used - 1) {
        const size_t word = group * 64 + __builtin_ctzll(used);
        for (uint64_t bits = std::exchange(words_[word], 0); bits != 0; bits &= bits - 1) {
          sorted.push_back(prefix | (word * 64 + __builtin_ctzll(bits)));
        }
      }
    }
  }

 private:
  static constexpr int kWidestBitmap = 22;  // Half a megabyte.
  static constexpr int64_t kLongList = 1 << 20;

  void set_bits(Key key, uint64_t bits) {
    words_[key >> 6] |= bits << (key & 63);
    summary_[key >> 12] |= uint64_t{1} << (key >> 6 & 63);
  }

  // Sorts in pieces, between which the call can be interrupted.
  static void sort(Key* begin, Key* end) {
    if (end - begin <= kLongList) return std::sort(begin, end);
    Key* middle = begin + (end - begin) / 2;
    sort(begin, middle);
    ThreadPool::checkpoint();
    sort(middle, end);
    std::inplace_merge(begin, middle, end);
  }

  void compact() {
    sort(listed_.data() + sorted_, listed_.data() + listed_.size());
    std::inplace_merge(listed_.begin(), listed_.begin() + sorted_, listed_.end());
    listed_.erase(std::unique(listed_.begin(), listed_.end()), listed_.end());
    sorted_ = listed_.size();
  }

  bool use_bitmap_;
  std::vector<uint64_t> words_;
  std::vector<uint64_t> summary_;
  std::vector<Key> listed_;
  size_t sorted_ = 0;  // The length of the list's prefix that is sorted and unique.
};

}  // namespace spcli::cpu
