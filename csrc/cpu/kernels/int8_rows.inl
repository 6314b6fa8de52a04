// int8's row-wise kernels: the arithmetic of common/int8.hpp, for a vector of channels.

using Integers = int32_t __attribute__((vector_size(sizeof(Vector))));

#ifndef SPCLI_CODE_LANES
inline Vector load_codes(const int8_t* from) {
  Vector codes;
  for (int lane = 0; lane < kLanes; ++lane) codes[lane] = from[lane];
  return codes;
}

inline void store_nearest_codes(int8_t* to, Vector steps) {
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = nearest_code(steps[lane]);
}
#endif

inline void store_codes(int8_t* to, Vector value, float factor) {
  value *= factor;
  value = value < kLargestCode ? value : splat(kLargestCode);
  store_nearest_codes(to, value > -kLargestCode ? value : splat(-kLargestCode));
}

inline int8_t* codes_in(float* words) { return reinterpret_cast<int8_t*>(words); }

void quantize_rows(const float* values, Int8Rows output, int64_t rows, int64_t channels) {
  if (channels % kCodesInWord == 0) {  // All the rows are one loop.
    channels *= rows;
    rows = 1;
  }
  for (int64_t row = 0; row < rows; ++row, values += channels) {
    int8_t* codes = codes_in(output.data + row * output.stride);
    int64_t c = 0;
    for (; c + kLanes <= channels; c += kLanes) {
      store_codes(codes + c, load(values + c), output.scale);
    }
    for (; c < channels; ++c) codes[c] = to_code(values[c], output.scale);
  }
}

// For fewer channels than a vector has.
void epilogue_narrow_rows(const Int8Epilogue& steps, const float* sums, int64_t width,
                          int64_t first_row, int64_t rows) {
  const auto& [terms, residual, floor, output, channels] = steps;
  for (int64_t row = first_row; row < first_row + rows; ++row, sums += width) {
    float* from = residual.data + row * residual.stride;
    float* to = output.data + row * output.stride;
    for (int64_t c = 0; c < channels; ++c) {
      float added = -0.0f;  // Adding -0 changes no value.
      if (residual.data) {
        added = residual.scale == 0 ? from[c] : from_code(codes_in(from)[c], residual.scale);
      }
      const float value = rescaled(to_bits(sums[c]), terms[c], terms[channels + c],
                                   terms[2 * channels + c], terms[3 * channels + c], added, floor);
      if (output.scale == 0) {
        to[c] = canonical(value);
      } else {
        codes_in(to)[c] = to_code(value, output.scale);
      }
    }
  }
}

void epilogue_int8(const Int8Epilogue& steps, const float* sums, int64_t width, int64_t first_row,
                   int64_t rows) {
  if (steps.channels < kLanes) return epilogue_narrow_rows(steps, sums, width, first_row, rows);
  const auto [terms, residual, floor, output, channels] = steps;  // A copy cannot alias the stores.
  for (int64_t row = first_row; row < first_row + rows; ++row, sums += width) {
    float* from = residual.data + row * residual.stride;
    float* to = output.data + row * output.stride;
    for (int64_t next = 0; next < channels; next += kLanes) {
      // May overlap the last.
      const int64_t c = next + kLanes <= channels ? next : channels - kLanes;
      const Vector sum = __builtin_convertvector((Integers)load(sums + c), Vector);
      Vector value =
          fused_multiply_add(sum * load(terms + c) + load(terms + channels + c),
                             load(terms + 2 * channels + c), load(terms + 3 * channels + c));
      if (residual.data) {
        value +=
            residual.scale == 0 ? load(from + c) : load_codes(codes_in(from) + c) * residual.scale;
      }
      value = value < floor ? splat(floor) : value;
      if (output.scale == 0) {
        store_canonical<true>(to + c, value, kLanes);
      } else {
        store_codes(codes_in(to) + c, value, output.scale);
      }
    }
  }
}
