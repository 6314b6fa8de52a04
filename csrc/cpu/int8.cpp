#include "cpu/int8.hpp"

#include <atomic>
#include <numeric>

#include "cpu/tile_loop.hpp"

namespace spcli::cpu {
namespace {

int64_t words_for(int64_t channels) { return (channels + kCodesInWord - 1) / kCodesInWord; }

int8_t* codes_of(const Matrix& words, int64_t row) {
  return reinterpret_cast<int8_t*>(words.row(row));
}

// The codes past the last channel are zero.
void clear_padding(const Matrix& words, int64_t channels, int64_t first, int64_t rows) {
  if (channels % kCodesInWord == 0) return;
  for (int64_t row = first; row < first + rows; ++row) {
    std::fill(codes_of(words, row) + channels, codes_of(words, row + 1), 0);
  }
}

bool has_negative_codes(Device& device, const Matrix& words) {
  std::atomic<bool> found{false};
  for_row_ranges(device, words, [&](int64_t first, int64_t rows) {
    if (found) return;
    uint32_t signs = 0;
    const float* word = words.row(first);
    for (int64_t i = 0; i < rows * words.channels; ++i) signs |= to_bits(word[i]);
    if (signs & 0x80808080) found = true;
  });
  return found;
}

}  // namespace

Matrix quantize(Device& device, const Matrix& values, float factor) {
  const Matrix words(device, values.rows, words_for(values.channels));
  for_row_ranges(device, values, [&](int64_t first, int64_t rows) {
    device.kernels.int8.quantize(values.row(first), {words.row(first), words.channels, factor},
                                 rows, values.channels);
    clear_padding(words, values.channels, first, rows);
  });
  return words;
}

Matrix dequantize(Device& device, const Matrix& words, int64_t channels, float step) {
  require(channels >= 0 && words.channels == words_for(channels), "the words hold other channels");
  const Matrix values(device, words.rows, channels);
  for_row_ranges(device, values, [&](int64_t first, int64_t rows) {
    for (int64_t row = first; row < first + rows; ++row) {
      std::transform(codes_of(words, row), codes_of(words, row) + channels, values.row(row),
                     [step](int8_t code) { return canonical(from_code(code, step)); });
    }
  });
  return values;
}

Matrix concatenate_codes(Device& device, const std::vector<Matrix>& parts,
                         const std::vector<int64_t>& channels) {
  require(!parts.empty() && parts.size() == channels.size(), "each part has its channels");
  for (size_t i = 0; i < parts.size(); ++i) {
    require(channels[i] > 0, "a part needs a channel");
    require_shape(parts[i], parts[0].rows, words_for(channels[i]));
  }
  const int64_t total = std::accumulate(channels.begin(), channels.end(), int64_t{0});
  const Matrix result(device, parts[0].rows, words_for(total));
  for_row_ranges(device, result, [&](int64_t first, int64_t rows) {
    for (int64_t row = first; row < first + rows; ++row) {
      int8_t* next = codes_of(result, row);
      for (size_t i = 0; i < parts.size(); ++i) {
        next = std::copy_n(codes_of(parts[i], row), channels[i], next);
      }
    }
    clear_padding(result, total, first, rows);
  });
  return result;
}

PackedWeights pack_int8_weights(Device& device, const Int8Products& products, const Matrix& codes,
                                int64_t volume) {
  require(codes.channels <= kMostInt8Terms, "an int8 sum of so many terms could overflow");
  const int64_t outs = codes.rows, ins = codes.channels / volume;
  const auto word_at = [&](int64_t out, int64_t word, int64_t offset) {
    int8_t four[kCodesInWord] = {};
    for (int64_t in = word * kCodesInWord; in < std::min(ins, (word + 1) * kCodesInWord); ++in) {
      four[in % kCodesInWord] = to_code(codes.row(out)[in * volume + offset], 1);
    }
    float all;
    memcpy(&all, four, sizeof all);
    return all;
  };
  PackedWeights packed{&device.kernels,
                       outs,
                       ins,
                       volume,
                       round_up(outs, device.kernels.lanes),
                       in_panels(device, products.lanes, products.panel_vectors, outs,
                                 words_for(ins), volume, word_at),
                       {}};
  packed.precision = Precision::kInt8;
  packed.int8 = &products;
  return packed;
}

Matrix convolve_int8(Device& device, const Matrix& words, const KernelMap& map,
                     const PackedWeights& weights, const Matrix& terms,
                     const std::optional<Matrix>& residual, float residual_step, bool relu,
                     float output_factor) {
  require(weights.kernels == &device.kernels && weights.int8,
          "the weights were packed for other kernels");
  require(weights.volume == map.volume, "the weights and the map must have the same volume");
  const int64_t channels = weights.out_channels;
  const auto stride_for = [&](float scale) { return scale == 0 ? channels : words_for(channels); };
  require_shape(words, map.input_rows, words_for(weights.in_channels));
  require_shape(terms, 4, channels);
  const Matrix result(device, map.output_rows, stride_for(output_factor));
  Int8Epilogue epilogue{terms.data(),
                        {},
                        relu ? 0 : -INFINITY,
                        {result.data(), result.channels, output_factor},
                        channels};
  if (residual) {
    require_shape(*residual, result.rows, stride_for(residual_step));
    epilogue.residual = {residual->data(), residual->channels, residual_step};
  }
  const auto run_epilogue = [&](float* sums, int64_t first, int64_t rows) {
    device.kernels.int8.run_epilogue(epilogue, sums, weights.width, first, rows);
    if (output_factor != 0) clear_padding(result, channels, first, rows);
  };
  const Int8Products& products = *weights.int8;
  const auto sum = [&](const auto& accumulate) {
    sum_tiles(
        device, words, map, {weights.values.data(), weights.width, words.channels * weights.width},
        accumulate, run_epilogue,
        {{{result.data(), result.channels}, {epilogue.residual.data, epilogue.residual.stride}}});
  };
  const ShortSums* short_sums = products.short_sums;
  if (has_negative_codes(device, words)) {
    sum(products.accumulate_signed);
  } else if (!short_sums || words.channels % short_sums->words ||
             weights.width % short_sums->width) {
    sum(products.accumulate);
  } else {
    const auto is_small = device.buffer<bool>(words.rows);
    for_row_ranges(device, words, [&](int64_t first, int64_t rows) {
      short_sums->find_small_rows(words.row(first), rows, words.channels, &is_small[first]);
    });
    sum([&](const TileProduct& product) { short_sums->accumulate(product, is_small.data()); });
  }
  return result;
}

}  // namespace spcli::cpu
