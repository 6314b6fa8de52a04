// The same sums without the inputs that are zero, which after a ReLU are about half of them.
// Weights are finite, so adding such a product changes at most the sign of a zero, which is never
// stored. Neighbouring sites have many zeros in common, so a block of a few pairs shares each load
// of weights, and skips the channels in which all its inputs are zero.

constexpr int kWidestStrip = sizeof kSkippingRows / sizeof kSkippingRows[0];

int strip_vectors(int64_t remaining) { return remaining <= kWidestStrip ? remaining : 8; }

template <int Floats>
inline void prefetch(const float* from) {
  for (int at = 0; at < Floats; at += 16) __builtin_prefetch(from + at);
}

// A panel and masks that start at one group of input channels.
struct Strip : Panel {
  const Mask* masks;
  int64_t channels;
};

template <int Rows, int Vectors>
[[gnu::noinline]] void add_nonzero_blocks(const Strip& strip, const uint32_t* sources,
                                          const uint16_t* targets, int64_t blocks) {
  const auto mask_of = [&](const uint32_t* rows) {
    Mask any = 0;
    for (int r = 0; r < Rows; ++r) any |= strip.masks[rows[r]];
    return any;
  };
  // Each block's mask is read one step early, so that the wait for its rows overlaps the sums.
  for (Mask next_mask = mask_of(sources); blocks > 0; --blocks, sources += Rows, targets += Rows) {
    Mask mask = next_mask;
    if (blocks > 1) {
      next_mask = mask_of(sources + Rows);
      for (int r = Rows; r < 2 * Rows && Vectors > 2; ++r) {  // Narrower rows gain nothing.
        prefetch<kMaskChannels>(strip.input + sources[r] * strip.in_channels);
        if (Vectors > 4) prefetch<Vectors * kLanes>(strip.sums + targets[r] * strip.width);
      }
    }
    fetch_ahead(*strip.ahead, Rows * Vectors * kLanes * strip.channels);
    if (mask == 0) continue;
    Block<Rows, Vectors> block(strip, sources, targets);
    do {
      const uint64_t channel = static_cast<unsigned>(__builtin_ctzll(mask));
      block.add(channel, opaque(strip.weights + channel * (Vectors * kLanes)));
    } while (mask &= mask - 1);
    block.store_sums(strip, opaque(targets));
  }
}

template <int Vectors = kWidestStrip>
inline void add_strip(int vectors, const Strip& strip, const uint32_t* sources,
                      const uint16_t* targets, int64_t count) {
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return add_strip<Vectors - 1>(vectors, strip, sources, targets, count);
  }
  constexpr int kRows = kSkippingRows[Vectors - 1];
  const int64_t blocks = count / kRows, done = blocks * kRows;
  if (blocks > 0) add_nonzero_blocks<kRows, Vectors>(strip, sources, targets, blocks);
  if (done == count) return;
  // A short last block repeats its last pair, which only stores the same sums again.
  uint32_t last_sources[kRows];
  uint16_t last_targets[kRows];
  for (int r = 0; r < kRows; ++r) {
    const int64_t pair = done + r < count ? done + r : count - 1;
    last_sources[r] = sources[pair];
    last_targets[r] = targets[pair];
  }
  add_nonzero_blocks<kRows, Vectors>(strip, last_sources, last_targets, 1);
}

// One strip's weights for one group of channels stay in the first-level cache while a kernel
// offset's pairs pass.
void accumulate_nonzero(const TileProduct& product, NonzeroMasks masks) {
  const TilePairs& pairs = product.pairs;
  const int64_t ins = product.in_channels;
  for (int64_t offset = 0; offset < product.volume; ++offset) {
    const int64_t first = pairs.offset_starts[offset], count = product.offset_ends[offset] - first;
    if (count == 0) continue;
    const float* weights = product.weights + offset * ins * product.width;
    for (int64_t out = 0, vectors; out < product.width; out += vectors * kLanes) {
      vectors = strip_vectors((product.width - out) / kLanes);
      for (int64_t in = 0; in < ins; in += kMaskChannels) {
        const Panel panel{
            product.input + in, ins,           weights + out * ins + in * vectors * kLanes,
            product.sums + out, product.width, product.ahead};
        const Strip strip{panel, masks.data + in / kMaskChannels * masks.rows,
                          ins - in < kMaskChannels ? ins - in : kMaskChannels};
        add_strip(vectors, strip, pairs.sources + first, pairs.targets + first, count);
      }
    }
  }
}

void find_nonzero(const float* input, int64_t rows, int64_t channels, NonzeroMasks masks) {
  for (int64_t row = 0; row < rows; ++row, input += channels) {
    for (int64_t first = 0; first < channels; first += kMaskChannels) {
      const int64_t count = channels - first < kMaskChannels ? channels - first : kMaskChannels;
      Mask mask = 0;
      int64_t c = 0;
      for (; c + kLanes <= count; c += kLanes) mask |= nonzero_lanes(load(input + first + c)) << c;
      if (c < count) mask |= nonzero_lanes(load_first(input + first + c, count - c)) << c;
      masks.data[first / kMaskChannels * masks.rows + row] = mask;
    }
  }
}

constexpr ZeroSkipping kZeroSkipping{strip_vectors, kSkippingRows, find_nonzero,
                                     accumulate_nonzero};
