// Weight gradients, and the bf16 and int8 kernels, against plain loops over a map's pairs.
#include <cmath>
#include <map>

#include "cpu/convolution.hpp"
#include "cpu/gradients.hpp"
#include "cpu/int8.hpp"
#include "support.hpp"

using namespace spcli;
using namespace spcli::cpu;

namespace spcli::cpu {
namespace plain_dots {
extern const Bf16Kernels kKernels;
}
namespace plain_amx {
extern const Bf16Kernels kKernels;
}
namespace wide_int8 {
extern const Int8Products kProducts;
}
}  // namespace spcli::cpu

namespace {

// Sites along a line, each of which reads itself and its two neighbours.
struct Line {
  Line(Device& device, Random& random, int64_t count) {
    std::vector<int32_t> coords;
    for (int32_t row = 0, at = 0; row < count; ++row, at += random.between(0, 3) ? 1 : 2) {
      coords.insert(coords.end(), {0, 0, 0, at});
      rows[at] = row;
    }
    const Sites sites = pack_sites(device, coords.data(), count, 3);
    Geometry geometry;
    geometry.windows.back() = {3, 1, 1, 1};
    map = build_kernel_map(device, sites, sites, geometry);
  }

  template <class Visit>
  void for_each_pair(const Visit& visit) const {
    for (const auto& [at, row] : rows) {
      for (int offset = 0; offset < 3; ++offset) {
        if (rows.count(at + offset - 1)) visit(rows.at(at + offset - 1), row, offset);
      }
    }
  }

