// A weight's gradient. Lanes are output channels, so each value is one chain over a block's pairs.
// Both operands are gathered first, since rows a power of two apart would evict each other.

// Spreads the fetching of the next block's rows over the work on this one.
struct Fetcher {
  const OuterProducts& products;
  int64_t pair = 0;

  void some(int64_t count) {
    for (; count > 0 && pair < products.next.count; --count, ++pair) {
      const float *input = products.next.inputs[pair], *gradient = products.next.gradients[pair];
      for (int64_t at = 0; at < products.in_channels; at += 16)
        __builtin_prefetch(input + at, 0, 2);
      for (int64_t at = 0; at < products.width; at += 16) __builtin_prefetch(gradient + at, 0, 2);
    }
  }
};

template <int Floats>
inline void add_widened(const float* sums, double* totals) {
  using Doubles = double __attribute__((vector_size(sizeof(Vector)), aligned(8), may_alias));
  asm("" : "+r"(sums) : : "memory");  // Widening from memory needs no shuffles.
#pragma GCC unroll 16
  for (int first = 0; first < Floats; first += kLanes / 2) {
    Doubles wide;  // GCC widens this in one instruction, and __builtin_convertvector in four.
    for (int lane = 0; lane < kLanes / 2; ++lane) wide[lane] = sums[first + lane];
    *reinterpret_cast<Doubles*>(totals + first) += wide;
  }
}

// Gathers the block's gradients, and returns whether they are all finite.
template <int Vectors>
inline bool gather_gradients(const BlockPairs& pairs, int64_t out, Vector* slopes) {
  Vector zeros[Vectors] = {};
  for (int64_t pair = 0, count = pairs.count; pair < count; ++pair) {
    const float* row = pairs.gradients[pair] + out;
#pragma GCC unroll 16
    for (int v = 0; v < Vectors; ++v) {
      const Vector slope = slopes[pair * Vectors + v] = load(row + v * kLanes);
      zeros[v] = fused_multiply_add(slope, Vector{}, zeros[v]);
    }
  }
  for (int v = 1; v < Vectors; ++v) zeros[0] += zeros[v];
  bool finite = true;
  for (int lane = 0; lane < kLanes; ++lane) finite &= zeros[0][lane] == 0;
  return finite;
}

// Rows of `values` are kSliceInputs apart.
template <int Inputs, int Vectors>
[[gnu::noinline]] void add_products(const float* values, const Vector* slopes, int64_t pairs,
                                    double* totals, int64_t width) {
  Vector sums[Inputs][Vectors] = {};
  do {
#pragma GCC unroll 16
    for (int i = 0; i < Inputs; ++i) {
      const Vector value = splat(values[i]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        sums[i][v] = fused_multiply_add(value, slopes[v], sums[i][v]);
      }
    }
    values += kSliceInputs;
    slopes += Vectors;
  } while (--pairs > 0);
  alignas(64) float block[Inputs][Vectors * kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < Inputs; ++i) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) store(block[i] + v * kLanes, sums[i][v]);
  }
  for (int i = 0; i < Inputs; ++i) add_widened<Vectors * kLanes>(block[i], totals + i * width);
}

template <int Vectors, int Inputs = kBlockRows[Vectors - 1]>
inline void add_inputs(Fetcher& fetcher, const float* values, const Vector* slopes, double* totals,
                       int64_t in = 0) {
  const OuterProducts& products = fetcher.products;
  for (; in + Inputs <= products.in_channels; in += Inputs) {
    fetcher.some(1 + products.pairs.count / 16);
    add_products<Inputs, Vectors>(values + in, slopes, products.pairs.count,
                                  totals + in * products.width, products.width);
  }
  if constexpr (Inputs > 1) add_inputs<Vectors, Inputs - 1>(fetcher, values, slopes, totals, in);
}

template <int Vectors = kWidestPanel>
inline void add_product_panel(int vectors, Fetcher& fetcher, const float* values, Vector* slopes,
                              int64_t out) {
  if constexpr (Vectors > 1) {
    if (vectors < Vectors)
      return add_product_panel<Vectors - 1>(vectors, fetcher, values, slopes, out);
  }
  gather_gradients<Vectors>(fetcher.products.pairs, out, slopes);
  add_inputs<Vectors>(fetcher, values, slopes, fetcher.products.totals + out);
}

constexpr int kWidestSkip = 8;

#ifdef SPCLI_SKIP_ZEROS
// For each input channel, the pairs in which it is not zero.
struct NonzeroPairs {
  alignas(64) uint32_t halves[kSumBlockRows / 32 + 1][kSliceInputs];

