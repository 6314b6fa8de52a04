// The file that includes this, inside its own namespace, gives:
//   for_each_row(device, matrix, body(row)) and for_each_value(device, matrix, body(row, channel))
//   sample_finder(sites): a SampleFinder over the sites' keys
// There is no fmaf here, since the CPU compiles this for its baseline, where that is a slow call.

Matrix multiply(Device& device, const Matrix& a, const Matrix& b) {
  if (a.channels == 1 && b.channels != 1) return multiply(device, b, a);
  const int64_t channels = a.channels;
  require_shape(b, a.rows, b.channels == 1 ? 1 : channels);
  const Matrix result(device, a.rows, channels);
  const float *left = a.data(), *right = b.data();
  float* to = result.data();
  const bool broadcast = b.channels != channels;
  for_each_value(device, result, [=] SPCLI_ON_DEVICE(int64_t row, int64_t c) {
    const int64_t at = row * channels + c;
    to[at] = canonical(left[at] * (broadcast ? right[row] : right[at]));
  });
  return result;
}

Matrix spread_samples(Device& device, const Sites& pooled_sites, const Matrix& pooled,
                      const Sites& sites) {
  const int64_t channels = pooled.channels;
  require_shape(pooled, pooled_sites.size(), channels);
  const Matrix result(device, sites.size(), channels);
  const SampleFinder samples = sample_finder(pooled_sites), own = sample_finder(sites);
  const float* from = pooled.data();
  float* to = result.data();
  for_each_row(device, result, [=] SPCLI_ON_DEVICE(int64_t row) {
    const int64_t source = samples.first_row(own.sample(row));
    for (int64_t c = 0; c < channels; ++c) {
      to[row * channels + c] = source < 0 ? 0.0f : canonical(from[source * channels + c]);
    }
  });
  return result;
}

Matrix slice_channels(Device& device, const Matrix& input, int64_t start, int64_t channels) {
  require(start >= 0 && channels > 0 && start + channels <= input.channels,
          "a slice must lie within the channels");
  const Matrix result(device, input.rows, channels);
  const int64_t width = input.channels;
  const float* from = input.data();
  float* to = result.data();
  for_each_value(device, result, [=] SPCLI_ON_DEVICE(int64_t row, int64_t c) {
    to[row * channels + c] = canonical(from[row * width + start + c]);
  });
  return result;
}

Matrix sum_channels(Device& device, const Matrix& input, int64_t group) {
  require(group > 0 && input.channels % group == 0, "the group must divide the channels");
  const int64_t channels = input.channels / group;
  const Matrix result(device, input.rows, channels);
  const float* from = input.data();
  float* to = result.data();
  for_each_value(device, result, [=] SPCLI_ON_DEVICE(int64_t row, int64_t c) {
    const int64_t at = row * channels + c;
    double total = 0;
    for (int64_t member = 0; member < group; ++member) total += from[at * group + member];
    to[at] = canonical(static_cast<float>(total));
  });
  return result;
}

Matrix repeat_channels(Device& device, const Matrix& input, int64_t group) {
  require(group > 0, "a group needs a channel");
  const int64_t channels = input.channels;
  const Matrix result(device, input.rows, channels * group);
  const float* from = input.data();
  float* to = result.data();
  for_each_value(device, input, [=] SPCLI_ON_DEVICE(int64_t row, int64_t c) {
    const int64_t at = row * channels + c;
    for (int64_t member = 0; member < group; ++member)
      to[at * group + member] = canonical(from[at]);
  });
  return result;
}

Matrix slice_rows(Device& device, const Matrix& input, int64_t start, int64_t rows) {
  require(start >= 0 && rows >= 0 && start + rows <= input.rows, "there are no such rows");
  const int64_t channels = input.channels;
  const Matrix result(device, rows, channels);
  const float* from = input.data() + start * channels;
  float* to = result.data();
  for_each_value(device, result, [=] SPCLI_ON_DEVICE(int64_t row, int64_t c) {
    to[row * channels + c] = from[row * channels + c];
  });
  return result;
}

Matrix layer_norm(Device& device, const Matrix& input, const Matrix& weight, const Matrix& bias,
                  double eps) {
  const int64_t channels = input.channels;
  require_shape(weight, 1, channels);
  require_shape(bias, 1, channels);
  const Matrix result(device, input.rows, channels);
  const float *from = input.data(), *scale = weight.data(), *shift = bias.data();
  float* to = result.data();
  for_each_row(device, result, [=] SPCLI_ON_DEVICE(int64_t row) {
    const NormalizedRow normalized(from + row * channels, channels, eps);
    for (int64_t c = 0; c < channels; ++c) {
      to[row * channels + c] = canonical(static_cast<float>(normalized[c] * scale[c] + shift[c]));
    }
  });
  return result;
}

std::pair<Matrix, Matrix> layer_norm_gradient(Device& device, const Matrix& input,
                                              const Matrix& weight, const Matrix& gradient,
                                              double eps) {
  const int64_t channels = input.channels;
  require_shape(weight, 1, channels);
  require_shape(gradient, input.rows, channels);
  const Matrix by_input(device, input.rows, channels), normalized(device, input.rows, channels);
  const float *from = input.data(), *scale = weight.data(), *slopes = gradient.data();
  float *to = by_input.data(), *to_normalized = normalized.data();
  for_each_row(device, input, [=] SPCLI_ON_DEVICE(int64_t row) {
    const int64_t first = row * channels;
    const NormalizedRow values(from + first, channels, eps);
    const auto slope = [&](int64_t c) { return double{slopes[first + c]} * scale[c]; };
    const double level = mean_of(channels, slope);
    const double tilt = mean_of(channels, [&](int64_t c) { return slope(c) * values[c]; });
    for (int64_t c = 0; c < channels; ++c) {
      const double exact = (slope(c) - level - values[c] * tilt) * values.inverse_deviation;
      to[first + c] = canonical(static_cast<float>(exact));
      to_normalized[first + c] = canonical(static_cast<float>(values[c]));
    }
  });
  return {by_input, normalized};
}

Matrix softmax_gradient(Device& device, const Matrix& output, const Matrix& gradient) {
  const int64_t channels = output.channels;
  require_shape(gradient, output.rows, channels);
  const Matrix result(device, output.rows, channels);
  const float *from = output.data(), *slopes = gradient.data();
  float* to = result.data();
  for_each_row(device, result, [=] SPCLI_ON_DEVICE(int64_t row) {
    through_softmax(from + row * channels, slopes + row * channels, to + row * channels, channels);
  });
  return result;
}
