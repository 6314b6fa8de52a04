// Sites, maps and layers against plain loops over ordered maps, bit for bit.
#include <cmath>
#include <cstring>
#include <map>
#include <set>

#include "cpu/convolution.hpp"
#include "cpu/gradients.hpp"
#include "cpu/output_sites.hpp"
#include "cpu/pooling.hpp"
#include "support.hpp"

using namespace spcli;
using namespace spcli::cpu;

namespace {

using Rows = std::map<Site, int64_t>;

Rows rows_of(const Sites& sites) {
  Rows rows;
  for (int64_t row = 0; row < sites.size(); ++row) {
    CHECK(row == 0 || sites.site(row - 1) < sites.site(row));
    rows[sites.site(row)] = row;
  }
  return rows;
}

Sites random_sites(Device& device, Random& random, int64_t count, int64_t low, int axes = 3) {
  std::set<Site> unique;
  const auto near = [&](int64_t span) { return low + random.between(0, span); };
  while (count-- > 0) {
    Site site{random.between(0, 1), near(2), near(11), near(8), near(6)};
    std::fill(site.begin() + 1, site.end() - axes, 0);
    unique.insert(site);
  }
  std::vector<int32_t> coords;
  for (const Site& site : unique) {
    coords.push_back(site[0]);
    coords.insert(coords.end(), site.end() - axes, site.end());
  }
  const Sites sites = pack_sites(device, coords.data(), unique.size(), axes);
  CHECK(std::equal(coords.begin(), coords.end(), unpack_sites(device, sites).data()));
  return sites;
}

// The site that `offset` joins to this one, if it lies on the other side's grid.
std::optional<Site> across(const Geometry& geometry, Site site, int64_t offset, bool from_coarse) {
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    const Window& w = geometry.windows[axis];
    const int64_t step = geometry.offset(offset)[axis] * w.dilation - w.padding;
    int64_t& value = site[1 + axis];
    if (!from_coarse && (value - step) % w.stride != 0) return std::nullopt;
    value = from_coarse ? value * w.stride + step : (value - step) / w.stride;
  }
  return site;
}

bool same_bits(const float* found, const std::vector<float>& expected) {
  return expected.empty() || std::memcmp(found, expected.data(), expected.size() * 4) == 0;
}

// Weights as [kernel offset][in][out], and both sides' rows in reverse, change no bit.
void check_stored_otherwise(Device& device, const Matrix& input, const KernelMap& map,
                            const std::vector<float>& weights, int64_t out) {
  const int64_t in = input.channels, volume = map.volume;
  const auto by_offset = [&](const float* native) {
    std::vector<float> moved(weights.size());
    for (int64_t i = 0; i < out * in * volume; ++i) {
      moved[(i % volume * in + i / volume % in) * out + i / volume / in] = native[i];
    }
    return moved;
  };
  const auto backwards = [&](int64_t rows) {
    const Matrix numbers(device, rows, 1);
    for (int32_t row = 0; row < rows; ++row) std::memcpy(numbers.row(rows - 1 - row), &row, 4);
    return numbers;
  };
  const WeightLayout layout({out, in, volume}, {1, out, in * out});
  const auto native =
      pack_weights(device, {weights.data(), out, in * volume}, volume, Precision::kFp32);
  const Matrix sums = *convolve(device, input, map, native, {})[3];
  const Matrix sources = backwards(input.rows), targets = backwards(sums.rows);
  const Stages reversed = convolve(
      device, take_rows(device, input, sources), renumber_kernel_map(device, map, sources, targets),
      pack_fp32_weights(device, by_offset(weights.data()).data(), layout), {});
  CHECK(same_bits(take_rows(device, *reversed[3], targets).data(),
                  {sums.data(), sums.row(sums.rows)}));
  CHECK(same_bits(weight_gradient_in(device, input, sums, map, layout).data(),
                  by_offset(weight_gradient(device, input, sums, map).data())));
}

void check_output_sites(const Sites& input, const Sites& output, const Geometry& geometry,
                        const std::optional<Extent>& shape) {
  std::set<Site> expected;
  for (const auto& [site, row] : rows_of(input)) {
    for (int64_t offset = 0; offset < geometry.volume(); ++offset) {
      auto reached = across(geometry, site, offset, geometry.transposed);
      for (int axis = 0; reached && shape && axis < kAxes; ++axis) {
        if ((*reached)[1 + axis] < 0 || (*reached)[1 + axis] >= (*shape)[axis]) reached.reset();
      }
      if (reached) expected.insert(*reached);
    }
  }
  CHECK(rows_of(output).size() == expected.size());
  for (const auto& [site, row] : rows_of(output)) CHECK(expected.count(site));
}

void check_same_pairs(const KernelMap& a, const KernelMap& b) {
  CHECK(a.input_rows == b.input_rows && a.output_rows == b.output_rows && a.pairs == b.pairs);
  for (size_t tile = 0; tile < a.tiles.size(); ++tile) {
    const TilePairs &left = a.tiles[tile], &right = b.tiles[tile];
    CHECK(std::equal(left.offset_starts, left.offset_starts + a.volume + 1, right.offset_starts));
    const int64_t count = left.offset_starts[a.volume];
    CHECK(std::equal(left.sources, left.sources + count, right.sources));
    CHECK(std::equal(left.targets, left.targets + count, right.targets));
  }
}

