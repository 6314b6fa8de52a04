#include "cpu/copying.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "common/error.hpp"

namespace spcli::cpu {
namespace {

// Clang ignores `aligned` after a `using` declaration, so unaligned vectors are typedefs.
typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));

constexpr int64_t kLineFloats = 16;
constexpr int64_t kByteGrain = 8 * kValueGrain;

// Listed rows lie anywhere, so the first cache lines of the next few are fetched ahead.
struct RowPrefetch {
  RowPrefetch(const Matrix& whole, const uint32_t* listed, int64_t count)
      : data(whole.data()), channels(whole.channels), rows(listed), last(count - 1) {}

  // GCC drops the call of a function that only prefetches, unless it is inlined first.
  [[gnu::always_inline]] void ahead_of(int64_t index) const {
    const float* later = data + rows[std::min(index + distance, last)] * channels;
    for (int64_t at = 0; at < fetched; at += kLineFloats) __builtin_prefetch(later + at);
  }

  const float* data;
  int64_t channels;
  const uint32_t* rows;
  int64_t last;
  int64_t fetched = std::min(channels, 8 * kLineFloats);
  int64_t distance = 4 + 32 * kLineFloats / std::max(channels, kLineFloats);
};

// Copies without a call of memcpy, which costs more than a short row does.
inline void copy_row(const float* from, float* to, int64_t count) {
  int64_t at = 0;
  for (; at + 4 <= count; at += 4) {
    *reinterpret_cast<Quad*>(to + at) = *reinterpret_cast<const Quad*>(from + at);
    asm("");
  }
  for (; at < count; ++at) to[at] = from[at];
}

inline void transpose_quads(const float* from, int64_t from_step, float* to, int64_t to_step) {
  const auto row = [&](int index) {
    return *reinterpret_cast<const Quad*>(from + index * from_step);
  };
  const auto low = [](Quad a, Quad b) { return Quad{a[0], b[0], a[1], b[1]}; };
  const auto high = [](Quad a, Quad b) { return Quad{a[2], b[2], a[3], b[3]}; };
  const Quad halves[] = {low(row(0), row(2)), low(row(1), row(3)), high(row(0), row(2)),
                         high(row(1), row(3))};
  for (int half = 0; half < 4; half += 2) {
    *reinterpret_cast<Quad*>(to + half * to_step) = low(halves[half], halves[half + 1]);
    *reinterpret_cast<Quad*>(to + (half + 1) * to_step) = high(halves[half], halves[half + 1]);
  }
}

// Both sizes are at least four. The last block of each overlaps the one before.
void transpose(const float* from, int64_t from_step, float* to, int64_t to_step, int64_t rows,
               int64_t columns) {
  for (int64_t first = 0; first < rows; first += kLineFloats) {
    for (int64_t next = 0; next < columns; next += 4) {
      const int64_t column = std::min(next, columns - 4);
      for (int64_t at = first; at < std::min(rows, first + kLineFloats); at += 4) {
        const int64_t row = std::min(at, rows - 4);
        transpose_quads(from + row * from_step + column, from_step, to + column * to_step + row,
                        to_step);
      }
    }
  }
}

int fastest_axis(const Axes& sizes, const Axes& steps) {
  const auto step = [&](int axis) { return sizes[axis] > 1 ? std::abs(steps[axis]) : INT64_MAX; };
  return std::min({0, 1, 2}, [&](int a, int b) { return step(a) < step(b); });
}

}  // namespace

void copy_strided(const Axes& sizes, const float* from, Axes from_steps, float* to, Axes to_steps) {
  const int read = fastest_axis(sizes, from_steps), written = fastest_axis(sizes, to_steps);
  if (from_steps[read] < 0) {
    from += (sizes[read] - 1) * std::exchange(from_steps[read], -from_steps[read]);
    to += (sizes[read] - 1) * std::exchange(to_steps[read], -to_steps[read]);
  }
  const int middle = read == written ? (read + 1) % 3 : read, outer = 3 - written - middle;
  const bool has_runs = from_steps[read] == 1 && to_steps[written] == 1;
  for (int64_t i = 0; i < sizes[outer]; ++i, from += from_steps[outer], to += to_steps[outer]) {
    if (has_runs && read != written && std::min(sizes[read], sizes[written]) >= 4) {
      transpose(from, from_steps[written], to, to_steps[read], sizes[written], sizes[read]);
      continue;
    }
    for (int64_t j = 0; j < sizes[middle]; ++j) {
      const float* source = from + j * from_steps[middle];
      float* target = to + j * to_steps[middle];
      if (has_runs && read == written) {
        copy_row(source, target, sizes[written]);
        continue;
      }
      for (int64_t k = 0; k < sizes[written]; ++k) {
        target[k * to_steps[written]] = source[k * from_steps[written]];
      }
    }
  }
}

WeightLayout::WeightLayout(const std::vector<int64_t>& sizes, const std::vector<int64_t>& steps)
    : outs(sizes.at(0)), ins(sizes.at(1)), out_step(steps.at(0)), in_step(steps.at(1)), offsets{0} {
  require(*std::min_element(sizes.begin(), sizes.end()) > 0, "weights cannot be empty");
  for (size_t axis = sizes.size(); axis-- > 2;) {
    const int64_t inner = volume(), step = steps.at(axis);
    offsets.resize(inner * sizes[axis]);
    for (int64_t i = inner; i < volume(); ++i) offsets[i] = offsets[i - inner] + step;
  }
  if (volume() == 1 || std::abs(offsets[1]) != 1) return;
  const auto is_gap = [&](int64_t before, int64_t after) { return after - before != offsets[1]; };
  if (std::adjacent_find(offsets.begin(), offsets.end(), is_gap) == offsets.end()) {
    offset_step = offsets[1];
  }
}

Matrix take_rows(Device& device, const Matrix& input, const Matrix& rows) {
  require_shape(rows, rows.rows, 1);
  const auto* index = reinterpret_cast<const uint32_t*>(rows.data());
  const Matrix output(device, rows.rows, input.channels);
  const int64_t channels = input.channels;
  for_row_ranges(device, output, [&](int64_t first, int64_t count) {
    const uint32_t highest = *std::max_element(index + first, index + first + count);
    require(highest < input.rows, "a row to take does not exist");
    const RowPrefetch prefetch(input, index, first + count);
    for (int64_t row = first; row < first + count; ++row) {
      prefetch.ahead_of(row);
      copy_row(input.row(index[row]), output.row(row), channels);
    }
  });
  return output;
}

void put_rows(const float* from, int64_t count, const Matrix& output, const uint32_t* rows) {
  const int64_t channels = output.channels;
  const RowPrefetch prefetch(output, rows, count);
  for (int64_t row = 0; row < count; ++row) {
    prefetch.ahead_of(row);
    copy_row(from + row * channels, output.row(rows[row]), channels);
  }
}

Buffer<uint8_t> copy_bytes(Device& device, const uint8_t* from, int64_t size) {
  const auto copy = device.buffer<uint8_t>(size);
  device.threads.run_ranges(size, kByteGrain, [&](int64_t begin, int64_t end, int) {
    std::memcpy(&copy[begin], from + begin, end - begin);
  });
  return copy;
}

bool same_bytes(Device& device, const uint8_t* a, const uint8_t* b, int64_t size) {
  std::atomic<bool> same = true;
  device.threads.run_ranges(size, kByteGrain, [&](int64_t begin, int64_t end, int) {
    if (same && std::memcmp(a + begin, b + begin, end - begin) != 0) same = false;
  });
  return same;
}

}  // namespace spcli::cpu
