// The same sums without the inputs that are zero, which after a ReLU are about half of them.
// Weights are finite, so adding such a product changes at most the sign of a zero, which is never
// stored. Rows have their zeros in different places, so a block is one row, and each weight is
// loaded anew.

constexpr int kWidestStrip = 12;  // Vectors: one sum in each register, beside the input.

int strip_vectors(int64_t remaining) { return remaining <= kWidestStrip ? remaining : 8; }

template <int Floats>
inline void prefetch(const float* from) {
  for (int at = 0; at < Floats; at += 16) __builtin_prefetch(from + at);
}

// Adds one group of input channels. `masks` starts at that group's, and so does the panel.
template <int Vectors>
[[gnu::noinline]] void add_rows(const Panel& shared, const Mask* masks, const uint32_t* sources,
                                const uint16_t* targets, int64_t count) {
  const Panel panel = shared;  // A copy cannot alias the stores.
  const int64_t groups = (panel.in_channels + kMaskChannels - 1) / kMaskChannels;
  const float* input = panel.input + sources[0] * panel.in_channels;
  float* row = panel.sums + targets[0] * panel.width;
  Mask mask = masks[sources[0] * groups];
  for (int64_t pair = 0; pair < count; ++pair) {
    const int64_t next = pair + 1 < count ? pair + 1 : pair;
    const float* next_input = panel.input + sources[next] * panel.in_channels;
    float* next_row = panel.sums + targets[next] * panel.width;
    const Mask next_mask = masks[sources[next] * groups];
    prefetch<kMaskChannels>(next_input);
    prefetch<Vectors * kLanes>(next_row);
    if (mask != 0) {
      Vector sums[Vectors];
#pragma GCC unroll 16
      for (int v = 0; v < Vectors; ++v) sums[v] = load(row + v * kLanes);
      do {
        const uint64_t channel = static_cast<unsigned>(__builtin_ctzll(mask));
        const Vector value = splat(input[channel]);
        const float* weights = panel.weights + channel * (Vectors * kLanes);
        asm("" : "+r"(weights));  // Else each load adds an index, which slows some processors.
#pragma GCC unroll 16
        for (int v = 0; v < Vectors; ++v) {
          sums[v] = fused_multiply_add(value, load(weights + v * kLanes), sums[v]);
        }
      } while (mask &= mask - 1);
#pragma GCC unroll 16
      for (int v = 0; v < Vectors; ++v) store(row + v * kLanes, sums[v]);
    }
    input = next_input;
    row = next_row;
    mask = next_mask;
  }
}

template <int Vectors = kWidestStrip>
inline void add_strip(int vectors, const Panel& panel, const Mask* masks, const uint32_t* sources,
                      const uint16_t* targets, int64_t count) {
  if constexpr (Vectors > 0) {
    if (vectors == Vectors) return add_rows<Vectors>(panel, masks, sources, targets, count);
    add_strip<Vectors - 1>(vectors, panel, masks, sources, targets, count);
  }
}

// One strip's weights for one group of channels stay in the first-level cache while a tap's pairs
// pass.
void accumulate_nonzero(const TileProduct& product, const Mask* masks) {
  const TilePairs& pairs = product.pairs;
  for (int64_t tap = 0; tap < product.taps; ++tap) {
    const int64_t first = pairs.tap_starts[tap], count = product.tap_ends[tap] - first;
    if (count == 0) continue;
    const float* weights = product.weights + tap * product.in_channels * product.width;
    for (int64_t out = 0, vectors; out < product.width; out += vectors * kLanes) {
      vectors = strip_vectors((product.width - out) / kLanes);
      for (int64_t in = 0; in < product.in_channels; in += kMaskChannels) {
        const Panel panel{product.input + in, product.in_channels,
                          weights + out * product.in_channels + in * vectors * kLanes,
                          product.sums + out, product.width};
        add_strip(vectors, panel, masks + in / kMaskChannels, pairs.sources + first,
                  pairs.targets + first, count);
      }
    }
  }
}

void find_nonzero(const float* input, int64_t rows, int64_t channels, Mask* masks) {
  for (int64_t row = 0; row < rows; ++row, input += channels) {
    for (int64_t first = 0; first < channels; first += kMaskChannels) {
      const int64_t count = channels - first < kMaskChannels ? channels - first : kMaskChannels;
      Mask mask = 0;
      int64_t c = 0;
      for (; c + kLanes <= count; c += kLanes) mask |= nonzero_lanes(load(input + first + c)) << c;
      for (; c < count; ++c) mask |= Mask{input[first + c] != 0} << c;
      *masks++ = mask;
    }
  }
}

constexpr ZeroSkipping kZeroSkipping{strip_vectors, find_nonzero, accumulate_nonzero};