void test_windowed_layers(int seed, const std::vector<const Kernels*>& kernel_sets) {
  Random random(seed);
  Device plain(portable::kKernels, 1 + seed % 3);
  const bool many_sites = seed % 8 == 0, submanifold = seed % 3 == 0;
  const int axes = seed % 5 < 2 ? 3 : random.between(1, 4);
  const Sites input = random_sites(plain, random, many_sites ? 1400 : random.between(0, 30),
                                   random.between(-3, 0), axes);
  Geometry geometry;
  geometry.transposed = !submanifold && random.coin();
  for (int axis = kAxes - axes; axis < kAxes; ++axis) {
    geometry.windows[axis] = {random.between(1, axes < 4 ? 4 : 3),
                              submanifold ? 1 : random.between(1, 3), random.between(0, 2),
                              random.between(1, 2)};
  }
  for (Window& w : geometry.windows) {
    if (!submanifold || seed % 2) break;
    w.kernel |= 1;  // Half of such a map is found by turning the other half round.
    w.padding = w.kernel / 2 * w.dilation;
  }
  const auto shape = random.coin() ? std::optional<Extent>({3, 7, 9, 5}) : std::nullopt;
  const Sites made = output_sites(plain, input, geometry, shape, INT64_MAX);
  check_output_sites(input, made, geometry, shape);
  const Sites& output = submanifold ? input : made;
  if (seed % 7 < 2) {
    std::vector<Extent> listed(random.between(1, 9));
    for (Extent& cell : listed) cell = geometry.offset(random.between(0, geometry.volume() - 1));
    geometry.offsets = listed;
  }

  const int64_t in = random.between(1, many_sites ? 3 : 75), volume = geometry.volume();
  const int64_t out = random.between(1, many_sites ? 20 : 130);
  std::vector<float> features = random.values(input.size() * in);
  if (random.coin()) {
    for (float& value : features) value = std::max(value, 0.0f);
  }
  const auto weights = random.values(out * in * volume),
             residual = random.values(output.size() * out);
  const auto bias = random.values(out), scale = random.values(out), shift = random.values(out);

  const Rows sources = rows_of(input);
  std::vector<float> normed(residual.size()), results(residual.size()), maxima(output.size() * in);
  std::vector<float> depthwise(maxima.size());  // With the first output channel's weights.
  for (const auto& [site, row] : rows_of(output)) {
    std::vector<float> sums(out);
    bool first = true;
    for (int64_t offset = 0; offset < volume; ++offset) {
      const auto read = across(geometry, site, offset, !geometry.transposed);
      if (!read || !sources.count(*read)) continue;
      const float* values = &features[sources.at(*read) * in];
      for (int64_t i = 0; i < in; ++i) {
        maxima[row * in + i] = first ? values[i] : std::max(maxima[row * in + i], values[i]);
        float& own = depthwise[row * in + i];
        own = std::fma(values[i], weights[i * volume + offset], own) + 0.0f;
        for (int64_t o = 0; o < out; ++o) {
          sums[o] = std::fma(values[i], weights[(o * in + i) * volume + offset], sums[o]);
        }
      }
      first = false;
    }
    for (int64_t o = 0, at = row * out; o < out; ++o, ++at) {
      normed[at] = std::fma(sums[o] + bias[o], scale[o], shift[o]);
      results[at] = std::max(0.0f, normed[at] + residual[at]);
    }
  }

  const KernelMap map = build_kernel_map(plain, input, output, geometry);
  Geometry opposite = geometry;
  opposite.transposed = !geometry.transposed;
  check_same_pairs(reverse_kernel_map(plain, build_kernel_map(plain, output, input, opposite)),
                   map);
  const Matrix matrix{features.data(), input.size(), in};
  for (const Kernels* kernels : kernel_sets) {
    Device device(*kernels, 1 + seed % 5);
    check_same_pairs(build_kernel_map(device, input, output, geometry), map);
    CHECK(same_bits(pool(device, matrix, map, Reduction::kMax).data(), maxima));
    const EpilogueRequest request{Matrix(bias.data(), 1, out),
                                  Matrix(scale.data(), 1, out),
                                  Matrix(shift.data(), 1, out),
                                  Matrix(residual.data(), output.size(), out),
                                  {ActivationKind::kRelu},
                                  {false, true, false},
                                  {}};
    const auto packed =
        pack_weights(device, {weights.data(), out, in * volume}, volume, Precision::kFp32);
    const Stages stages = convolve(device, matrix, map, packed, request);
    CHECK(same_bits(stages[1]->data(), normed));
    CHECK(same_bits(stages[3]->data(), results));
    const WeightLayout layout({out, in, volume}, {in * volume, volume, 1});
    const auto once = pack_fp32_weights(device, weights.data(), layout, {{matrix, &map}});
    CHECK(same_bits(convolve(device, matrix, map, once, request)[3]->data(), results));
    check_stored_otherwise(device, matrix, map, weights, out);
    const Stages channelwise =
        convolve_depthwise(device, matrix, map, {weights.data(), in, volume}, {});
    CHECK(same_bits(channelwise[3]->data(), depthwise));
  }
}

