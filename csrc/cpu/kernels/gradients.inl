// Sums over rows for the gradients of norms and biases, and the row-wise gradients.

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

void activation_gradient(Activation activation, const float* values, const float* gradient,
                         float* __restrict result, int64_t count) {
  with_functor(activation, [=](auto functor) {
    for (int64_t i = 0; i < count; ++i) {
      result[i] = canonical(functor.backward(values[i], gradient[i]));
    }
  });
}

void norm_gradient(NormTerms terms, const float* input, const float* gradient,
                   float* __restrict result, int64_t rows, int64_t channels) {
  for (int64_t at = 0; at < rows * channels; at += channels) {
    for (int64_t c = 0; c < channels; ++c) {
      result[at + c] = through_norm(terms, c, input[at + c], gradient[at + c]);
    }
  }
}
