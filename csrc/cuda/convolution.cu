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

// Word `index` of a row whose channels `read` gives, with zeros beyond them.
template <class Read>
__device__ uint32_t word_of(const Read& read, int64_t channels, int64_t index,
                            Precision precision) {
  const auto value = [&](int64_t c) { return c < channels ? read(c) : 0.0f; };
  if (precision == Precision::kFp32) return to_bits(value(index));
  if (precision == Precision::kInt8) {
    const int64_t c = index * kCodesInWord;
    return to_codes({value(c), value(c + 1), value(c + 2), value(c + 3)}, 1);
  }
  return pack_pair_as(precision, value(2 * index), value(2 * index + 1));
}

Buffer<uint32_t> in_chunks(Device& device, const void* data, Precision type, int64_t rows,
                           int64_t channels, Precision precision) {
  const int64_t words = count_chunks(channels, precision) * kChunkWords;
  const Buffer<uint32_t> copy(device, rows * words);
  const Strided from{data, type, {channels, 1}};
  uint32_t* to = copy.data();
  for_each(device, copy.size(), [=] __device__(int64_t i) {
    to[i] =
        word_of([&](int64_t c) { return from.at(i / words, c); }, channels, i % words, precision);
  });
  return copy;
}

// The input in whole chunks of the weights' precision. `padded` holds it if it is float32 that
// needed padding. A rounded copy stays with the input, for its next reader.
const void* as_operand(Device& device, const Matrix& input, const PackedWeights& weights,
                       Buffer<uint32_t>& padded) {
  const auto copy = [&] {
    return in_chunks(device, input.data(), Precision::kFp32, input.rows, input.channels,
                     weights.precision);
  };
  if (weights.precision == Precision::kFp32) {
    if (input.channels % 4 == 0) return input.data();
    return (padded = copy()).data();
  }
  if (input.rounded_to != weights.precision) {
    input.rounded = copy();
    input.rounded_to = weights.precision;
  }
  return input.rounded.data();
}

// Each block gathers its rows anew, which costs about as much as 16 more columns. float32 is
// limited by its arithmetic, and has no registers for more than 64.
int choose_columns(int64_t channels, Precision precision) {
  const auto cost = [&](int columns) { return divide_up(channels, columns) * (columns + 16); };
  const int widest = precision == Precision::kFp32 ? 64 : 128;
  return std::min({widest, 64, 48, 32, 16}, [&](int a, int b) { return cost(a) < cost(b); });
}

template <int Columns>
auto kernel_of_width(Precision precision, const FusedEpilogue&) {
  if (precision == Precision::kFp16) {
    return convolve_tile<TensorCoreSums<Precision::kFp16, Columns>, FusedEpilogue>;
  }
  if (precision == Precision::kBf16) {
    return convolve_tile<TensorCoreSums<Precision::kBf16, Columns>, FusedEpilogue>;
  }
  return convolve_tile<Fp32Sums<std::min(Columns, 64)>, FusedEpilogue>;
}

template <int Columns>
auto kernel_of_width(Precision, const Int8Epilogue&) {
  return convolve_tile<TensorCoreSums<Precision::kInt8, Columns>, Int8Epilogue>;
}

Product product_of(const void* input, const KernelMap& map, const PackedWeights& weights) {
  return {map.view, static_cast<const uint4*>(input),
          reinterpret_cast<const uint4*>(weights.words.data()), weights.chunks,
          int(weights.out_channels)};
}

template <class Steps>
void launch_tiles(Device& device, const Product& product, const PackedWeights& weights,
                  const Steps& epilogue) {
  const int64_t tiles = divide_up(product.map.rows, kTileRows);
  const int64_t outs = weights.out_channels;
  int columns = choose_columns(outs, weights.precision);
  // A coarse layer has too few wide blocks to fill the GPU.
  while (device.narrows_tiles && columns >= 64 &&
         tiles * divide_up(outs, columns) < device.multiprocessors()) {
    columns /= 2;
  }
  const auto kernel = columns == 16   ? kernel_of_width<16>(weights.precision, epilogue)
                      : columns == 32 ? kernel_of_width<32>(weights.precision, epilogue)
                      : columns == 48 ? kernel_of_width<48>(weights.precision, epilogue)
                      : columns == 64 ? kernel_of_width<64>(weights.precision, epilogue)
                                      : kernel_of_width<128>(weights.precision, epilogue);
  launch(device, kernel, dim3(tiles, divide_up(outs, columns)), kTileRows, product, epilogue);
}

// A thread sums one value. A warp reads adjacent channels, and skips the same absent neighbours.
__global__ void convolve_channels(MapView map, const float* input, const float* weights,
                                  ValueEpilogue epilogue) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t channels = epilogue.steps.channels, row = index / channels, c = index % channels;
  if (row >= map.rows) return;
  float sum = 0;
  for (int offset = 0; offset < map.volume; ++offset) {
    const int source = map.source(row, offset);
    if (source >= 0)
      sum = fmaf(input[source * channels + c], weights[c * map.volume + offset], sum);
  }
  epilogue.finish(row, c, sum);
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
  const LayerTerms loaded{{steps.bias, Precision::kFp32, {1}},
                          {steps.scale, Precision::kFp32, {1}},
                          {steps.shift, Precision::kFp32, {1}},
                          {},
                          {}};
  return {weights.terms.value_or(loaded),
          steps.residual,
          result.values.data(),
          result.rounded.data(),
          result.rounded_to,
          steps.activation.kind == ActivationKind::kRelu ? 0 : -INFINITY,
          static_cast<unsigned>(result.channels / 4),
          static_cast<unsigned>(weights.out_channels)};
}