void test_regrouping(int seed) {
  Random random(seed);
  Device device(portable::kKernels, 2);
  const Sites sites = random_sites(device, random, seed * seed * 9, 0);
  const Sites other = random_sites(device, random, random.between(0, 50), -4);
  Rows both = rows_of(sites);
  both.merge(rows_of(other));
  const Rows united = rows_of(unite_sites(device, sites, other));
  CHECK(united.size() == both.size());
  for (const auto& [site, row] : united) CHECK(both.count(site));

  constexpr int64_t kDepth = 7;
  const auto features = random.values(sites.size());
  const Matrix matrix{features.data(), sites.size(), 1};
  const Pooled stacked = stack_columns(device, sites, matrix, kDepth);
  const Pooled summed = pool_columns(device, sites, matrix, Reduction::kSum);
  const Pooled samples = pool_samples(device, sites, matrix, Reduction::kMax);
  const Rows columns = rows_of(stacked.sites);
  std::vector<float> heights(columns.size() * kDepth), maxima(samples.sites.size(), -9);
  std::vector<double> sums(columns.size());
  for (const auto& [site, row] : rows_of(sites)) {
    const int64_t column = columns.at({site[0], 0, 0, site[2], site[3]});
    sums[column] += heights[column * kDepth + site[4]] = features[row];
    maxima.at(site[0]) = std::max(maxima.at(site[0]), features[row]);
  }
  CHECK(same_bits(stacked.features.data(), heights));
  CHECK(same_bits(summed.features.data(), {sums.begin(), sums.end()}));
  CHECK(same_bits(samples.features.data(), maxima));
  const auto joined = concatenate(device, {matrix, matrix}).values;
  for (int64_t i = 0; i < 2 * sites.size(); ++i) CHECK(joined[i] == features[i / 2]);
}

// A hash of exp's results, which must be the same on every processor and with every compiler.
uint32_t hash_of_pointwise_layers(const Kernels& kernels) {
  Random random(0);
  Device device(kernels, 2);
  std::vector<float> features = random.values(300 * 19);
  for (float& value : features) value *= 55;
  const Matrix matrix{features.data(), 300, 19};
  EpilogueRequest sigmoid;
  sigmoid.activation.kind = ActivationKind::kSigmoid;
  const Matrix results[] = {apply_epilogue(device, matrix, sigmoid), softmax(device, matrix),
                            round_values(device, matrix, Precision::kFp16),
                            round_values(device, matrix, Precision::kBf16)};
  uint32_t hash = 0;
  for (size_t i = 0; i < features.size(); ++i) {
    for (const Matrix& result : results) hash = hash * 31 + to_bits(result.values[i]);
  }
  return hash;
}

// The same for the layers that use exp or a square root, with their gradients.
uint32_t hash_of_smooth_layers(const Kernels& kernels) {
  Random random(1);
  Device device(kernels, 2);
  std::vector<float> features = random.values(300 * 19);
  for (float& value : features) value *= 8;
  const auto slopes = random.values(features.size());
  const Matrix matrix{features.data(), 300, 19}, gradient{slopes.data(), 300, 19};
  const Matrix weight = slice_rows(device, gradient, 0, 1),
               bias = slice_rows(device, gradient, 1, 1);
  std::vector<Matrix> results{layer_norm(device, matrix, weight, bias, 1e-5),
                              layer_norm_gradient(device, matrix, weight, gradient, 1e-5).first};
  for (const ActivationKind kind : {ActivationKind::kGelu, ActivationKind::kSilu}) {
    EpilogueRequest request;
    request.activation.kind = kind;
    results.push_back(apply_epilogue(device, matrix, request));
    results.push_back(activation_gradient(device, matrix, gradient, request.activation));
  }
  uint32_t hash = 0;
  for (const Matrix& result : results) {
    for (size_t i = 0; i < features.size(); ++i) hash = hash * 31 + to_bits(result.values[i]);
  }
  return hash;
}

}  // namespace

int main() {
  std::vector<const Kernels*> kernel_sets = available_kernels();
  kernel_sets.push_back(&wide::kKernels);
  for (int seed = 0; seed < 80; ++seed) test_windowed_layers(seed, kernel_sets);
  for (int seed = 0; seed < 12; ++seed) test_regrouping(seed);
  for (const Kernels* kernels : kernel_sets) {
    const uint32_t hash = hash_of_pointwise_layers(*kernels);
    std::printf("%s: %08x\n", kernels->name, hash);
    CHECK(hash == 0x151d00b1);
    CHECK(hash_of_smooth_layers(*kernels) == 0x2e505576);
  }
}