  std::map<int32_t, int64_t> rows;
  KernelMap map;
};

void test_weight_gradient(int seed, const Kernels& kernels) {
  Random random(seed);
  Device device(kernels, 1 + seed % 4);
  const int64_t rows = seed % 4 ? random.between(0, 300) : 1100;
  const int64_t ins = seed % 2 ? random.between(1, 60) : 8 * random.between(1, rows > 300 ? 2 : 7);
  const int64_t outs = random.between(1, 110);
  const Line line(device, random, rows);
  auto input = random.values(rows * ins), gradient = random.values(rows * outs);
  for (float& value : input) value = seed % 2 ? value : std::max(value, 0.0f);
  if (seed % 3 == 0 && rows > 0) gradient[random.between(0, rows * outs - 1)] = INFINITY;

  const int64_t count = outs * ins * 3, blocks = rows / 256 + 1;
  std::vector<float> sums(blocks * count);
  line.for_each_pair([&](int64_t source, int64_t target, int offset) {
    for (int64_t i = 0; i < outs * ins; ++i) {
      float& sum = sums[target / 256 * count + i * 3 + offset];
      sum = std::fma(input[source * ins + i % ins], gradient[target * outs + i / ins], sum);
    }
  });
  const auto found =
      weight_gradient(device, {input.data(), rows, ins}, {gradient.data(), rows, outs}, line.map);
  for (int64_t i = 0; i < count; ++i) {
    double total = 0;
    for (int64_t block = 0; block < blocks; ++block) total += sums[block * count + i];
    CHECK(to_bits(found.values[i]) == to_bits(canonical(total)));
  }
}

// Few inputs are nonzero, so that every set of kernels which can skip zeros does.
void test_skipping(int seed, const Kernels& kernels) {
  Random random(seed);
  Device device(kernels, 1 + seed % 2);
  const int64_t rows = seed % 8 ? random.between(20, 60) : 600;
  const int64_t ins = random.between(16, seed % 8 ? 140 : 24);
  const int64_t outs = kernels.lanes * (1 + seed) - random.between(0, kernels.lanes - 1);
  const Line line(device, random, rows);
  auto input = random.values(rows * ins);
  for (float& value : input) value = random.between(0, 19) ? 0 : value;
  input[random.between(0, rows * ins - 1)] = NAN;
  const auto weights = random.values(outs * ins * 3);
  std::vector<float> sums(rows * outs);
  line.for_each_pair([&](int64_t source, int64_t target, int offset) {
    for (int64_t i = 0; i < outs * ins; ++i) {
      float& sum = sums[target * outs + i / ins];
      sum = std::fma(input[source * ins + i % ins], weights[i * 3 + offset], sum);
    }
  });
  const Matrix features{input.data(), rows, ins};
  const auto packed = pack_weights(device, {weights.data(), outs, ins * 3}, 3, Precision::kFp32);
  CHECK(count_skipped_products(device, features, line.map, packed) > 0);
  const auto found = convolve(device, features, line.map, packed, {})[3]->values;
  for (size_t i = 0; i < sums.size(); ++i) CHECK(to_bits(found[i]) == to_bits(canonical(sums[i])));
}

void test_bf16(int seed, const Bf16Kernels& unit) {
  Random random(seed);
  Device device(wide::kKernels, 2);
  const int64_t rows = random.between(0, 70), ins = random.between(1, 70);
  const int64_t outs = random.between(1, 70);
  const Line line(device, random, rows);
  const auto input = random.values(rows * ins), weights = random.values(outs * ins * 3);
  std::vector<double> exact(rows * outs), sizes(exact.size());
  line.for_each_pair([&](int64_t source, int64_t target, int offset) {
    for (int64_t i = 0; i < outs * ins; ++i) {
      const double term = double{round_to_bf16(input[source * ins + i % ins])} *
                          round_to_bf16(weights[i * 3 + offset]);
      exact[target * outs + i / ins] += term;
      sizes[target * outs + i / ins] += std::fabs(term);
    }
  });
  const auto packed = pack_bf16_weights(device, unit, {weights.data(), outs, ins * 3}, 3);
  const auto found = convolve(device, {input.data(), rows, ins}, line.map, packed, {})[3]->values;
  for (size_t i = 0; i < exact.size(); ++i) {
    CHECK(std::fabs(found[i] - exact[i]) <= 3 * ins * 0x1p-24 * sizes[i]);
  }
}

float nearest_code(float value) { return std::clamp(std::nearbyint(value), -127.0f, 127.0f); }

void test_int8(int seed, const Kernels& kernels, const Int8Products& products) {
  Random random(seed);
  Device device(kernels, 1 + seed % 3);
  const bool fills_short_sums = seed >= 16;
  const int64_t rows = seed % 11 == 5 ? 600 : random.between(0, 70);
  const int64_t ins = fills_short_sums ? 16 * random.between(1, 3) : random.between(1, 70);
  const int64_t outs =
      fills_short_sums ? 16 * random.between(1, 3) : random.between(1, seed == 5 ? 9 : 110);
  const Line line(device, random, rows);
  // Most codes are the largest in some cases, where an instruction that saturates would.
  const auto codes = [&](int64_t count, bool is_signed) {
    auto values = random.values(count);
    for (float& value : values) value = nearest_code(value * (seed % 3 ? 64 : 640));
    for (float& value : values) value = is_signed ? value : std::fabs(value);
    return values;
  };
  auto input = codes(rows * ins, seed & 1), weights = codes(outs * ins * 3, true);
  if (fills_short_sums) {  // Eight products come just short of 16 bits in some rows, and pass them.
    for (float& code : input) code = random.between(30, 34);
    for (float& code : weights) code = (seed & 1 ? -1 : 1) * (127 - (random.between(0, 30) == 0));
  }
  const auto residual = codes(rows * outs, true);
  auto terms = random.values(4 * outs);
  for (int64_t c = 0; c < outs; ++c) terms[c] /= 9000;
  std::vector<int64_t> sums(rows * outs);
  line.for_each_pair([&](int64_t source, int64_t target, int offset) {
    for (int64_t i = 0; i < outs * ins; ++i) {
      sums[target * outs + i / ins] +=
          std::lround(input[source * ins + i % ins]) * std::lround(weights[i * 3 + offset]);
    }
  });

  const bool relu = random.coin(), has_residual = seed & 8;
  const float step = seed & 2 ? 0.3f : 0, factor = seed & 4 ? 2.7f : 0;
  std::optional<Matrix> added;
  if (has_residual) added.emplace(residual.data(), rows, outs);
  if (added && step != 0) added = quantize(device, *added, 1);
  const auto packed = pack_int8_weights(device, products, {weights.data(), outs, ins * 3}, 3);
  Matrix found = convolve_int8(device, quantize(device, {input.data(), rows, ins}, 1), line.map,
                               packed, {terms.data(), 4, outs}, added, step, relu, factor);
  const int64_t copies = factor == 0 ? 1 : 2;
  if (factor != 0) {
    found = concatenate_codes(device, {found, found}, {outs, outs});
    found = dequantize(device, found, 2 * outs, 1);
  }
  for (int64_t i = 0; i < rows * outs; ++i) {
    const float* own = &terms[i % outs];
    float value = std::fma(sums[i] * own[0] + own[outs], own[2 * outs], own[3 * outs]);
    if (has_residual) value += step == 0 ? residual[i] : residual[i] * step;
    if (relu) value = std::max(value, 0.0f);
    if (factor != 0) value = nearest_code(value * factor);
    for (int64_t copy = 0; copy < copies; ++copy) {
      CHECK(to_bits(found.row(i / outs)[copy * outs + i % outs]) == to_bits(value + 0.0f));
    }
  }
}

}  // namespace

int main() {
  std::vector<const Kernels*> kernel_sets = available_kernels();
  kernel_sets.push_back(&wide::kKernels);
  for (const Kernels* kernels : kernel_sets) {
    for (int seed = 0; seed < 14; ++seed) test_weight_gradient(seed, *kernels);
    for (int seed = 0; seed < 13 && kernels->skipping; ++seed) test_skipping(seed, *kernels);
  }
  for (const Kernels* kernels : kernel_sets) {
    auto all_products = available_int8_products(*kernels);
    if (kernels == &wide::kKernels) all_products.push_back(&wide_int8::kProducts);
    for (const Int8Products* products : all_products) {
      for (int seed = 0; seed < 22; ++seed) test_int8(seed, *kernels, *products);
    }
  }
  std::vector<const Bf16Kernels*> units = available_bf16_kernels(*kernel_sets[0]);
  units.insert(units.end(), {&plain_dots::kKernels, &plain_amx::kKernels});
  for (const Bf16Kernels* unit : units) {
    for (int seed = 0; seed < 16; ++seed) test_bf16(seed, *unit);
  }
}
