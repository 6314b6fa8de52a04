// Blocks of rows are summed side by side, and then one thread adds each value's blocks in order.
#include "common/neighbours.hpp"
#include "cuda/gradients.hpp"
#include "cuda/kernels/weight_gradient.cuh"
#include "cuda/pooling.hpp"

namespace spcli::cuda {
namespace {

constexpr int64_t kPartialsAtOnce = 1 << 24;
constexpr int kPatch = 4;  // A thread sums this many input channels against as many outputs.

// Steps through the blocks of rows, as many at once as `partials` has room for.
struct BlockSums {
  BlockSums(Device& device, int64_t rows, int64_t count, int64_t block_rows = kSumBlockRows)
      : end(divide_up(rows, block_rows)),
        at_once(std::min(end, divide_up(kPartialsAtOnce, count))),
        totals(zeros<double>(device, count)),
        partials(device, at_once * count) {}

  bool next() {
    first += blocks;
    blocks = std::min(at_once, end - first);
    return blocks > 0;
  }

  void add(Device& device) const {
    const int64_t count = totals.size(), size = blocks * count;
    const float* partial = partials.data();
    double* total = totals.data();
    for_each(device, count, [=] __device__(int64_t i) {
      double sum = total[i];
      for (int64_t at = i; at < size; at += count) sum += partial[at];
      total[i] = sum;
    });
  }

