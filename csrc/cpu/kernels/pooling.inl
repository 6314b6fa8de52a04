// Pools over windows, in loops over one vector's lanes, which the compiler vectorizes.

// Calls visit(reduction), with the reduction as a constant.
template <class Visit>
inline void with_constant(Reduction reduction, const Visit& visit) {
  using R = Reduction;
  if (reduction == R::kMax) return visit(std::integral_constant<R, R::kMax>());
  if (reduction == R::kMaxFromZero) return visit(std::integral_constant<R, R::kMaxFromZero>());
  if (reduction == R::kMean) return visit(std::integral_constant<R, R::kMean>());
  visit(std::integral_constant<R, R::kSum>());
}

// One vector of a row. The last may be short.
struct Lanes {
  Lanes(const void* row, int64_t first, int64_t channels) {
    const float* from = static_cast<const float*>(row) + first;
    store(values, first + kLanes <= channels ? load(from) : load_first(from, channels - first));
  }

  alignas(64) float values[kLanes];
};

inline int64_t padded(int64_t channels) { return (channels + kLanes - 1) / kLanes * kLanes; }

template <class Body>
[[gnu::always_inline]] inline void for_each_lane(const Body& body) {
#pragma GCC unroll 1  // Unrolled, it would not be vectorized.
  for (int lane = 0; lane < kLanes; ++lane) body(lane);
}

// Calls body(input row, row of the tile, first channel) for each vector of each pair, in order.
template <class Body>
[[gnu::always_inline]] inline void for_each_pair(const PoolTile tile, const Body body) {
  for (int64_t pair = 0; pair < tile.count; ++pair) {
    const int64_t source = tile.pairs.sources[pair], target = tile.pairs.targets[pair];
    for (int64_t c = 0; c < tile.channels; c += kLanes) body(source, target, c);
  }
}

// Writes the tile's rows of `output`, from value(row of the tile, channel).
template <class Value>
[[gnu::always_inline]] inline void write_rows(const PoolTile tile, void* output,
                                              const Value value) {
  float* to = static_cast<float*>(output) + tile.first_row * tile.channels;
  for (int64_t row = 0; row < tile.rows; ++row, to += tile.channels) {
    for (int64_t c = 0; c < tile.channels; c += kLanes) {
      alignas(64) float values[kLanes];
      for_each_lane([&](int lane) { values[lane] = value(row, c + lane); });
      const int64_t left = tile.channels - c;
      left >= kLanes ? store(to + c, load(values)) : store_first(to + c, load(values), left);
    }
  }
}

void reduce_windows(const PoolTile& tile, const float* input, float* output) {
  const int64_t channels = tile.channels, width = padded(channels);
  int32_t counts[kTileRows] = {};
  for (int64_t pair = 0; pair < tile.count; ++pair) ++counts[tile.pairs.targets[pair]];
  with_constant(tile.reduction, [&](auto reduction) {
    static constexpr Reducer kReducer{reduction};
    using Total = std::conditional_t<is_maximum(reduction), float, double>;
    Total* totals = static_cast<Total*>(tile.scratch);
    for (int64_t i = 0, count = tile.rows * width; i < count; ++i) totals[i] = kReducer.start();
    for_each_pair(tile, [=](int64_t source, int64_t target, int64_t c) {
      const Lanes read(input + source * channels, c, channels);
      Total* own = totals + target * width + c;
      for_each_lane([&](int lane) { own[lane] = kReducer.add(own[lane], read.values[lane]); });
    });
    write_rows(tile, output, [=, &counts](int64_t row, int64_t c) {
      return kReducer.finish(totals[row * width + c], counts[row]);
    });
  });
}

void take_notes(const PoolTile& tile, const float* input, int32_t* all_notes) {
  const int64_t channels = tile.channels, width = padded(channels), count = tile.rows * width;
  float* best = static_cast<float*>(tile.scratch);
  int32_t* notes = static_cast<int32_t*>(tile.scratch) + count;
  for (int64_t i = 0; i < count; ++i) best[i] = PoolNote().best;
  for (int64_t i = 0; i < count; ++i) notes[i] = PoolNote().note;
  with_constant(tile.reduction, [&](auto reduction) {
    for_each_pair(tile, [=](int64_t source, int64_t target, int64_t c) {
      const Lanes read(input + source * channels, c, channels);
      const int64_t at = target * width + c;
      for_each_lane([&](int lane) {
        PoolNote seen{best[at + lane], notes[at + lane]};
        seen.see(reduction, source, read.values[lane]);
        best[at + lane] = seen.best;
        notes[at + lane] = seen.note;
      });
    });
  });
  write_rows(tile, all_notes,
             [=](int64_t row, int64_t c) { return from_bits(notes[row * width + c]); });
}

void pool_gradient(const PoolTile& tile, const float* input, const int32_t* notes,
                   const float* gradient, float* result) {
  const int64_t channels = tile.channels, width = padded(channels), first_row = tile.first_row;
  double* totals = static_cast<double*>(tile.scratch);
  for (int64_t i = 0, count = tile.rows * width; i < count; ++i) totals[i] = 0;
  with_constant(tile.reduction, [&](auto reduction) {
    for_each_pair(tile, [=](int64_t window, int64_t target, int64_t c) {
      const int64_t row = first_row + target;
      const Lanes noted(notes + window * channels, c, channels);
      const Lanes slopes(gradient + window * channels, c, channels);
      const Lanes read(input + row * channels, c, channels);
      double* own = totals + target * width + c;
      for_each_lane([&](int lane) {
        own[lane] += pool_share(reduction, to_bits(noted.values[lane]), row, read.values[lane],
                                slopes.values[lane]);
      });
    });
  });
  write_rows(tile, result,
             [=](int64_t row, int64_t c) { return canonical(totals[row * width + c]); });
}

constexpr PoolKernels kPools{reduce_windows, take_notes, pool_gradient};
