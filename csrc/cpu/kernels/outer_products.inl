// A weight's gradient. Lanes are output channels, so each value is one chain over a block's pairs.

template <int Floats>
inline void add_widened(const float* sums, double* totals) {
  typedef double Doubles __attribute__((vector_size(sizeof(Vector)), aligned(8), may_alias));
  asm("" : "+r"(sums) : : "memory");  // Widening from memory needs no shuffles.
#pragma GCC unroll 16
  for (int first = 0; first < Floats; first += kLanes / 2) {
    Doubles wide;  // GCC widens this in one instruction, and __builtin_convertvector in four.
    for (int lane = 0; lane < kLanes / 2; ++lane) wide[lane] = sums[first + lane];
    *reinterpret_cast<Doubles*>(totals + first) += wide;
  }
}

// Each pass over a block's pairs prefetches one cache line of the rows of the next block.
struct NextLine {
  NextLine(const OuterProducts& products, int64_t pass) {
    const int64_t input_lines = (products.in_channels + 15) / 16;
    const BlockPairs& next = products.next.count > 0 ? products.next : products.pairs;
    const bool is_input = pass < input_lines;
    rows = is_input ? next.inputs : next.gradients;
    at = 16 * (is_input ? pass : pass - input_lines);
    last = is_input || at < products.width ? next.count - 1 : 0;
  }

  void fetch(int64_t pair) const { __builtin_prefetch(rows[pair < last ? pair : last] + at, 0, 2); }

  const float* const* rows;
  int64_t at;
  int64_t last;
};

template <int Inputs, int Vectors>
[[gnu::noinline]] void add_products(const OuterProducts& products, int64_t in, int64_t out,
                                    int64_t pass) {
  const BlockPairs& pairs = products.pairs;
  const NextLine next(products, pass);
  Vector sums[Inputs][Vectors] = {};
  int64_t pair = 0;
  do {
    next.fetch(pair);
    const float *values = opaque(pairs.inputs[pair] + in),
                *row = opaque(pairs.gradients[pair] + out);
    Vector slopes[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) slopes[v] = load(row + v * kLanes);
#pragma GCC unroll 16
    for (int i = 0; i < Inputs; ++i) {
      const Vector value = splat(values[i]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        sums[i][v] = fused_multiply_add(value, slopes[v], sums[i][v]);
      }
    }
  } while (++pair < pairs.count);
  const int64_t width = products.width;
  double* totals = products.totals + in * width + out;
  alignas(64) float block[Inputs][Vectors * kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < Inputs; ++i) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) store(block[i] + v * kLanes, sums[i][v]);
  }
  for (int i = 0; i < Inputs; ++i) add_widened<Vectors * kLanes>(block[i], totals + i * width);
}

template <int Vectors, int Inputs = kBlockRows[Vectors - 1]>
inline void add_inputs(const OuterProducts& products, int64_t out, int64_t& pass, int64_t in = 0) {
  for (; in + Inputs <= products.in_channels; in += Inputs) {
    add_products<Inputs, Vectors>(products, in, out, pass++);
  }
  if constexpr (Inputs > 1) add_inputs<Vectors, Inputs - 1>(products, out, pass, in);
}

template <int Vectors = kWidestPanel>
inline void add_product_panel(int vectors, const OuterProducts& products, int64_t out,
                              int64_t& pass) {
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return add_product_panel<Vectors - 1>(vectors, products, out, pass);
  }
  add_inputs<Vectors>(products, out, pass);
}

#ifdef SPCLI_SKIP_ZEROS
constexpr int kSkippingVectors = 8;  // With fewer, each sum would wait for its last multiply-add.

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

// For each input channel, the pairs in which it is not zero.
struct NonzeroPairs {
  alignas(64) uint32_t halves[kSumBlockRows / 32 + 1][kSliceInputs];

  // Returns whether enough inputs are zero to make skipping them faster.
  bool find(const float* values, int64_t pairs, int64_t channels) {
    using Bits = int32_t __attribute__((vector_size(sizeof(Vector))));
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
[[gnu::noinline]] bool add_nonzero(const OuterProducts& products, const NonzeroPairs& nonzero,
                                   const float* values, int64_t out, int64_t& pass) {
  Vector slopes[kSumBlockRows * Vectors];
  if (!gather_gradients<Vectors>(products.pairs, out, slopes)) return false;
  alignas(64) float partial[kSliceInputs][Vectors * kLanes];
  for (int64_t first = 0, pairs = products.pairs.count; first < pairs; first += 64) {
    for (int64_t in = 0; in < products.in_channels; ++in) {
      const NextLine next(products, pass / 8);
      for (int64_t pair = pass++ % 8; pair <= next.last; pair += 8) next.fetch(pair);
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

// Skips zeros in as many panels as pay for it, and returns the first output channel that is left.
int64_t add_nonzero_panels(const OuterProducts& products) {
  const int64_t pairs = products.pairs.count, channels = products.in_channels;
  if (products.width < kSkippingVectors * kLanes || pairs < 24 || channels % kLanes != 0) return 0;
  // The inputs are gathered, since rows a power of two apart would evict each other.
  alignas(64) float values[kSumBlockRows * kSliceInputs];
  for (int64_t pair = 0; pair < pairs; ++pair) {
    for (int64_t in = 0; in < channels; in += kLanes) {
      store(values + pair * kSliceInputs + in, load(products.pairs.inputs[pair] + in));
      asm("");  // Else the loop becomes a call to memmove.
    }
  }
  NonzeroPairs nonzero;
  if (!nonzero.find(values, pairs, channels)) return 0;
  int64_t out = 0, pass = 0;
  while (out + kSkippingVectors * kLanes <= products.width &&
         add_nonzero<kSkippingVectors>(products, nonzero, values, out, pass)) {
    out += kSkippingVectors * kLanes;
  }
  return out;
}
#else
int64_t add_nonzero_panels(const OuterProducts&) { return 0; }
#endif

void add_outer_products(const OuterProducts& products) {
  int64_t out = add_nonzero_panels(products);
  for (int64_t vectors, pass = 0; out < products.width; out += vectors * kLanes) {
    vectors = panel_vectors((products.width - out) / kLanes);
    add_product_panel(vectors, products, out, pass);
  }
}
