#include "cuda/convolution.hpp"
#include "cuda/kernels/accumulate.cuh"
#include "cuda/kernels/tensor_cores.cuh"

namespace spcli::cuda {
namespace {

constexpr int kLeastCapabilityForBf16 = 80;

// Reads the native weights, with zeros in the padding.
struct NativeWeights {
  const float* values;
  int64_t out_channels;
  int64_t in_channels;
  int64_t taps;

  __device__ float operator()(int64_t out, int64_t in, int64_t tap) const {
    const bool inside = out < out_channels && in < in_channels;
    return inside ? values[(out * in_channels + in) * taps + tap] : 0;
  }
};

__device__ uint32_t pack_pair_as(Precision precision, float first, float second) {
  return precision == Precision::kFp16 ? pack_pair<Precision::kFp16>(first, second)
                                       : pack_pair<Precision::kBf16>(first, second);
}

int64_t pairs_per_row(int64_t channels) {
  return divide_up(channels, kStepChannels) * kStepChannels / 2;
}

Buffer<uint32_t> rounded_copy(Device& device, const Matrix& input, Precision precision) {
  if (input.rounded_to == precision) return input.rounded;
  const int64_t channels = input.channels, pairs = pairs_per_row(channels);
  const Buffer<uint32_t> rounded(device, input.rows * pairs);
  const float* from = input.values.data();
  uint32_t* to = rounded.data();
  for_each(device, rounded.size(), [=] __device__(int64_t i) {
    const int64_t c = i % pairs * 2, at = i / pairs * channels + c;
    to[i] =
        pack_pair_as(precision, c < channels ? from[at] : 0, c + 1 < channels ? from[at + 1] : 0);
  });
  return rounded;
}

template <Precision Type>
auto narrow_kernel(int columns) {
  if (columns == 16) return convolve_narrow<Type, 16>;
  return columns == 32 ? convolve_narrow<Type, 32> : convolve_narrow<Type, 64>;
}

auto fp32_kernel(int columns) {
  if (columns == 16) return convolve_fp32<16>;
  return columns == 32 ? convolve_fp32<32> : convolve_fp32<64>;
}

}  // namespace

PackedWeights pack_weights(Device& device, const Matrix& weights, int64_t taps,
                           Precision precision) {
  require(weights.values.size() > 0 && taps > 0 && weights.channels % taps == 0,
          "weights are [out, in * taps]");
  const int64_t out_channels = weights.rows, in_channels = weights.channels / taps;
  if (precision == Precision::kBf16 && device.capability() < kLeastCapabilityForBf16) {
    throw DeviceError("the " + device.name() + " has no bf16 tensor cores, which need sm_80");
  }
  // A wider block gathers its rows less often, unless half of it would be padding.
  const int64_t last = (out_channels - 1) % 64 + 1;
  const int columns = out_channels <= 16 ? 16 : last <= 32 && out_channels < 128 ? 32 : 64;
  const int width = divide_up(out_channels, columns) * columns;
  const int64_t steps = divide_up(in_channels, kStepChannels), lines = steps * kStepChannels;
  const bool narrow = precision != Precision::kFp32;
  const Buffer<uint32_t> words(device, taps * lines * width / (narrow ? 2 : 1));
  const NativeWeights native{weights.values.data(), out_channels, in_channels, taps};
  uint32_t* word = words.data();
  for_each(device, words.size(), [=] __device__(int64_t i) {
    if (!narrow) {
      word[i] = to_bits(native(i % width, i / width % lines, i / width / lines));
      return;
    }
    // A lane's four words: channels 4t to 4t + 3 of output g, and then of output g + 8.
    const int64_t part = i % 4, lane = i / 4 % kWarpLanes, block = i / (4 * kWarpLanes);
    const int64_t step = block / (width / 16), tap = step / steps;
    const int64_t out = block % (width / 16) * 16 + part / 2 * 8 + lane / 4;
    const int64_t in = step % steps * kStepChannels + lane % 4 * 4 + part % 2 * 2;
    word[i] = pack_pair_as(precision, native(out, in, tap), native(out, in + 1, tap));
  });
  return {precision, out_channels, in_channels, taps, columns, width, words};
}

Stages convolve(Device& device, const Matrix& input, const KernelMap& map,
                const PackedWeights& weights, const EpilogueRequest& request) {
  Stages stages;
  const Epilogue epilogue =
      request.prepare(Matrix(device, map.view.rows, weights.out_channels), device, stages);
  Matrix& result = *stages.back();
  require(weights.taps == map.view.taps, "the weights and the map must have the same taps");
  require(input.rows == map.input_rows && input.channels == weights.in_channels,
          "the features do not fit the map and the weights");
  static_assert(kTileRows == kNarrowTileRows);
  const dim3 blocks(divide_up(map.view.rows, kTileRows), weights.width / weights.columns);
  if (weights.precision == Precision::kFp32) {
    const Product product{map.view, input.values.data(),
                          reinterpret_cast<const float*>(weights.words.data()),
                          static_cast<int>(input.channels), weights.width};
    launch(device, fp32_kernel(weights.columns), blocks, kTileThreads, product, epilogue);
  } else {
    if (epilogue.activation.kind == ActivationKind::kIdentity) {
      result.rounded = Buffer<uint32_t>(device, result.rows * pairs_per_row(result.channels));
      result.rounded_to = weights.precision;
    }
    const Buffer<uint32_t> operand = rounded_copy(device, input, weights.precision);
    const NarrowProduct product{map.view,
                                reinterpret_cast<const uint2*>(operand.data()),
                                reinterpret_cast<const uint4*>(weights.words.data()),
                                result.rounded.data(),
                                static_cast<int>(divide_up(input.channels, kStepChannels)),
                                weights.width};
    const auto kernel = weights.precision == Precision::kFp16
                            ? narrow_kernel<Precision::kFp16>(weights.columns)
                            : narrow_kernel<Precision::kBf16>(weights.columns);
    launch(device, kernel, blocks, kNarrowThreads, product, epilogue);
  }
  activate(device, epilogue, result.rows);
  return stages;
}

}  // namespace spcli::cuda
