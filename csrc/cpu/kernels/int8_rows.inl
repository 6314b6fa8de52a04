// What int8 does to each row alone, in plain loops that the compiler vectorizes.

// Narrowing is a loop of its own. Joined to the arithmetic, both take several times as long.
[[gnu::noinline]] void store_codes(const float* __restrict steps, int64_t width, float* words,
                                   int64_t stride, int64_t rows, int64_t channels) {
  if (width == channels && channels % kCodesInWord == 0) {  // All the rows are one loop.
    channels *= rows;
    rows = 1;
  }
  for (int64_t row = 0; row < rows; ++row, steps += width) {
    int8_t* __restrict codes = reinterpret_cast<int8_t*>(words + row * stride);
    for (int64_t c = 0; c < channels; ++c) codes[c] = nearest_code(steps[c]);
  }
}

void quantize_rows(const float* __restrict values, Int8Rows output, int64_t rows,
                   int64_t channels) {
  constexpr int64_t kAtOnce = 1024;
  float steps[kAtOnce];
  if (channels % kCodesInWord == 0) {
    channels *= rows;
    rows = 1;
  }
  for (int64_t row = 0; row < rows; ++row, values += channels) {
    for (int64_t first = 0; first < channels; first += kAtOnce) {
      const int64_t count = channels - first < kAtOnce ? channels - first : kAtOnce;
      for (int64_t c = 0; c < count; ++c) steps[c] = in_steps(values[first + c], output.scale);
      store_codes(steps, count, output.data + row * output.stride + first / kCodesInWord, 0, 1,
                  count);
    }
  }
}

struct NoResidual {};

// Residual is float or int8_t. For codes, each sum is replaced by its value in steps.
template <class Residual, bool ToCodes>
[[gnu::always_inline]] inline void finish_int8_row(const Int8Epilogue& steps,
                                                   const float* __restrict terms,
                                                   float* __restrict sums,
                                                   const Residual* __restrict residual,
                                                   float* __restrict output) {
  const int64_t channels = steps.channels;
  for (int64_t c = 0; c < channels; ++c) {
    float added = -0.0f;  // It changes no value, so the compiler leaves the addition out.
    if constexpr (std::is_same_v<Residual, float>) added = residual[c];
    if constexpr (std::is_same_v<Residual, int8_t>) {
      added = from_code(residual[c], steps.residual.scale);
    }
    const float value =
        rescaled(to_bits(sums[c]), terms[c], terms[channels + c], terms[2 * channels + c],
                 terms[3 * channels + c], added, steps.floor);
    if constexpr (ToCodes) {
      sums[c] = in_steps(value, steps.output.scale);
    } else {
      output[c] = canonical(value);
    }
  }
}

template <class Residual, bool ToCodes>
[[gnu::noinline]] void finish_int8_rows(const Int8Epilogue& epilogue, float* sums, int64_t width,
                                        int64_t first_row, int64_t rows) {
  const Int8Epilogue steps = epilogue;  // A copy cannot alias the stores.
  for (int64_t row = first_row; row < first_row + rows; ++row, sums += width) {
    finish_int8_row<Residual, ToCodes>(
        steps, steps.terms, sums,
        reinterpret_cast<Residual*>(steps.residual.data + row * steps.residual.stride),
        steps.output.data + row * steps.output.stride);
  }
}

template <bool ToCodes>
auto choose_int8_loop(const Int8Rows& residual) {
  if (!residual.data) return finish_int8_rows<NoResidual, ToCodes>;
  return residual.scale == 0 ? finish_int8_rows<float, ToCodes> : finish_int8_rows<int8_t, ToCodes>;
}

void finish_int8(const Int8Epilogue& steps, float* sums, int64_t width, int64_t first_row,
                 int64_t rows) {
  const Int8Rows& output = steps.output;
  if (output.scale == 0) {
    return choose_int8_loop<false>(steps.residual)(steps, sums, width, first_row, rows);
  }
  constexpr int64_t kRowsInCache = 32;
  for (int64_t row = 0; row < rows; row += kRowsInCache, sums += kRowsInCache * width) {
    const int64_t count = rows - row < kRowsInCache ? rows - row : kRowsInCache;
    choose_int8_loop<true>(steps.residual)(steps, sums, width, first_row + row, count);
    store_codes(sums, width, output.data + (first_row + row) * output.stride, output.stride, count,
                steps.channels);
  }
}
