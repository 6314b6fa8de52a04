// What is done to each row alone: the epilogue, softmax and rounding.

// The last vector of a row may be short, and must not reach into the next row.
template <bool Whole>
inline Vector load_lanes(const float* from, int64_t count) {
  if constexpr (Whole) return load(from);
  Vector value{};
  for (int64_t lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
}

template <bool Whole>
inline void store_canonical(float* to, Vector value, int64_t count) {
  value = value == value ? value + Vector{} : splat(from_bits(kCanonicalNan));
  if constexpr (Whole) return store(to, value);
  for (int64_t lane = 0; lane < count; ++lane) to[lane] = value[lane];
}

template <bool Whole>
[[gnu::always_inline]] inline void finish_vector(const Epilogue& steps, const float* from,
                                                 int64_t channel, int64_t at, int64_t count) {
  const auto read = [count](const float* source) { return load_lanes<Whole>(source, count); };
  Vector value = read(from);
  if (steps.bias) value += read(steps.bias + channel);
  if (steps.after_bias) store_canonical<Whole>(steps.after_bias + at, value, count);
  if (steps.scale) {
    value = fused_multiply_add(value, read(steps.scale + channel), read(steps.shift + channel));
  }
  if (steps.after_norm) store_canonical<Whole>(steps.after_norm + at, value, count);
  if (steps.residual) value += read(steps.residual + at);
  if (steps.after_residual) store_canonical<Whole>(steps.after_residual + at, value, count);
  if (steps.activation == Activation::kRelu) {
    value = value < Vector{} ? Vector{} : value;
  } else if (steps.activation == Activation::kLeakyRelu) {
    value = value < Vector{} ? value * splat(steps.slope) : value;
  }
  store_canonical<Whole>(steps.output + at, value, count);
}

// What is known beforehand leaves no branch in the loop.
template <bool Known, bool Norm = false, bool Residual = false, bool Relu = false>
[[gnu::noinline]] void finish_rows(const Epilogue& epilogue, const float* values, int64_t width,
                                   int64_t first_row, int64_t rows) {
  Epilogue steps = epilogue;  // A copy cannot alias the stores.
  if constexpr (Known) {
    steps.after_bias = steps.after_norm = steps.after_residual = nullptr;
    steps.activation = Relu ? Activation::kRelu : Activation::kNone;
    if (!Norm) steps.scale = nullptr;
    if (!Residual) steps.residual = nullptr;
    if ((Norm && !steps.scale) || (Residual && !steps.residual)) __builtin_unreachable();
  }
  const int64_t channels = steps.channels;
  for (int64_t row = 0; row < rows; ++row) {
    const float* from = values + row * width;
    const int64_t at = (first_row + row) * channels;
    int64_t c = 0;
    for (; c + kLanes <= channels; c += kLanes) {
      finish_vector<true>(steps, from + c, c, at + c, kLanes);
    }
    if (c == channels) continue;
    if (channels < kLanes) {
      finish_vector<false>(steps, from, 0, at, channels);
    } else {  // Doing some channels twice is faster than a short vector.
      c = channels - kLanes;
      finish_vector<true>(steps, from + c, c, at + c, kLanes);
    }
  }
}

void finish(const Epilogue& steps, const float* values, int64_t width, int64_t first_row,
            int64_t rows) {
  auto chosen = finish_rows<false>;
  if (!steps.after_bias && !steps.after_norm && !steps.after_residual) {
    if (steps.activation == Activation::kRelu && steps.scale) {
      chosen = steps.residual ? finish_rows<true, true, true, true>
                              : finish_rows<true, true, false, true>;
    } else if (steps.activation == Activation::kNone && !steps.residual) {
      chosen = steps.scale ? finish_rows<true, true> : finish_rows<true>;
    }
  }
  chosen(steps, values, width, first_row, rows);
  if (steps.activation == Activation::kSigmoid) {
    const int64_t channels = steps.channels;
    float* output = steps.output + first_row * channels;
    for (int64_t i = 0; i < rows * channels; ++i) output[i] = canonical(sigmoid(output[i]));
  }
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
