#pragma once

#include "common/numerics.hpp"

namespace spcli {

// The mean of term(0) to term(count - 1), in float64. It keeps four sums, of every fourth term, so
// that a processor need not wait for each addition.
template <class Term>
SPCLI_ANYWHERE inline double mean_of(int64_t count, const Term& term) {
  double sums[4] = {};
  int64_t first = 0;
  for (; first + 4 <= count; first += 4) {
    for (int i = 0; i < 4; ++i) sums[i] += term(first + i);
  }
  for (; first < count; ++first) sums[0] += term(first);
  return ((sums[0] + sums[1]) + (sums[2] + sums[3])) / count;
}

// One row's values, less their mean and divided by their deviation.
struct NormalizedRow {
  SPCLI_ANYWHERE NormalizedRow(const float* row, int64_t channels, double eps) : values(row) {
    const double centre = mean_of(channels, [=](int64_t c) { return double{row[c]}; });
    const double variance =
        mean_of(channels, [=](int64_t c) { return (row[c] - centre) * (row[c] - centre); });
    mean = centre;
    inverse_deviation = 1 / sqrt(variance + eps);
  }

  SPCLI_ANYWHERE double operator[](int64_t c) const {
    return (values[c] - mean) * inverse_deviation;
  }

  const float* values;
  double mean;
  double inverse_deviation;
};

}  // namespace spcli
