#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <string>

#include "common/error.hpp"
#include "common/geometry.hpp"

namespace spcli {

constexpr int kColumns = 1 + kAxes;  // The batch comes first.
using Site = std::array<int64_t, kColumns>;
using Key = uint64_t;

// The top bit is kept free, so that no site has either of the two keys below.
constexpr int kKeyBits = 63;
constexpr Key kEndKey = Key{1} << kKeyBits;  // Follows the last site, to stop a scan.
constexpr Key kNoKey = ~Key{0};              // Stays kNoKey when or-ed with other fields.

// Inclusive bounds on each column.
struct Box {
  Site low = filled(std::numeric_limits<int64_t>::max());
  Site high = filled(std::numeric_limits<int64_t>::min());

  static constexpr Site filled(int64_t value) {
    Site site{};
    for (int c = 0; c < kColumns; ++c) site[c] = value;
    return site;
  }

  bool empty() const {
    for (int c = 0; c < kColumns; ++c) {
      if (low[c] > high[c]) return true;
    }
    return false;
  }

  void include(const Site& site) {
    for (int c = 0; c < kColumns; ++c) {
      low[c] = std::min(low[c], site[c]);
      high[c] = std::max(high[c], site[c]);
    }
  }

  void include(const Box& other) {
    if (other.empty()) return;
    include(other.low);
    include(other.high);
  }
};

// Packs the sites of one box into keys that sort as (batch, x, y, z, t) does. Each column gets
// the bits that its span needs: 21 on each of three axes cover 104 km at 5 cm.
class KeyLayout {
 public:
  KeyLayout(const Box& box, int axes) : KeyLayout(box.empty() ? Box{Site{}, Site{}} : box) {
    for (int c = kColumns - 1; c >= 0; --c) check_int32(c, axes);
    if (bits_ > kKeyBits) throw InputError(describe_overflow(axes));
  }

  // Unchecked, for a GPU, which cannot throw. The box must not be empty.
  SPCLI_ANYWHERE explicit KeyLayout(const Box& box) : box_(box) {
    for (int c = kColumns - 1; c >= 0; --c) {
      const uint64_t top = static_cast<uint64_t>(box_.high[c]) - box_.low[c];
      shift_[c] = bits_;
      while (width_[c] < 64 && top >> width_[c] != 0) ++width_[c];
      bits_ += width_[c];
    }
  }

  SPCLI_ANYWHERE const Box& box() const { return box_; }
  SPCLI_ANYWHERE int bits() const { return bits_; }
  SPCLI_ANYWHERE int shift(int column) const { return shift_[column]; }
  SPCLI_ANYWHERE Key mask(int column) const { return (Key{1} << width_[column]) - 1; }

  // One column's bit field in a key. The value must lie in the box.
  SPCLI_ANYWHERE Key field(int column, int64_t value) const {
    return static_cast<Key>(value - box_.low[column]) << shift_[column];
  }

  // Checking each column separately keeps an overflow from carrying into the next column.
  SPCLI_ANYWHERE Key field_or_none(int column, int64_t value) const {
    const bool inside = int{value >= box_.low[column]} & (value <= box_.high[column]);
    return inside ? field(column, value) : kNoKey;
  }

  SPCLI_ANYWHERE Key pack(const Site& site) const {
    Key key = 0;
    for (int c = 0; c < kColumns; ++c) key |= field(c, site[c]);
    return key;
  }

  SPCLI_ANYWHERE int64_t unpack(Key key, int column) const {
    return static_cast<int64_t>((key >> shift_[column]) & mask(column)) + box_.low[column];
  }

  SPCLI_ANYWHERE Site unpack(Key key) const {
    Site site;
    for (int c = 0; c < kColumns; ++c) site[c] = unpack(key, c);
    return site;
  }

 private:
  static std::string column_name(int column, int axes) {
    return column == 0 ? "batch" : std::string(1, "xyzt"[column - (kColumns - axes)]);
  }

  void check_int32(int column, int axes) const {
    if (box_.low[column] >= INT32_MIN && box_.high[column] <= INT32_MAX) return;
    throw InputError(column_name(column, axes) + " coordinates would run from " +
                     std::to_string(box_.low[column]) + " to " + std::to_string(box_.high[column]) +
                     ", beyond int32");
  }

  std::string describe_overflow(int axes) const {
    std::string spans;
    for (int c = 0; c < kColumns; ++c) {
      if (c > 0 && c < kColumns - axes) continue;
      spans += (c ? ", " : "") + column_name(c, axes) + " " +
               std::to_string(box_.high[c] - box_.low[c] + 1);
    }
    return "the coordinates' spans (" + spans + ") need " + std::to_string(bits_) +
           " bits, and the limit is " + std::to_string(kKeyBits) + " bits of a 64-bit key";
  }

  Box box_;
  std::array<int, kColumns> shift_{};
  std::array<int, kColumns> width_{};
  int bits_ = 0;
};

}  // namespace spcli
