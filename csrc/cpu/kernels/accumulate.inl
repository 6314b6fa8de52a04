// The convolution's sums. Lanes are output channels, so each value is one chain of fused
// multiply-adds in the order of kernel offsets and input channels, whatever the vector width.

constexpr int kWidestPanel = sizeof kBlockRows / sizeof kBlockRows[0];

// Pairs whose input rows stay in the first-level cache while every panel passes over them.
// Every block height divides it.
constexpr int64_t kChunkPairs = 24;

// Issues the prefetches that are due after this many more multiply-adds.
[[gnu::always_inline]] inline void fetch_ahead(Lookahead& ahead, int64_t products) {
  for (ahead.products += products; ahead.products >= ahead.interval;) {
    ahead.products -= ahead.interval;
    Lookahead::Span& span = ahead.spans[ahead.left - 1];
#pragma GCC unroll 16
    for (int at = 0; at < Lookahead::kStep; at += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(span.next + at), 0, 2);
    }
    if ((span.next += Lookahead::kStep) < span.end) continue;
    if (--ahead.left == 0) ahead.interval = INT64_MAX;
  }
}

struct Panel {
  const float* input;
  int64_t in_channels;
  const float* weights;
  float* sums;
  int64_t width;
  Lookahead* ahead;
};

// The sums of a few pairs, held in registers.
template <int Rows, int Vectors>
struct Block {
  [[gnu::always_inline]] Block(const Panel& panel, const uint32_t* sources,
                               const uint16_t* targets) {
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) {
      inputs[r] = opaque(panel.input + sources[r] * panel.in_channels);
      const float* row = opaque(panel.sums + targets[r] * panel.width);
#pragma GCC unroll 16
      for (int v = 0; v < Vectors; ++v) sums[r][v] = load(row + v * kLanes);
    }
  }

  [[gnu::always_inline]] void add(int64_t channel, const float* weights) {
    Vector weight[Vectors];
#pragma GCC unroll 16
    for (int v = 0; v < Vectors; ++v) weight[v] = load(weights + v * kLanes);
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) {
      const Vector value = splat(inputs[r][channel]);
#pragma GCC unroll 16
      for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = fused_multiply_add(value, weight[v], sums[r][v]);
      }
    }
  }

  [[gnu::always_inline]] void store_sums(const Panel& panel, const uint16_t* targets) const {
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) {
      float* row = opaque(panel.sums + targets[r] * panel.width);
#pragma GCC unroll 16
      for (int v = 0; v < Vectors; ++v) store(row + v * kLanes, sums[r][v]);
    }
  }

  const float* inputs[Rows];
  Vector sums[Rows][Vectors];
};

template <int Rows, int Vectors>
[[gnu::always_inline]] inline void add_block(const Panel& panel, const uint32_t* sources,
                                             const uint16_t* targets) {
  Block<Rows, Vectors> block(panel, sources, targets);
  const float* weights = panel.weights;
  int64_t channel = 0;
  do {
    block.add(channel, weights);
    weights += Vectors * kLanes;
  } while (++channel < panel.in_channels);
  block.store_sums(panel, targets);
}

template <int Rows, int Vectors>
[[gnu::always_inline]] inline void add_short_block(const Panel& panel, const uint32_t* sources,
                                                   const uint16_t* targets, int64_t count) {
  if constexpr (Rows > 0) {
    if (count == Rows) return add_block<Rows, Vectors>(panel, sources, targets);
    add_short_block<Rows - 1, Vectors>(panel, sources, targets, count);
  }
}

template <int Vectors>
[[gnu::noinline]] void add_blocks(const Panel& panel, const uint32_t* sources,
                                  const uint16_t* targets, int64_t count) {
  constexpr int kRows = kBlockRows[Vectors - 1];
  for (; count >= kRows; count -= kRows, sources += kRows, targets += kRows) {
    fetch_ahead(*panel.ahead, kRows * Vectors * kLanes * panel.in_channels);
    add_block<kRows, Vectors>(panel, sources, targets);
  }
  if (count > 0) add_short_block<kRows - 1, Vectors>(panel, sources, targets, count);
}

template <int Vectors = kWidestPanel>
inline void add_panel(int vectors, const Panel& panel, const uint32_t* sources,
                      const uint16_t* targets, int64_t count) {
  if constexpr (Vectors > 0) {
    if (vectors == Vectors) return add_blocks<Vectors>(panel, sources, targets, count);
    add_panel<Vectors - 1>(vectors, panel, sources, targets, count);
  }
}

void accumulate(const TileProduct& product) {
  const TilePairs& pairs = product.pairs;
  for (int64_t offset = 0; offset < product.volume; ++offset) {
    const int64_t end = product.offset_ends[offset];
    for (int64_t first = pairs.offset_starts[offset]; first < end; first += kChunkPairs) {
      const int64_t count = end - first < kChunkPairs ? end - first : kChunkPairs;
      Panel panel{product.input,
                  product.in_channels,
                  product.weights + offset * product.in_channels * product.width,
                  product.sums,
                  product.width,
                  product.ahead};
      for (int64_t remaining = product.width / kLanes; remaining > 0;) {
        const int vectors = panel_vectors(remaining);
        add_panel(vectors, panel, pairs.sources + first, pairs.targets + first, count);
        panel.weights += vectors * kLanes * product.in_channels;
        panel.sums += vectors * kLanes;
        remaining -= vectors;
      }
    }
  }
}
