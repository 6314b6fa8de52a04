// Layers that work on each row alone. A core includes these declarations inside its own namespace,
// and row_layers.inl defines them once for both.

// Either operand may have one channel, which is then broadcast.
Matrix multiply(Device& device, const Matrix& a, const Matrix& b);

// Gives each of `sites` the row of its own sample in `pooled`, or zeros if that has none.
Matrix spread_samples(Device& device, const Sites& pooled_sites, const Matrix& pooled,
                      const Sites& sites);

Matrix slice_channels(Device& device, const Matrix& input, int64_t start, int64_t channels);

// Sums each run of `group` adjacent channels. repeat_channels is its gradient.
Matrix sum_channels(Device& device, const Matrix& input, int64_t group);
Matrix repeat_channels(Device& device, const Matrix& input, int64_t group);

Matrix slice_rows(Device& device, const Matrix& input, int64_t start, int64_t rows);

Matrix layer_norm(Device& device, const Matrix& input, const Matrix& weight, const Matrix& bias,
                  double eps);

// The input's gradient, and the normalized input, from which the weight's follows.
std::pair<Matrix, Matrix> layer_norm_gradient(Device& device, const Matrix& input,
                                              const Matrix& weight, const Matrix& gradient,
                                              double eps);

Matrix softmax_gradient(Device& device, const Matrix& output, const Matrix& gradient);
