#include "cuda/convolution.hpp"
#include "cuda/kernels/convolve.cuh"
#include "cuda/kernels/fp32_sums.cuh"
#include "cuda/kernels/tensor_core_sums.cuh"

namespace spcli::cuda {
namespace {

constexpr int kChunkWords = 4;

int count_chunks(int64_t channels, Precision precision) {
  if (precision == Precision::kFp32) return divide_up(channels, 4);
  if (precision == Precision::kInt8) return words_for(channels) / kChunkWords;
  return divide_up(channels, kTensorCoreChannels) * 2;
}

// The number of input channels in one tensor-core instruction, or for float32 in one load.
int channels_at_once(Precision precision) {
  if (precision == Precision::kFp32) return 4;
  return precision == Precision::kInt8 ? 2 * kTensorCoreChannels : kTensorCoreChannels;
}

// Word `index` of a row, whose values are `step` apart, with zeros beyond its channels.
__device__ uint32_t word_of(const float* row, int64_t step, int64_t channels, int64_t index,
                            Precision precision) {
  const auto value = [&](int64_t c) { return c < channels ? row[c * step] : 0.0f; };
  if (precision == Precision::kFp32) return to_bits(value(index));
  if (precision == Precision::kInt8) {
    const int64_t c = index * kCodesInWord;
    return to_codes({value(c), value(c + 1), value(c + 2), value(c + 3)}, 1);
  }
  return pack_pair_as(precision, value(2 * index), value(2 * index + 1));
}

Buffer<uint32_t> in_chunks(Device& device, const Matrix& input, const PackedWeights& weights) {
  const Precision precision = weights.precision;
  const int64_t channels = input.channels, words = weights.chunks * kChunkWords;
  const Buffer<uint32_t> copy(device, input.rows * words);
  const float* from = input.data();
  uint32_t* to = copy.data();
  for_each(device, input.rows * words, [=] __device__(int64_t i) {
    to[i] = word_of(from + i / words * channels, 1, channels, i % words, precision);
  });
  return copy;
}

// The input in whole chunks of the weights' precision. `padded` holds it if it is float32 that
// needed padding. A rounded copy stays with the input, for its next reader.
const void* as_operand(Device& device, const Matrix& input, const PackedWeights& weights,
                       Buffer<uint32_t>& padded) {
  if (weights.precision == Precision::kFp32) {
    if (input.channels % 4 == 0) return input.data();
    return (padded = in_chunks(device, input, weights)).data();
  }
  if (input.rounded_to != weights.precision) {
    input.rounded = in_chunks(device, input, weights);
    input.rounded_to = weights.precision;
  }
  return input.rounded.data();
}

// Each block gathers its rows anew, which costs about as much as 16 more columns.
int choose_columns(int64_t channels) {
  const auto cost = [&](int columns) { return divide_up(channels, columns) * (columns + 16); };
  return std::min({64, 48, 32, 16}, [&](int a, int b) { return cost(a) < cost(b); });
}

template <int Columns>
auto kernel_of_width(Precision precision, const FusedEpilogue&) {
  if (precision == Precision::kFp16) {
    return convolve_tile<TensorCoreSums<Precision::kFp16, Columns>, FusedEpilogue>;
  }
  if (precision == Precision::kBf16) {
    return convolve_tile<TensorCoreSums<Precision::kBf16, Columns>, FusedEpilogue>;
  }
  return convolve_tile<Fp32Sums<Columns>, FusedEpilogue>;
}

template <int Columns>
auto kernel_of_width(Precision, const Int8Epilogue&) {
  return convolve_tile<TensorCoreSums<Precision::kInt8, Columns>, Int8Epilogue>;
}

Product product_of(const void* input, const KernelMap& map, const PackedWeights& weights) {
  return {map.view, static_cast<const uint4*>(input),
          reinterpret_cast<const uint4*>(weights.words.data()), weights.chunks, weights.width};
}

template <class Steps>
void launch_tiles(Device& device, const Product& product, const PackedWeights& weights,
                  const Steps& epilogue) {
  const int64_t tiles = divide_up(product.map.rows, kTileRows);
  // A coarse layer has too few wide blocks to fill the GPU.
  const bool too_few = tiles * (weights.width / weights.columns) < device.multiprocessors();
  const int columns = weights.columns == 64 && too_few ? 32 : weights.columns;
  const auto kernel = columns == 16   ? kernel_of_width<16>(weights.precision, epilogue)
                      : columns == 32 ? kernel_of_width<32>(weights.precision, epilogue)
                      : columns == 48 ? kernel_of_width<48>(weights.precision, epilogue)
                                      : kernel_of_width<64>(weights.precision, epilogue);
  launch(device, kernel, dim3(tiles, weights.width / columns), kTileRows, product, epilogue);
}

bool can_fuse(const Epilogue& steps, const PackedWeights& weights, const Matrix& result) {
  const ActivationKind kind = steps.activation.kind;
  const bool keeps_stages = steps.after_bias || steps.after_norm || steps.after_residual;
  // A low precision's kernel rounds its result only to that same precision.
  const bool can_round = weights.precision == Precision::kFp32 ||
                         result.rounded_to == Precision::kFp32 ||
                         result.rounded_to == weights.precision;
  return result.channels % 4 == 0 && !keeps_stages && can_round &&
         (kind == ActivationKind::kIdentity || kind == ActivationKind::kRelu);
}

FusedEpilogue fuse(const Epilogue& steps, const PackedWeights& weights, const Matrix& result) {
  if (result.rows * (result.channels / 4) > UINT32_MAX) {
    throw InputError("the result has more than the limit of 2^34 values");
  }
  const uint32_t* ones = weights.words.data() + weights.words.size() - weights.width;
  const uint32_t* zeros = ones - weights.width;
  const auto in_fours = [](const void* given, const void* otherwise) {
    return static_cast<const float4*>(given ? given : otherwise);
  };
  return {in_fours(steps.bias, zeros),
          in_fours(steps.scale, ones),
          in_fours(steps.shift, zeros),
          steps.residual,
          result.values.data(),
          result.rounded.data(),
          result.rounded_to,
          steps.activation.kind == ActivationKind::kRelu ? 0 : -INFINITY,
          static_cast<unsigned>(result.channels / 4)};
}

}  // namespace

PackedWeights pack_weights(Device& device, const Matrix& weights, int64_t taps,
                           Precision precision) {
  require(weights.values.size() > 0 && taps > 0 && weights.channels % taps == 0,
          "weights are [out, in * taps]");
  const int64_t outs = weights.rows, ins = weights.channels / taps;
  if (precision == Precision::kBf16 && !device.has_bf16()) {
    throw DeviceError("there are no bf16 tensor cores on the " + device.name() +
                      ": they need a GPU and a build for sm_80 or later");
  }
  require(precision != Precision::kInt8 || weights.channels <= kMostInt8Terms,
          "an int8 sum of so many terms could overflow");
  const int columns = choose_columns(outs), width = divide_up(outs, columns) * columns;
  const int chunks = count_chunks(ins, precision);
  const int64_t size = taps * chunks * width * kChunkWords;
  const Buffer<uint32_t> words(device, size + 2 * width);
  const float* from = weights.data();
  uint32_t* to = words.data();
  for_each(device, words.size(), [=] __device__(int64_t i) {
    if (i >= size) {
      to[i] = to_bits(i < size + width ? 0.0f : 1.0f);
      return;
    }
    const int64_t out = i / kChunkWords % width, line = i / kChunkWords / width;
    const int64_t tap = line / chunks, index = line % chunks * kChunkWords + i % kChunkWords;
    to[i] = out < outs ? word_of(from + out * ins * taps + tap, taps, ins, index, precision) : 0;
  });
  return {precision, outs, ins, taps, columns, width, chunks, words};
}

Stages convolve(Device& device, const Matrix& input, const KernelMap& map,
                const PackedWeights& weights, const EpilogueRequest& request) {
  require(weights.precision != Precision::kInt8, "the weights were packed for other kernels");
  require(weights.taps == map.view.taps, "the weights and the map must have the same taps");
  require_shape(input, map.input_rows, weights.in_channels);
  const Matrix result(device, map.view.rows, weights.out_channels, request.read_as);
  Stages stages;
  const Epilogue steps = request.prepare(result, device, stages);
  Buffer<uint32_t> padded;
  const Product product = product_of(as_operand(device, input, weights, padded), map, weights);
  if (can_fuse(steps, weights, result)) {
    launch_tiles(device, product, weights, fuse(steps, weights, result));
  } else {
    const Matrix sums(device, result.rows, divide_up(result.channels, 4) * 4);
    launch_tiles(device, product, weights, fuse({}, weights, sums));
    run_epilogue(device, sums, steps, result);
  }
  return stages;
}

Matrix convolve_int8(Device& device, const Matrix& words, const KernelMap& map,
                     const PackedWeights& weights, const Matrix& terms,
                     const std::optional<Matrix>& residual, float residual_step, bool relu,
                     float output_factor) {
  require(weights.precision == Precision::kInt8, "the weights were packed for other kernels");
  require(weights.taps == map.view.taps, "the weights and the map must have the same taps");
  const int64_t channels = weights.out_channels;
  const auto stride_for = [&](float scale) { return scale == 0 ? channels : words_for(channels); };
  require_shape(words, map.input_rows, words_for(weights.in_channels));
  require_shape(terms, 4, channels);
  const Matrix result(device, map.view.rows, stride_for(output_factor));
  Int8Epilogue epilogue{terms.data(),
                        {},
                        relu ? 0 : -INFINITY,
                        {result.data(), result.channels, output_factor},
                        channels};
  if (residual) {
    require_shape(*residual, result.rows, stride_for(residual_step));
    epilogue.residual = {residual->data(), residual->channels, residual_step};
  }
  launch_tiles(device, product_of(words.data(), map, weights), weights, epilogue);
  return result;
}

int64_t count_executed(Device& device, const KernelMap& map, const PackedWeights& weights) {
  const int at_once = channels_at_once(weights.precision);
  const int64_t channels = divide_up(weights.in_channels, at_once) * at_once;
  return count_in_groups(device, map, kGroupRows) * channels * weights.width;
}

}  // namespace spcli::cuda
