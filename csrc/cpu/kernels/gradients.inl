// Sums over rows for the parameters' gradients, and what is done to each row alone.

// Lanes are output channels and registers are input channels, so each value is one chain over the
// pairs. Rows of `values` are kSliceInputs apart.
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
  for (int i = 0; i < Inputs; ++i, totals += width) {
    const float* row = block[i];
    asm("" : "+r"(row) : : "memory");  // Widening from memory needs no shuffles.
#pragma GCC unroll 64
    for (int lane = 0; lane < Vectors * kLanes; ++lane) totals[lane] += row[lane];
  }
}

template <int Vectors, int Inputs = kBlockRows[Vectors - 1]>
inline void add_inputs(const OuterProducts& products, const float* values, const Vector* slopes,
                       double* totals, int64_t in = 0) {
  for (; in + Inputs <= products.in_channels; in += Inputs) {
    add_products<Inputs, Vectors>(values + in, slopes, products.pairs, totals + in * products.width,
                                  products.width);
  }
  if constexpr (Inputs > 1) add_inputs<Vectors, Inputs - 1>(products, values, slopes, totals, in);
}

template <int Vectors = kWidestPanel>
inline void add_product_panel(int vectors, const OuterProducts& products, const float* values,
                              Vector* slopes, int64_t out) {
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) {
      return add_product_panel<Vectors - 1>(vectors, products, values, slopes, out);
    }
  }
  for (int64_t pair = 0; pair < products.pairs; ++pair) {
    const float* row = products.gradient + products.gradient_at[pair] + out;
    for (int v = 0; v < Vectors; ++v) slopes[pair * Vectors + v] = load(row + v * kLanes);
  }
  add_inputs<Vectors>(products, values, slopes, products.totals + out);
}

// Both operands are gathered first: rows a power of two apart would evict each other.
void add_outer_products(const OuterProducts& products) {
  alignas(64) float values[kSumBlockRows * kSliceInputs];
  Vector slopes[kSumBlockRows * kWidestPanel];
  for (int64_t pair = 0; pair < products.pairs; ++pair) {
    const float* row = products.input + products.input_at[pair];
    float* to = values + pair * kSliceInputs;
    int64_t in = 0;
    for (; in + kLanes <= products.in_channels; in += kLanes) {
      store(to + in, load(row + in));
      asm("");  // Else the loop becomes a call to memmove.
    }
    for (; in < products.in_channels; ++in) to[in] = row[in];
  }
  for (int64_t out = 0, vectors; out < products.width; out += vectors * kLanes) {
    vectors = panel_vectors((products.width - out) / kLanes);
    add_product_panel(vectors, products, values, slopes, out);
  }
}

void sum_block(const float* a, const float* b, const float* centres, int64_t rows, int64_t channels,
               float* __restrict sums) {
  for (int64_t c = 0; c < 2 * channels; ++c) sums[c] = 0;
  for (int64_t row = 0; row < rows; ++row, a += channels, b += channels) {
    for (int64_t c = 0; c < channels; ++c) {
      const float centred = a[c] - centres[c];
      sums[c] += centred;
      sums[channels + c] =
          __builtin_fmaf(centred, b[c] - centres[channels + c], sums[channels + c]);
    }
  }
}

template <Activation Kind>
void through_all(float slope, const float* values, const float* gradient, float* result,
                 int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    result[i] = through_activation(Kind, slope, values[i], gradient[i]);
  }
}

void activation_gradient(Activation activation, float slope, const float* values,
                         const float* gradient, float* result, int64_t count) {
  const auto all = activation == Activation::kRelu        ? through_all<Activation::kRelu>
                   : activation == Activation::kLeakyRelu ? through_all<Activation::kLeakyRelu>
                                                          : through_all<Activation::kSigmoid>;
  all(slope, values, gradient, result, count);
}

void norm_gradient(NormTerms terms, const float* input, const float* gradient,
                   float* __restrict result, int64_t rows, int64_t channels) {
  for (int64_t at = 0; at < rows * channels; at += channels) {
    for (int64_t c = 0; c < channels; ++c) {
      result[at + c] = through_norm(terms, c, input[at + c], gradient[at + c]);
    }
  }
}

constexpr GradientKernels kGradients{add_outer_products, sum_block, activation_gradient,
                                     norm_gradient};
