// Depthwise convolution, in which each output channel reads only its own input channel. Lanes are
// channels, and each value is one chain of fused multiply-adds, whatever the vector width.

constexpr int kDepthwiseVectors = 8;

// Calls visit(vectors as a constant, first channel) for panels that together cover the channels.
template <int Vectors = kDepthwiseVectors, class Visit>
inline void for_each_panel(int64_t channels, const Visit& visit, int64_t first = 0) {
  for (; first + Vectors * kLanes <= channels; first += Vectors * kLanes) {
    visit(std::integral_constant<int, Vectors>(), first);
  }
  if constexpr (Vectors > 1) for_each_panel<Vectors - 1>(channels, visit, first);
}

void accumulate_depthwise(const TileProduct& product) {
  const TilePairs pairs = product.pairs;
  const int64_t width = product.width;
  for (int64_t offset = 0; offset < product.volume; ++offset) {
    const int64_t begin = pairs.offset_starts[offset], end = product.offset_ends[offset];
    if (begin == end) continue;
    for_each_panel(width, [&](auto vectors, int64_t first) {
      Vector weights[vectors.value];
      for (int v = 0; v < vectors; ++v) {
        weights[v] = load(product.weights + offset * width + first + v * kLanes);
      }
      const float* input = product.input + first;
      float* sums = product.sums + first;
      for (int64_t pair = begin; pair < end; ++pair) {
        fetch_ahead(*product.ahead, vectors * kLanes);
        const float* from = input + pairs.sources[pair] * width;
        float* to = sums + pairs.targets[pair] * width;
#pragma GCC unroll 16
        for (int v = 0; v < vectors.value; ++v) {
          store(to + v * kLanes,
                fused_multiply_add(load(from + v * kLanes), weights[v], load(to + v * kLanes)));
        }
      }
    });
  }
}

void add_channel_products(const BlockPairs& pairs, int64_t channels, double* totals) {
  for_each_panel(channels, [&](auto vectors, int64_t first) {
    Vector sums[vectors.value] = {};
    for (int64_t pair = 0; pair < pairs.count; ++pair) {
      const float *input = pairs.inputs[pair] + first, *gradient = pairs.gradients[pair] + first;
#pragma GCC unroll 16
      for (int v = 0; v < vectors.value; ++v) {
        sums[v] =
            fused_multiply_add(load(input + v * kLanes), load(gradient + v * kLanes), sums[v]);
      }
    }
    alignas(64) float block[vectors.value * kLanes];
    for (int v = 0; v < vectors; ++v) store(block + v * kLanes, sums[v]);
    add_widened<vectors.value * kLanes>(block, totals + first);
  });
}
