// Sums over rows for the gradients of norms and biases, and what is done to each row alone.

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