// All but the values. `shape` is [out, in, volume].
PackedWeights describe_weights(Device& device, std::array<int64_t, 3> shape, Precision precision) {
  const auto [outs, ins, volume] = shape;
  require(outs > 0 && ins > 0 && volume > 0, "weights cannot be empty");
  if (precision == Precision::kBf16) device.require_bf16();
  require(precision != Precision::kInt8 || ins * volume <= kMostInt8Terms,
          "an int8 sum of so many terms could overflow");
  return {precision, outs, ins, volume, count_chunks(ins, precision), {}};
}

Buffer<uint32_t> packed_copy(Device& device, Strided weight, const PackedWeights& layout) {
  const int64_t ins = layout.in_channels, volume = layout.volume,
                words = layout.chunks * kChunkWords;
  const Precision precision = layout.precision;
  const Buffer<uint32_t> copy(device, layout.out_channels * volume * words);
  uint32_t* to = copy.data();
  for_each(device, copy.size(), [=] __device__(int64_t i) {
    const int64_t out = i / words / volume, offset = i / words % volume;
    to[i] =
        word_of([&](int64_t in) { return weight.at(out, in, offset); }, ins, i % words, precision);
  });
  return copy;
}

bool is_packed(Strided weight, const PackedWeights& layout) {
  const int64_t ins = layout.in_channels, *steps = weight.strides;
  return weight.type == layout.precision && ins % channels_at_once(layout.precision) == 0 &&
         reinterpret_cast<uintptr_t>(weight.data) % 16 == 0 && steps[0] == layout.volume * ins &&
         steps[1] == 1 && (steps[2] == ins || layout.volume == 1);
}

}  // namespace

PackedWeights pack_weights(Device& device, const Matrix& weights, int64_t volume,
                           Precision precision) {
  require(volume > 0 && weights.channels % volume == 0, "weights are [out, in * volume]");
  PackedWeights packed =
      describe_weights(device, {weights.rows, weights.channels / volume, volume}, precision);
  packed.words = packed_copy(
      device, {weights.data(), Precision::kFp32, {weights.channels, volume, 1}}, packed);
  return packed;
}

PackedWeights pack_layer(Device& device, Strided weight, std::array<int64_t, 3> shape,
                         Precision precision, Strided bias, std::array<Strided, 4> norm, double eps,
                         bool rounds_as_torch) {
  PackedWeights layer = describe_weights(device, shape, precision);
  if (is_packed(weight, layer)) {
    const int64_t words = layer.out_channels * layer.volume * layer.chunks * kChunkWords;
    layer.words = Buffer<uint32_t>(static_cast<uint32_t*>(const_cast<void*>(weight.data)), words);
  } else {
    layer.words = packed_copy(device, weight, layer);
  }
  if (bias.data || norm[0].data) {
    layer.terms = {bias, norm[0], norm[1], norm[2], norm[3], eps, rounds_as_torch};
  }
  return layer;
}

Matrix rounded_features(Device& device, const Buffer<uint16_t>& values, int64_t rows,
                        int64_t channels, Precision precision) {
  require(precision == Precision::kFp16 || precision == Precision::kBf16, "not a half precision");
  if (precision == Precision::kBf16) device.require_bf16();
  const Matrix features(Buffer<float>(), rows, channels);
  features.rounded_to = precision;
  features.rounded = channels % kTensorCoreChannels == 0
                         ? Buffer<uint32_t>(values)
                         : in_chunks(device, values.data(), precision, rows, channels, precision);
  return features;
}

Stages convolve(Device& device, const Matrix& input, const KernelMap& map,
                const PackedWeights& weights, const EpilogueRequest& request) {
  require(weights.precision != Precision::kInt8, "the weights were packed for other kernels");
  require(weights.volume == map.view.volume,
          "the weights and the map must have as many kernel offsets");
  require(!weights.terms || !(request.bias || request.scale || request.keep[0]),
          "these weights were packed with their bias and norm");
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

Stages convolve_depthwise(Device& device, const Matrix& input, const KernelMap& map,
                          const Matrix& weights, const EpilogueRequest& request) {
  require_shape(input, map.input_rows, weights.rows);
  require_shape(weights, input.channels, map.view.volume);
  const Matrix result(device, map.view.rows, input.channels, request.read_as);
  Stages stages;
  const ValueEpilogue epilogue{request.prepare(result, device, stages), result.rounded.data(),
                               result.rounded_to};
  constexpr int kThreads = 256;
  launch(device, convolve_channels, dim3(divide_up(result.rows * result.channels, kThreads)),
         kThreads, map.view, input.data(), weights.data(), epilogue);
  return stages;
}

Matrix convolve_int8(Device& device, const Matrix& words, const KernelMap& map,
                     const PackedWeights& weights, const Matrix& terms,
                     const std::optional<Matrix>& residual, float residual_step, bool relu,
                     float output_factor) {
  require(weights.precision == Precision::kInt8, "the weights were packed for other kernels");
  require(weights.volume == map.view.volume,
          "the weights and the map must have as many kernel offsets");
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
  const int columns = choose_columns(weights.out_channels, weights.precision);
  const int64_t width = divide_up(weights.out_channels, columns) * columns;
  return count_in_groups(device, map, kGroupRows) * channels * width;
}

}  // namespace spcli::cuda
