#include "cpu/convolution.hpp"

#include <algorithm>

#include "cpu/int8.hpp"
#include "cpu/tile_loop.hpp"

namespace spcli::cpu {
namespace {

constexpr int64_t kFewestSkippingInputs = 16;

// How many pairs skip their common zeros together, in a layer's first panel.
int skipping_rows(const Kernels& kernels, int64_t width) {
  return kernels.skipping->block_rows[kernels.skipping->panel_vectors(width / kernels.lanes) - 1];
}

// Counts the channels that are zero in all of the rows. row_at(n) gives the nth row.
template <class RowAt>
int64_t count_common_zeros(const Kernels& kernels, int64_t rows, int64_t channels,
                           const RowAt& row_at) {
  int64_t zeros = channels;
  for (int64_t first = 0; first < channels; first += kMaskChannels) {
    const int64_t count = std::min(kMaskChannels, channels - first);
    Mask any = 0, mask;
    for (int64_t row = 0; row < rows; ++row, any |= mask) {
      kernels.skipping->find_nonzero(row_at(row) + first, 1, count, {&mask, 1});
    }
    zeros -= __builtin_popcountll(any);
  }
  return zeros;
}

// Estimates from a sample whether skipping zero inputs is faster. The bits are the same either way.
bool pays_to_skip(const Kernels& kernels, int64_t width, const Matrix& input,
                  const KernelMap& map) {
  if (!kernels.skipping || input.channels < kFewestSkippingInputs || map.pairs == 0) return false;
  constexpr int64_t kSamples = 32;
  const int64_t rows = skipping_rows(kernels, width), step = std::max(rows, input.rows / kSamples);
  int64_t zeros = 0, samples = 0;
  for (int64_t first = step / 2; first + rows <= input.rows; first += step, ++samples) {
    const auto row_at = [&](int64_t row) { return input.row(first + row); };
    zeros += count_common_zeros(kernels, rows, input.channels, row_at);
  }
  // A row on its own loads a weight for each multiply-add, so it must skip many of them. Blocks
  // lose little, but need enough work for each input row to pay for reading it once more.
  const double uses = double(map.pairs) / input.rows * width / kernels.lanes;
  const double least_share = rows == 1 ? 0.28 : 0.14 + 1.5 / input.channels + 0.8 / uses;
  return zeros > least_share * input.channels * samples;
}

bool skips_zeros(const PackedWeights& weights, const Matrix& input, const KernelMap& map) {
  if (!weights.for_skipping.data()) return false;
  return !weights.values.data() || pays_to_skip(*weights.kernels, weights.width, input, map);
}

Buffer<Mask> find_nonzero(Device& device, const Matrix& input) {
  const int64_t groups = (input.channels + kMaskChannels - 1) / kMaskChannels;
  const auto masks = device.buffer<Mask>(groups * input.rows);
  for_row_ranges(device, input, [&](int64_t first, int64_t rows) {
    device.kernels.skipping->find_nonzero(input.row(first), rows, input.channels,
                                          {masks.data() + first, input.rows});
  });
  return masks;
}

int64_t words_of(const Bf16Kernels& unit, int64_t channels) {
  return round_up((channels + 1) / 2, unit.word_step);
}

Matrix to_words(Device& device, const Bf16Kernels& unit, const Matrix& input) {
  const Matrix words(device, input.rows, words_of(unit, input.channels));
  for_row_ranges(device, input, [&](int64_t first, int64_t rows) {
    unit.to_words(input.row(first), rows, input.channels, words.channels, words.row(first));
  });
  return words;
}

template <class Accumulate>
Stages sum_with_epilogue(Device& device, const Matrix& input, const KernelMap& map,
                         const TileWeights& weights, int64_t out_channels,
                         const Accumulate& accumulate, const EpilogueRequest& request) {
  Stages stages;
  const Epilogue epilogue =
      request.prepare(Matrix(device, map.output_rows, out_channels), device, stages);
  if (!map.output_numbers) {
    const auto run_epilogue = [&](const float* sums, int64_t first, int64_t rows) {
      device.kernels.run_epilogue(epilogue, sums, weights.width, first, rows);
    };
    sum_tiles(device, input, map, weights, accumulate, run_epilogue,
              {{{epilogue.output, out_channels}, {epilogue.residual, out_channels}}});
    return stages;
  }
  require(!request.residual && request.keep == std::array<bool, 3>{},
          "a renumbered output has no residual and keeps no stages");
  const auto* numbers = reinterpret_cast<const uint32_t*>(map.output_numbers->data());
  const auto run_and_put = [&](const float* sums, int64_t first, int64_t rows) {
    const auto finished = device.buffer<float>(rows * out_channels);
    Epilogue steps = epilogue;
    steps.output = finished.data();
    device.kernels.run_epilogue(steps, sums, weights.width, 0, rows);
    put_rows(finished.data(), rows, *stages.back(), numbers + first);
  };
  sum_tiles(device, input, map, weights, accumulate, run_and_put, {});
  return stages;
}

Matrix in_map_order(Device& device, const Matrix& input, const KernelMap& map) {
  return map.input_numbers ? take_rows(device, input, *map.input_numbers) : input;
}

// The weights in the order of TileProduct, with panels as wide as `panel_vectors` says.
Buffer<float> pack_panels(Device& device, const float* weights, const WeightLayout& layout,
                          int (*panel_vectors)(int64_t)) {
  const int64_t lanes = device.kernels.lanes, width = round_up(layout.outs, lanes);
  const int64_t ins = layout.ins, volume = layout.volume(), per_offset = ins * width;
  const auto packed = device.buffer<float>(volume * per_offset);
  // A block is a range of input channels, at the kernel offsets that are copied together.
  const int64_t together = layout.offset_step ? volume : 1;
  const int64_t span = std::min(ins, round_up(1 + kValueGrain / (together * width), 32));
  const int64_t spans = (ins + span - 1) / span;
  const auto copy_block = [&](int64_t offset, int64_t in, int64_t channels) {
    const float* from = weights + layout.offsets[offset] + in * layout.in_step;
    for (int64_t first = 0, count; first < width; first += count) {
      count = panel_vectors((width - first) / lanes) * lanes;
      const int64_t real = std::min(count, layout.outs - first);
      float* panel = &packed[offset * per_offset + first * ins + in * count];
      for (int64_t i = 0; i < together && real < count; ++i) {
        std::fill_n(panel + i * per_offset, channels * count, 0.0f);
      }
      copy_strided({real, channels, together}, from + first * layout.out_step,
                   {layout.out_step, layout.in_step, layout.offset_step}, panel,
                   {1, count, per_offset});
    }
  };
  const int64_t blocks = volume / together * spans,
                grain = 1 + kValueGrain / (together * span * width);
  device.threads.run_ranges(blocks, grain, [&](int64_t begin, int64_t end, int) {
    for (int64_t block = begin; block < end; ++block) {
      const int64_t in = block % spans * span;
      copy_block(block / spans, in, std::min(span, ins - in));
    }
  });
  return packed;
}

}  // namespace

PackedWeights pack_fp32_weights(Device& device, const float* weights, const WeightLayout& layout,
                                const OnlyCall& call) {
  const Kernels& kernels = device.kernels;
  const int64_t width = round_up(layout.outs, kernels.lanes);
  const auto pack = [&](int (*panel_vectors)(int64_t)) {
    return pack_panels(device, weights, layout, panel_vectors);
  };
  PackedWeights packed{&kernels, layout.outs, layout.ins, layout.volume(), width, {}, {}};
  if (call && pays_to_skip(kernels, width, call->first, *call->second)) {
    packed.for_skipping = pack(kernels.skipping->panel_vectors);
    return packed;
  }
  packed.values = pack(kernels.panel_vectors);
  if (!call && kernels.skipping && layout.ins >= kFewestSkippingInputs) {
    const int64_t vectors = width / kernels.lanes;
    const bool is_one_panel = kernels.panel_vectors(vectors) == vectors;
    packed.for_skipping = is_one_panel ? packed.values : pack(kernels.skipping->panel_vectors);
  }
  return packed;
}

PackedWeights pack_weights(Device& device, const Matrix& weights, int64_t volume,
                           Precision precision) {
  require(weights.values.size() > 0 && volume > 0 && weights.channels % volume == 0,
          "weights are [out, in * volume]");
  if (precision == Precision::kInt8) {
    return pack_int8_weights(device, *available_int8_products(device.kernels)[0], weights, volume);
  }
  const Matrix rounded = round_values(device, weights, precision);
  if (precision == Precision::kBf16) {
    for (const Bf16Kernels* unit : available_bf16_kernels(device.kernels)) {
      if ((weights.channels / volume + 1) / 2 > unit->most_words) continue;
      return pack_bf16_weights(device, *unit, rounded, volume);
    }
  }
  PackedWeights packed = pack_fp32_weights(
      device, rounded.data(),
      {{rounded.rows, rounded.channels / volume, volume}, {rounded.channels, volume, 1}});
  packed.precision = precision;
  return packed;
}

PackedWeights pack_bf16_weights(Device& device, const Bf16Kernels& unit, const Matrix& native,
                                int64_t volume) {
  const float* weights = native.data();
  const int64_t out_channels = native.rows, in_channels = native.channels / volume;
  const int64_t words = words_of(unit, in_channels), lanes = device.kernels.lanes;
  require(lanes == 16 && words <= unit.most_words, "these bf16 kernels do not fit");
  const auto word_at = [&](int64_t out, int64_t word, int64_t offset) {
    float two[2] = {}, both;
    for (int64_t in = 2 * word; in < std::min(in_channels, 2 * word + 2); ++in) {
      two[in % 2] = weights[(out * in_channels + in) * volume + offset];
    }
    unit.to_words(two, 1, 2, 1, &both);
    return both;
  };
  const auto packed =
      in_panels(device, lanes, unit.panel_vectors, out_channels, words, volume, word_at);
  const int64_t width = round_up(out_channels, lanes);
  return {&device.kernels, out_channels, in_channels, volume,          width,
          packed,          {},           &unit,       Precision::kBf16};
}

Stages convolve(Device& device, const Matrix& features, const KernelMap& map,
                const PackedWeights& weights, const EpilogueRequest& request) {
  const Kernels& kernels = device.kernels;
  require(weights.kernels == &kernels && !weights.int8,
          "the weights were packed for other kernels");
  require(weights.volume == map.volume, "the weights and the map must have the same volume");
  require_shape(features, map.input_rows, weights.in_channels);
  const Bf16Kernels* bf16 = weights.bf16;
  const Matrix input = in_map_order(device, features, map);
  const Matrix operand =
      bf16 ? to_words(device, *bf16, input) : round_values(device, input, weights.precision);
  const bool skip = skips_zeros(weights, operand, map);
  const float* packed = (skip ? weights.for_skipping : weights.values).data();
  const auto masks = skip ? find_nonzero(device, operand) : Buffer<Mask>();
  const auto accumulate = [&](const TileProduct& product) {
    if (skip) return kernels.skipping->accumulate(product, {masks.data(), operand.rows});
    (bf16 ? bf16->accumulate : kernels.accumulate)(product);
  };
  return sum_with_epilogue(device, operand, map,
                           {packed, weights.width, operand.channels * weights.width},
                           weights.out_channels, accumulate, request);
}

Stages convolve_depthwise(Device& device, const Matrix& input, const KernelMap& map,
                          const Matrix& weights, const EpilogueRequest& request) {
  require(input.rows == map.input_rows && input.channels > 0, "rows must fit the map");
  require_shape(weights, input.channels, map.volume);
  const Matrix operand = in_whole_vectors(device, in_map_order(device, input, map));
  const int64_t width = operand.channels;
  const auto packed = device.buffer<float>(map.volume * width);
  for (int64_t offset = 0; offset < map.volume; ++offset) {
    for (int64_t c = 0; c < width; ++c) {
      packed[offset * width + c] = c < weights.rows ? weights.row(c)[offset] : 0;
    }
  }
  return sum_with_epilogue(device, operand, map, {packed.data(), width, width}, input.channels,
                           device.kernels.accumulate_depthwise, request);
}

int64_t count_skipped_products(Device& device, const Matrix& features, const KernelMap& map,
                               const PackedWeights& weights) {
  require_shape(features, map.input_rows, weights.in_channels);
  const Matrix input = round_values(device, features, weights.precision);
  if (!skips_zeros(weights, input, map)) return 0;
  const int64_t block_rows = skipping_rows(device.kernels, weights.width);
  int64_t zeros = 0;
  for (const TilePairs& tile : map.tiles) {
    for (int64_t offset = 0; offset < map.volume; ++offset) {
      const int64_t end = tile.offset_starts[offset + 1];
      for (int64_t first = tile.offset_starts[offset]; first < end; first += block_rows) {
        const int64_t rows = std::min(block_rows, end - first);
        const auto row_at = [&](int64_t row) { return input.row(tile.sources[first + row]); };
        zeros += rows * count_common_zeros(device.kernels, rows, input.channels, row_at);
      }
    }
  }
  return zeros * weights.out_channels;
}

}  // namespace spcli::cpu