  // Returns whether enough inputs are zero to make skipping them faster.
  bool find(const float* values, int64_t pairs, int64_t channels) {
    using Bits = int32_t __attribute__((vector_size(sizeof(Vector))));
    if (pairs < 24 || channels % kLanes != 0) return false;
    Bits nonzero{};
    for (int64_t first = 0; first < pairs + 32; first += 32) {
      for (int64_t in = 0; in < channels; in += kLanes) {
        Bits bits{};
        for (int64_t pair = pairs < first + 32 ? pairs : first + 32; pair-- > first;) {
          const Bits present = load(values + pair * kSliceInputs + in) != Vector{};
          bits = (bits << 1) | (present & 1);
          nonzero -= present;
        }
        __builtin_memcpy(&halves[first / 32][in], &bits, sizeof bits);
      }
    }
    int64_t count = 0;
    for (int lane = 0; lane < kLanes; ++lane) count += nonzero[lane];
    return count < 0.65 * pairs * channels;
  }

  Mask from(int64_t pair, int64_t in) const {
    return halves[pair / 32][in] | Mask{halves[pair / 32 + 1][in]} << 32;
  }
};

// Zero times a finite gradient changes no sum. 64 pairs' gradients stay in the first-level cache.
template <int Vectors>
[[gnu::noinline]] bool add_nonzero(Fetcher& fetcher, const NonzeroPairs& nonzero,
                                   const float* values, Vector* slopes, int64_t out) {
  const OuterProducts& products = fetcher.products;
  if (!gather_gradients<Vectors>(products.pairs, out, slopes)) return false;
  alignas(64) float partial[kSliceInputs][Vectors * kLanes];
  for (int64_t first = 0, pairs = products.pairs.count; first < pairs; first += 64) {
    for (int64_t in = 0; in < products.in_channels; ++in) {
      fetcher.some(1);
      Vector sums[Vectors];
#pragma GCC unroll 16
      for (int v = 0; v < Vectors; ++v) sums[v] = first ? load(partial[in] + v * kLanes) : Vector{};
      const float* column = values + first * kSliceInputs + in;
      for (Mask mask = nonzero.from(first, in); mask != 0; mask &= mask - 1) {
        const uint64_t pair = static_cast<unsigned>(__builtin_ctzll(mask));
        const Vector value = splat(column[pair * kSliceInputs]);
        const Vector* row = slopes + (first + pair) * Vectors;
        asm("" : "+r"(row));  // Else each load adds an index, which slows some processors.
#pragma GCC unroll 16
        for (int v = 0; v < Vectors; ++v) sums[v] = fused_multiply_add(value, row[v], sums[v]);
      }
#pragma GCC unroll 16
      for (int v = 0; v < Vectors; ++v) store(partial[in] + v * kLanes, sums[v]);
      if (first + 64 >= pairs) {
        add_widened<Vectors * kLanes>(partial[in], products.totals + in * products.width + out);
      }
    }
  }
  return true;
}
#endif

void add_outer_products(const OuterProducts& products) {
  alignas(64) float values[kSumBlockRows * kSliceInputs];
  Vector slopes[kSumBlockRows * kWidestSkip];
  const int64_t pairs = products.pairs.count, channels = products.in_channels;
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const float* row = products.pairs.inputs[pair];
    float* to = values + pair * kSliceInputs;
    int64_t in = 0;
    for (; in + kLanes <= channels; in += kLanes) {
      store(to + in, load(row + in));
      asm("");  // Else the loop becomes a call to memmove.
    }
    for (; in < channels; ++in) to[in] = row[in];
  }
  Fetcher fetcher{products};
  int64_t out = 0;
#ifdef SPCLI_SKIP_ZEROS
  NonzeroPairs nonzero;
  if (products.width >= 6 * kLanes && nonzero.find(values, pairs, channels)) {
    for (int64_t left; (left = (products.width - out) / kLanes) >= 6;) {
      const bool wide = left >= kWidestSkip && left != 12;
      const auto add = wide ? add_nonzero<kWidestSkip> : add_nonzero<6>;
      if (!add(fetcher, nonzero, values, slopes, out)) break;
      out += (wide ? kWidestSkip : 6) * kLanes;
    }
  }
#endif
  for (int64_t vectors; out < products.width; out += vectors * kLanes) {
    vectors = panel_vectors((products.width - out) / kLanes);
    add_product_panel(vectors, fetcher, values, slopes, out);
  }
}