  int64_t end;
  int64_t at_once;
  Buffer<double> totals;
  Buffer<float> partials;  // [block][value]
  int64_t first = 0;
  int64_t blocks = 0;
};

// Both of these give the weight's gradient as [kernel offset][input channel][output channel].
Buffer<double> sum_on_tensor_cores(Device& device, const Matrix& input, const Matrix& gradient,
                                   const MapView view) {
  require(input.rounded_to == gradient.rounded_to, "the operands must have the same precision");
  const auto rows_of = [](const Matrix& matrix) {
    return RoundedRows{reinterpret_cast<const uint4*>(matrix.rounded.data()),
                       int(divide_up(matrix.channels, kTensorCoreChannels) * 2),
                       int(matrix.channels)};
  };
  const RoundedRows ins = rows_of(input), outs = rows_of(gradient);
  const auto kernel = input.rounded_to == Precision::kFp16 ? sum_outer_products<Precision::kFp16>
                                                           : sum_outer_products<Precision::kBf16>;
  BlockSums sums(device, view.rows, view.volume * input.channels * gradient.channels, kSpanRows);
  for (; sums.next(); sums.add(device)) {
    const dim3 blocks(sums.blocks * view.volume, divide_up(ins.chunks, kPatchChunks),
                      divide_up(outs.chunks, kPatchChunks));
    launch(device, kernel, blocks, kTileRows,
           OuterProducts{view, ins, outs, sums.partials.data(), sums.first});
  }
  return sums.totals;
}

Buffer<double> sum_in_float32(Device& device, const Matrix& input, const Matrix& gradient,
                              const MapView view) {
  const int64_t ins = input.channels, outs = gradient.channels, volume = view.volume;
  const int64_t down = divide_up(ins, kPatch), across = divide_up(outs, kPatch);
  const float *values = input.data(), *slopes = gradient.data();
  BlockSums sums(device, view.rows, volume * ins * outs);
  for (; sums.next(); sums.add(device)) {
    const int64_t first_block = sums.first;
    float* partial = sums.partials.data();
    for_each(device, sums.blocks * volume * down * across, [=] __device__(int64_t i) {
      // A thread's outputs are `across` apart, so that a warp's reads are coalesced.
      const int64_t out = i % across, in = i / across % down * kPatch, slab = i / across / down;
      const int64_t first = (first_block + slab / volume) * kSumBlockRows;
      const int offset = slab % volume;
      float patch[kPatch][kPatch] = {};
      for (int64_t row = first; row < first + kSumBlockRows && row < view.rows; ++row) {
        const int64_t source = view.source(row, offset);
        if (source < 0) continue;
        float x[kPatch], y[kPatch];
        for (int k = 0; k < kPatch; ++k) {
          x[k] = in + k < ins ? values[source * ins + in + k] : 0;
          y[k] = out + k * across < outs ? slopes[row * outs + out + k * across] : 0;
        }
        for (int k = 0; k < kPatch * kPatch; ++k) {
          float& sum = patch[k / kPatch][k % kPatch];
          sum = fmaf(x[k / kPatch], y[k % kPatch], sum);
        }
      }
      for (int k = 0; k < kPatch * kPatch; ++k) {
        const int64_t from = in + k / kPatch, to = out + k % kPatch * across;
        if (from >= ins || to >= outs) continue;
        partial[(slab * ins + from) * outs + to] = patch[k / kPatch][k % kPatch];
      }
    });
  }
  return sums.totals;
}

Matrix round_totals(Device& device, const Buffer<double>& sums, int64_t rows) {
  const Matrix result(device, rows, sums.size() / rows);
  const double* totals = sums.data();
  float* to = result.data();
  for_each(device, sums.size(), [=] __device__(int64_t i) { to[i] = canonical(totals[i]); });
  return result;
}

}  // namespace

Matrix weight_gradient(Device& device, const Matrix& input, const Matrix& gradient,
                       const KernelMap& map) {
  require(input.rows == map.input_rows && gradient.rows == map.view.rows, "rows must fit the map");
  const int64_t ins = input.channels, outs = gradient.channels, volume = map.view.volume;
  const auto sum =
      input.is_only_rounded() && gradient.is_only_rounded() ? sum_on_tensor_cores : sum_in_float32;
  const Buffer<double> sums = sum(device, input, gradient, map.view);
  const Matrix result(device, outs, ins * volume);
  const double* totals = sums.data();
  float* to = result.data();
  for_each(device, result.values.size(), [=] __device__(int64_t i) {
    to[i] = canonical(totals[(i % volume * ins + i / volume % ins) * outs + i / volume / ins]);
  });
  return result;
}

Matrix depthwise_weight_gradient(Device& device, const Matrix& input, const Matrix& gradient,
                                 const KernelMap& map) {
  const MapView view = map.view;
  const int64_t channels = input.channels, volume = view.volume;
  require_shape(input, map.input_rows, channels);
  require_shape(gradient, view.rows, channels);
  const float *values = input.data(), *slopes = gradient.data();
  BlockSums sums(device, view.rows, channels * volume);
  for (; sums.next(); sums.add(device)) {
    const int64_t first_block = sums.first;
    float* partial = sums.partials.data();
    for_each(device, sums.blocks * volume * channels, [=] __device__(int64_t i) {
      const int64_t c = i % channels, offset = i / channels % volume, block = i / channels / volume;
      const int64_t first = (first_block + block) * kSumBlockRows;
      float sum = 0;
      for (int64_t row = first; row < first + kSumBlockRows && row < view.rows; ++row) {
        const int64_t source = view.source(row, offset);
        if (source >= 0) sum = fmaf(values[source * channels + c], slopes[row * channels + c], sum);
      }
      partial[(block * channels + c) * volume + offset] = sum;
    });
  }
  return round_totals(device, sums.totals, 1);
}

Matrix channel_sums(Device& device, const Matrix& a, const Matrix& b, const Matrix& centres) {
  require_shape(b, a.rows, a.channels);
  require_shape(centres, 2, a.channels);
  const int64_t rows = a.rows, channels = a.channels;
  const float *left = a.data(), *right = b.data(), *centre = centres.data();
  BlockSums sums(device, rows, 2 * channels);
  for (; sums.next(); sums.add(device)) {
    const int64_t first_block = sums.first;
    float* partial = sums.partials.data();
    for_each(device, sums.blocks * channels, [=] __device__(int64_t i) {
      const int64_t block = i / channels, c = i % channels;
      const int64_t first = (first_block + block) * kSumBlockRows;
      float sum = 0, product = 0;
      for (int64_t row = first; row < first + kSumBlockRows && row < rows; ++row) {
        const float centred = left[row * channels + c] - centre[c];
        sum += centred;
        product = fmaf(centred, right[row * channels + c] - centre[channels + c], product);
      }
      partial[2 * block * channels + c] = sum;
      partial[(2 * block + 1) * channels + c] = product;
    });
  }
  return round_totals(device, sums.totals, 2);
}

Matrix activation_gradient(Device& device, const Matrix& values, const Matrix& gradient,
                           Activation activation) {
  require_shape(gradient, values.rows, values.channels);
  const Matrix result(device, values.rows, values.channels);
  const float *from = values.data(), *slopes = gradient.data();
  float* to = result.data();
  for_each(device, result.values.size(), [=] __device__(int64_t i) {
    with_functor(activation,
                 [&](auto functor) { to[i] = canonical(functor.backward(from[i], slopes[i])); });
  });
  return result;
}

Matrix norm_gradient(Device& device, const Matrix& input, const Matrix& gradient,
                     const Matrix& terms) {
  const int64_t channels = input.channels;
  require_shape(gradient, input.rows, channels);
  require_shape(terms, 4, channels);
  const Matrix result(device, input.rows, channels);
  const float *from = input.data(), *slopes = gradient.data(), *t = terms.data();
  const NormTerms rows_of{t, t + channels, t + 2 * channels, t + 3 * channels};
  float* to = result.data();
  for_each(device, result.values.size(), [=] __device__(int64_t i) {
    to[i] = through_norm(rows_of, i % channels, from[i], slopes[i]);
  });
  return result;
}

Matrix pool_gradient(Device& device, const Matrix& input, const Matrix& gradient,
                     const KernelMap& map, const KernelMap& reversed, Reduction reduction) {
  const int64_t channels = input.channels;
  const MapView forth = map.view, back = reversed.view;
  require_shape(gradient, forth.rows, channels);
  require(input.rows == map.input_rows && input.rows == back.rows &&
              gradient.rows == reversed.input_rows,
          "rows must fit the maps");
  const Buffer<int32_t> notes(device, gradient.values.size());
  const Matrix result(device, input.rows, channels);
  const float *from = input.data(), *slopes = gradient.data();
  int32_t* noted = notes.data();
  float* to = result.data();
  for_each(device, notes.size(), [=] __device__(int64_t i) {
    PoolNote note;
    for (int offset = 0; offset < forth.volume; ++offset) {
      const int source = forth.source(i / channels, offset);
      if (source >= 0) note.see(reduction, source, from[source * channels + i % channels]);
    }
    noted[i] = note.note;
  });
  for_each(device, result.values.size(), [=] __device__(int64_t i) {
    double total = 0;
    for (int offset = 0; offset < back.volume; ++offset) {
      const int source = back.source(i / channels, offset);
      const int64_t at = source * channels + i % channels;
      if (source >= 0) total += pool_share(reduction, noted[at], i / channels, from[i], slopes[at]);
    }
    to[i] = canonical(total);
  });
  return result;
}

Matrix group_gradient(Device& device, const Matrix& input, const Matrix& gradient,
                      const Sites& sites, bool by_column, Reduction reduction) {
  const Groups groups = group_rows(device, sites, by_column);
  const int64_t channels = input.channels;
  require_shape(input, sites.size(), channels);
  require_shape(gradient, groups.sites.size(), channels);
  const bool is_max = reduction == Reduction::kMax;
  const Matrix maxima =
      is_maximum(reduction) ? pool_groups(device, groups, input, reduction) : gradient;
  const Buffer<uint32_t> counts = zeros<uint32_t>(device, is_max ? gradient.values.size() : 0);
  const Matrix result(device, input.rows, channels);
  const int64_t size = groups.sites.size();
  const uint32_t* starts = groups.starts.data();
  const float *from = input.data(), *slopes = gradient.data(), *best = maxima.data();
  uint32_t* sharers = counts.data();
  float* to = result.data();
  // Equal maxima share the gradient of kMax, so a first pass counts them.
  for (int pass = is_max ? 0 : 1; pass < 2; ++pass) {
    for_each(device, result.values.size(), [=] __device__(int64_t i) {
      const int64_t group = first_not_below(starts, size, uint32_t(i / channels + 1)) - 1;
      const int64_t at = group * channels + i % channels;
      const bool shares =
          !is_maximum(reduction) || from[i] == best[at] || (is_max && from[i] != from[i]);
      if (pass == 0) {
        if (shares) atomicAdd(sharers + at, 1u);
        return;
      }
      const uint32_t rows = reduction == Reduction::kMean ? starts[group + 1] - starts[group] : 1;
      to[i] = shares ? canonical(double{slopes[at]} / (is_max ? sharers[at] : rows)) : 0;
    });
  }
  return result;
}

Matrix stack_gradient(Device& device, const Matrix& input, const Matrix& gradient,
                      const Sites& sites) {
  const Groups columns = group_rows(device, sites, true);
  const KeyLayout layout = sites.layout;
  const int64_t channels = input.channels, depth = gradient.channels / channels;
  require_shape(input, sites.size(), channels);
  require_shape(gradient, columns.sites.size(), channels * depth);
  require(layout.box().low[kAxes] >= 0 && layout.box().high[kAxes] < depth,
          "a site lies outside the depth to stack");
  const Matrix result(device, input.rows, channels);
  const Key* keys = sites.keys.data();
  const uint32_t* starts = columns.starts.data();
  const float* slopes = gradient.data();
  float* to = result.data();
  for_each(device, gradient.rows * channels, [=] __device__(int64_t i) {
    const int64_t column = i / channels, c = i % channels;
    for (int64_t row = starts[column]; row < starts[column + 1]; ++row) {
      to[row * channels + c] = canonical(slopes[i * depth + layout.unpack(keys[row], kAxes)]);
    }
  });
  return result;
}

}  // namespace spcli::cuda
