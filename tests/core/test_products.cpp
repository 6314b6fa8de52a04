// Weight gradients and the bf16 kernels, against plain loops over a map's pairs.
#include <cmath>
#include <map>

#include "cpu/convolution.hpp"
#include "cpu/gradients.hpp"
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
    const Sites sites = pack_sites(device, coords.data(), count, kAxes);
    Geometry geometry;
    geometry.windows[2] = {3, 1, 1, 1};
    map = build_kernel_map(device, sites, sites, geometry);
  }

  template <class Visit>
  void for_each_pair(const Visit& visit) const {
    for (const auto& [at, row] : rows) {
      for (int tap = 0; tap < 3; ++tap) {
        if (rows.count(at + tap - 1)) visit(rows.at(at + tap - 1), row, tap);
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
  line.for_each_pair([&](int64_t source, int64_t target, int tap) {
    for (int64_t i = 0; i < outs * ins; ++i) {
      float& sum = sums[target / 256 * count + i * 3 + tap];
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

void test_bf16(int seed, const Bf16Kernels& unit) {
  Random random(seed);
  Device device(wide::kKernels, 2);
  const int64_t rows = random.between(0, 70), ins = random.between(1, 70);
  const int64_t outs = random.between(1, 70);
  const Line line(device, random, rows);
  const auto input = random.values(rows * ins), weights = random.values(outs * ins * 3);
  std::vector<double> exact(rows * outs), sizes(exact.size());
  line.for_each_pair([&](int64_t source, int64_t target, int tap) {
    for (int64_t i = 0; i < outs * ins; ++i) {
      const double term = double{round_to_bf16(input[source * ins + i % ins])} *
                          round_to_bf16(weights[i * 3 + tap]);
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

}  // namespace

int main() {
  std::vector<const Kernels*> kernel_sets = available_kernels();
  kernel_sets.push_back(&wide::kKernels);
  for (const Kernels* kernels : kernel_sets) {
    for (int seed = 0; seed < 14; ++seed) test_weight_gradient(seed, *kernels);
  }
  std::vector<const Bf16Kernels*> units = available_bf16_kernels(*kernel_sets[0]);
  units.insert(units.end(), {&plain_dots::kKernels, &plain_amx::kKernels});
  for (const Bf16Kernels* unit : units) {
    for (int seed = 0; seed < 16; ++seed) test_bf16(seed, *unit);
  }
}
