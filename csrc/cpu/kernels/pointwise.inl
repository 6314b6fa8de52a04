// The row-wise kernels: the epilogue, softmax and rounding.

// The last vector of a row may be short, and must not reach into the next row.
#ifndef SPCLI_MASKED_LANES
inline Vector load_first(const float* from, int64_t count) {
  Vector value{};
  for (int64_t lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
}

inline void store_first(float* to, Vector value, int64_t count) {
  for (int64_t lane = 0; lane < count; ++lane) to[lane] = value[lane];
}
#endif

template <bool Whole>
inline void store_canonical(float* to, Vector value, int64_t count) {
  value = value == value ? value + Vector{} : splat(from_bits(kCanonicalNan));
  Whole ? store(to, value) : store_first(to, value, count);
}

template <bool Whole, class Functor>
[[gnu::always_inline]] inline void epilogue_vector(const Epilogue& steps, Functor functor,
                                                   const float* from, int64_t channel, int64_t at,
                                                   int64_t count) {
  const auto read = [count](const float* source) {
    return Whole ? load(source) : load_first(source, count);
  };
  Vector value = read(from);
  if (steps.bias) value += read(steps.bias + channel);
  if (steps.after_bias) store_canonical<Whole>(steps.after_bias + at, value, count);
  if (steps.scale) {
    value = fused_multiply_add(value, read(steps.scale + channel), read(steps.shift + channel));
  }
  if (steps.after_norm) store_canonical<Whole>(steps.after_norm + at, value, count);
  if (steps.residual) value += read(steps.residual + at);
  if (steps.after_residual) store_canonical<Whole>(steps.after_residual + at, value, count);
  store_canonical<Whole>(steps.output + at, functor.forward(value), count);
}

// The template arguments remove the branches from the loop.
template <class Functor, bool Known = false, bool Norm = false, bool Residual = false>
[[gnu::noinline]] void epilogue_rows(const Epilogue& epilogue, Functor functor, const float* values,
                                     int64_t width, int64_t first_row, int64_t rows) {
  Epilogue steps = epilogue;  // A copy cannot alias the stores.
  if constexpr (Known) {
    steps.after_bias = steps.after_norm = steps.after_residual = nullptr;
    if (!Norm) steps.scale = nullptr;
    if (!Residual) steps.residual = nullptr;
    if ((Norm && !steps.scale) || (Residual && !steps.residual)) __builtin_unreachable();
  }
  const int64_t channels = steps.channels;
  int64_t row = 0;
  if (channels < kLanes) {
    // A whole vector is faster than a short one. The next rows overwrite what it spills into them.
    Epilogue padded = steps;
    float terms[3][kLanes];
    const auto pad = [&](const float*& term, float* room) {
      if (term) store(room, load_first(term, channels)), term = room;
    };
    pad(padded.bias, terms[0]), pad(padded.scale, terms[1]), pad(padded.shift, terms[2]);
    for (; (rows - row) * channels >= kLanes; ++row) {
      const int64_t at = (first_row + row) * channels;
      epilogue_vector<true>(padded, functor, values + row * width, 0, at, kLanes);
    }
  }
  for (; row < rows; ++row) {
    const float* from = values + row * width;
    const int64_t at = (first_row + row) * channels;
    int64_t c = 0;
    for (; c + kLanes <= channels; c += kLanes) {
      epilogue_vector<true>(steps, functor, from + c, c, at + c, kLanes);
    }
    if (c == channels) continue;
    if (channels < kLanes) {
      epilogue_vector<false>(steps, functor, from, 0, at, channels);
    } else {  // Doing some channels twice is faster than a short vector.
      c = channels - kLanes;
      epilogue_vector<true>(steps, functor, from + c, c, at + c, kLanes);
    }
  }
}

// The commonest epilogues have loops of their own.
template <class Functor>
auto choose_loop(const Epilogue& steps) {
  if (steps.after_bias || steps.after_norm || steps.after_residual) return epilogue_rows<Functor>;
  if constexpr (std::is_same_v<Functor, Relu>) {
    if (steps.scale && steps.residual) return epilogue_rows<Relu, true, true, true>;
    if (steps.scale) return epilogue_rows<Relu, true, true>;
  } else if constexpr (std::is_same_v<Functor, Identity>) {
    if (steps.scale && !steps.residual) return epilogue_rows<Identity, true, true>;
    if (!steps.residual) return epilogue_rows<Identity, true>;
  }
  return epilogue_rows<Functor>;
}

void run_epilogue(const Epilogue& steps, const float* values, int64_t width, int64_t first_row,
                  int64_t rows) {
  with_functor(steps.activation, [&](auto functor) {
    using Functor = decltype(functor);
    if constexpr (Functor::kTakesVectors) {
      choose_loop<Functor>(steps)(steps, functor, values, width, first_row, rows);
    } else {  // A flat loop over the stored values, which the compiler vectorizes.
      choose_loop<Identity>(steps)(steps, {}, values, width, first_row, rows);
      float* output = steps.output + first_row * steps.channels;
      for (int64_t i = 0, count = rows * steps.channels; i < count; ++i) {
        output[i] = canonical(functor.forward(output[i]));
      }
    }
  });
}

void softmax(const float* input, float* output, int64_t rows, int64_t channels) {
  for (int64_t row = 0; row < rows; ++row) {
    softmax_row(input + row * channels, output + row * channels, channels);
  }
}

void round_all(const float* input, float* output, int64_t count, Precision precision) {
  if (precision == Precision::kFp16) {
    for (int64_t i = 0; i < count; ++i) output[i] = round_to_fp16(input[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) output[i] = round_to_bf16(input[i]);
  }
}
