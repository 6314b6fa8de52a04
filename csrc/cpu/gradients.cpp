#include "cpu/gradients.hpp"

#include <algorithm>
#include <vector>

namespace spcli::cpu {
namespace {

static_assert(kTileRows % kSumBlockRows == 0);

// All kernel offsets are summed over this many values of input and gradient at a time, so that
// those stay in the cache.
constexpr int64_t kValuesAtOnce = 1 << 19;

// One kernel offset's pairs in some tiles, a block at a time.
struct BlockWalk {
  const TilePairs* tile;
  const TilePairs* end;
  int64_t offset;
  const float* input;
  int64_t input_width;
  const float* gradient;
  int64_t width;
  uint32_t taken = 0;

  // After the last block, `block` is left empty.
  void next(BlockPairs& block) {
    for (block.count = 0; tile < end; ++tile, taken = 0, gradient += kTileRows * width) {
      const uint32_t first = tile->offset_starts[offset] + taken,
                     stop = tile->offset_starts[offset + 1];
      if (first == stop) continue;
      const int64_t block_end = (tile->targets[first] / kSumBlockRows + 1) * kSumBlockRows;
      int64_t count = 0;
      for (uint32_t pair = first; pair < stop && tile->targets[pair] < block_end; ++pair, ++count) {
        block.inputs[count] = input + tile->sources[pair] * input_width;
        block.gradients[count] = gradient + tile->targets[pair] * width;
      }
      taken += block.count = count;
      return;
    }
  }
};

// Calls add(block, next block, input channels, totals) for each block of pairs and each slice of
// input channels. One task takes a kernel offset's slice, so it adds the blocks in order. Then it
// calls store(kernel offset, first input channel, input channels, sums as [channel][per_input]).
template <class Add, class Store>
void sum_blocks(Device& device, const Matrix& input, const Matrix& slopes, const KernelMap& map,
                int64_t slice, int64_t per_input, const Add& add, const Store& store) {
  require(input.rows == map.input_rows && slopes.rows == map.output_rows, "rows must fit the map");
  const int64_t ins = input.channels, slices = (ins + slice - 1) / slice, tiles = map.tiles.size();
  const int64_t size = map.volume * ins * per_input;
  // Where the sums outweigh the rows, it is the sums that should pass through the cache only once.
  const int64_t tiles_at_once =
      4 + std::max(kValuesAtOnce, size) / (kTileRows * (ins + slopes.channels));
  // In a single pass each worker needs only the totals of its own task.
  const bool is_one_pass = tiles <= tiles_at_once;
  const auto all_totals =
      device.buffer<double>(is_one_pass ? device.threads.size() * slice * per_input : size);
  const auto rounded = device.buffer<float>(device.threads.size() * slice * per_input);
  const bool is_large = map.pairs * ins * per_input >= kFewestSharedProducts;
  for (int64_t first = 0; first == 0 || first < tiles; first += tiles_at_once) {
    const int64_t end = std::min(tiles, first + tiles_at_once);
    device.threads.run_if(is_large, map.volume * slices, [&](int64_t task, int worker) {
      // Start at the centre kernel offset, which has the most pairs, so that no thread is left with
      // it at the end.
      const int64_t offset = (task / slices + map.volume / 2) % map.volume;
      const int64_t in = task % slices * slice, channels = std::min(slice, ins - in);
      const int64_t start = (offset * ins + in) * per_input, count = channels * per_input;
      double* totals = &all_totals[is_one_pass ? worker * slice * per_input : start];
      if (first == 0) std::fill_n(totals, count, 0.0);
      const TilePairs* all = map.tiles.data();
      BlockWalk walk{all + first,       all + end, offset,
                     input.data() + in, ins,       slopes.row(first * kTileRows),
                     slopes.channels};
      BlockPairs blocks[2];
      walk.next(blocks[0]);
      for (int turn = 0; blocks[turn].count > 0; turn ^= 1) {
        walk.next(blocks[turn ^ 1]);
        add(blocks[turn], blocks[turn ^ 1], channels, totals);
      }
      if (end < tiles) return;
      float* sums = &rounded[worker * slice * per_input];
      std::transform(totals, totals + count, sums, [](float sum) { return canonical(sum); });
      store(offset, in, channels, sums);
    });
  }
}

}  // namespace

Matrix weight_gradient_in(Device& device, const Matrix& input, const Matrix& gradient,
                          const KernelMap& map, const WeightLayout& layout) {
  const int64_t ins = input.channels, outs = gradient.channels, volume = map.volume;
  require(layout.outs == outs && layout.ins == ins && layout.volume() == volume,
          "the weights must fit the channels and the map");
  const Matrix result(device, outs, ins * volume);
  // A task has one kernel offset, and would write single values between those of other tasks.
  if (layout.offset_step && ins * outs > 1) {
    const WeightLayout by_offset({outs, ins, volume}, {1, outs, ins * outs});
    const Matrix sums = weight_gradient_in(device, input, gradient, map, by_offset);
    const int64_t grain = round_up(1 + kValueGrain / (volume * outs), 16);
    device.threads.run_ranges(ins, grain, [&](int64_t begin, int64_t end, int) {
      copy_strided({outs, end - begin, volume}, sums.data() + begin * outs, {1, outs, ins * outs},
                   result.data() + begin * layout.in_step, {layout.out_step, layout.in_step, 1});
    });
    return result;
  }
  const Matrix slopes = in_whole_vectors(device, gradient);
  const int64_t width = slopes.channels;
  const int64_t slices =
      std::max((ins - 1) / kSliceInputs, (2 * device.threads.size() - 1) / volume) + 1;
  const int64_t slice = ((ins - 1) / slices / 8 + 1) * 8;
  const auto add = [&](const BlockPairs& block, const BlockPairs& next, int64_t channels,
                       double* totals) {
    device.kernels.gradients.add_outer_products({block, next, channels, width, totals});
  };
  const auto store = [&](int64_t offset, int64_t in, int64_t channels, const float* sums) {
    copy_strided({outs, channels, 1}, sums, {1, width, 0},
                 result.data() + layout.offsets[offset] + in * layout.in_step,
                 {layout.out_step, layout.in_step, 0});
  };
  sum_blocks(device, input, slopes, map, slice, width, add, store);
  return result;
}

Matrix weight_gradient(Device& device, const Matrix& input, const Matrix& gradient,
                       const KernelMap& map) {
  const int64_t ins = input.channels, volume = map.volume;
  const WeightLayout native({gradient.channels, ins, volume}, {ins * volume, volume, 1});
  return weight_gradient_in(device, input, gradient, map, native);
}

Matrix depthwise_weight_gradient(Device& device, const Matrix& input, const Matrix& gradient,
                                 const KernelMap& map) {
  require(input.channels == gradient.channels && input.channels > 0, "the channels must agree");
  const Matrix values = in_whole_vectors(device, input),
               slopes = in_whole_vectors(device, gradient);
  const int64_t width = values.channels, volume = map.volume;
  const Matrix result(device, 1, input.channels * volume);
  const auto add = [&](const BlockPairs& block, const BlockPairs&, int64_t, double* totals) {
    device.kernels.gradients.add_channel_products(block, width, totals);
  };
  const auto store = [&](int64_t offset, int64_t, int64_t, const float* sums) {
    for (int64_t c = 0; c < input.channels; ++c) result.data()[c * volume + offset] = sums[c];
  };
  sum_blocks(device, values, slopes, map, width, 1, add, store);
  return result;
}

Matrix channel_sums(Device& device, const Matrix& a, const Matrix& b, const Matrix& centres) {
  require_shape(b, a.rows, a.channels);
  require_shape(centres, 2, a.channels);
  const int64_t blocks = (a.rows + kSumBlockRows - 1) / kSumBlockRows, count = 2 * a.channels;
  const auto partial = device.buffer<float>(blocks * count);
  device.threads.run_ranges(blocks, 8, [&](int64_t begin, int64_t end, int) {
    for (int64_t block = begin; block < end; ++block) {
      const int64_t first = block * kSumBlockRows, rows = std::min(kSumBlockRows, a.rows - first);
      device.kernels.gradients.sum_block(a.row(first), b.row(first), centres.data(), rows,
                                         a.channels, &partial[block * count]);
    }
  });
  std::vector<double> totals(count);
  for (int64_t block = 0; block < blocks; ++block) {
    for (int64_t i = 0; i < count; ++i) totals[i] += partial[block * count + i];
  }
  const auto result = device.buffer<float>(count);
  for (int64_t i = 0; i < count; ++i) result[i] = canonical(totals[i]);
  return {result, 2, a.channels};
}

Matrix activation_gradient(Device& device, const Matrix& values, const Matrix& gradient,
                           Activation activation) {
  require_shape(gradient, values.rows, values.channels);
  return map_rows(device, values, [&](int64_t first, int64_t rows, float* result) {
    device.kernels.gradients.activation(activation, values.row(first), gradient.row(first), result,
                                        rows * values.channels);
  });
}

Matrix norm_gradient(Device& device, const Matrix& input, const Matrix& gradient,
                     const Matrix& terms) {
  require_shape(gradient, input.rows, input.channels);
  require_shape(terms, 4, input.channels);
  const NormTerms rows_of{terms.row(0), terms.row(1), terms.row(2), terms.row(3)};
  return map_rows(device, input, [&](int64_t first, int64_t rows, float* result) {
    device.kernels.gradients.norm(rows_of, input.row(first), gradient.row(first), result, rows,
                                  input.channels);
  });
}

}  // namespace spcli::cpu
