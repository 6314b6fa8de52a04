// What int8 does to each row alone, in plain loops that the compiler vectorizes.

void quantize_rows(const float* __restrict values, Int8Rows output, int64_t rows,
                   int64_t channels) {
  if (channels % kCodesInWord == 0) {  // Without padding, all the rows are one loop.
    channels *= rows;
    rows = 1;
  }
  for (int64_t row = 0; row < rows; ++row, values += channels) {
    int8_t* __restrict codes = reinterpret_cast<int8_t*>(output.data + row * output.stride);
    for (int64_t c = 0; c < channels; ++c) codes[c] = to_code(values[c], output.scale);
  }
}

struct NoResidual {};

// Each of Residual and Output is float or int8_t.
template <class Residual, class Output>
[[gnu::always_inline]] inline void finish_int8_row(const Int8Epilogue& steps,
                                                   const float* __restrict terms,
                                                   const float* __restrict sums,
                                                   const Residual* __restrict residual,
                                                   Output* __restrict output) {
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
    if constexpr (std::is_same_v<Output, float>) {
      output[c] = canonical(value);
    } else {
      output[c] = to_code(value, steps.output.scale);
    }
  }
}

template <class Residual, class Output>
[[gnu::noinline]] void finish_int8_rows(const Int8Epilogue& epilogue, const float* sums,
                                        int64_t width, int64_t first_row, int64_t rows) {
  const Int8Epilogue steps = epilogue;  // A copy cannot alias the stores.
  for (int64_t row = first_row; row < first_row + rows; ++row, sums += width) {
    finish_int8_row(steps, steps.terms, sums,
                    reinterpret_cast<Residual*>(steps.residual.data + row * steps.residual.stride),
                    reinterpret_cast<Output*>(steps.output.data + row * steps.output.stride));
  }
}

template <class Output>
auto choose_int8_loop(const Int8Rows& residual) {
  if (!residual.data) return finish_int8_rows<NoResidual, Output>;
  return residual.scale == 0 ? finish_int8_rows<float, Output> : finish_int8_rows<int8_t, Output>;
}

void finish_int8(const Int8Epilogue& steps, const float* sums, int64_t width, int64_t first_row,
                 int64_t rows) {
  const auto loop = steps.output.scale == 0 ? choose_int8_loop<float>(steps.residual)
                                            : choose_int8_loop<int8_t>(steps.residual);
  loop(steps, sums, width, first_row, rows);
}
