// The convolution's sums. Lanes are output channels, so each value is one chain of fused
// multiply-adds in the order of taps and input channels, whatever the vector width.

constexpr int kWidestPanel = sizeof kBlockRows / sizeof kBlockRows[0];

// Pairs whose input rows stay in the first-level cache while every panel passes over them.
// Every block height divides it.
constexpr int64_t kChunkPairs = 24;

struct Panel {
  const float* input;
  int64_t in_channels;
  const float* weights;
  float* sums;
  int64_t width;
};

template <int Rows, int Vectors>
[[gnu::always_inline]] inline void add_block(const Panel& panel, const uint32_t* sources,
                                             const uint16_t* targets) {
  const float* inputs[Rows];
  Vector sums[Rows][Vectors];
#pragma GCC unroll 16
  for (int r = 0; r < Rows; ++r) {
    inputs[r] = panel.input + sources[r] * panel.in_channels;
    const float* row = panel.sums + targets[r] * panel.width;
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) sums[r][v] = load(row + v * kLanes);
  }
  const float* weights = panel.weights;
  int64_t channel = 0;
  do {
    Vector weight[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) weight[v] = load(weights + v * kLanes);
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) {
      const Vector value = splat(inputs[r][channel]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = fused_multiply_add(value, weight[v], sums[r][v]);
      }
    }
    weights += Vectors * kLanes;
  } while (++channel < panel.in_channels);
#pragma GCC unroll 16
  for (int r = 0; r < Rows; ++r) {
    float* row = panel.sums + targets[r] * panel.width;
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) store(row + v * kLanes, sums[r][v]);
  }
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
[[gnu::noinline]] void add_blocks(const Panel& shared, const uint32_t* sources,
                                  const uint16_t* targets, int64_t count) {
  constexpr int kRows = kBlockRows[Vectors - 1];
  const Panel panel = shared;  // A copy cannot alias the stores.
  for (; count >= kRows; count -= kRows, sources += kRows, targets += kRows) {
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
  for (int64_t tap = 0; tap < product.taps; ++tap) {
    const int64_t end = product.tap_ends[tap];
    for (int64_t first = pairs.tap_starts[tap]; first < end; first += kChunkPairs) {
      const int64_t count = end - first < kChunkPairs ? end - first : kChunkPairs;
      Panel panel{product.input, product.in_channels,
                  product.weights + tap * product.in_channels * product.width, product.sums,
                  product.width};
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
