// The two parts of the core that read untrusted values: the voxelizer and the LZF decoder.
#include <cmath>
#include <map>

#include "common/lzf.hpp"
#include "cpu/voxelize.hpp"
#include "support.hpp"

using namespace spcli;
using namespace spcli::cpu;

namespace {

void test_voxelize(int seed) {
  Random random(seed);
  Device device(portable::kKernels, 1 + seed % 3);
  const int64_t count = seed % 4 == 3 ? 40'000 : seed * 20;
  VoxelGrid grid;
  grid.size = {0.25, 0.5, 0.125};
  grid.low = {-1, -1.5, -2};
  grid.reduction = Reduction::kSum;
  if (random.coin()) grid.cells = {9, 5, 30};
  if (random.coin()) grid.max_points = 2;
  if (random.coin()) grid.max_voxels = 150;

  std::vector<float> xyz = random.values(3 * count);
  const float odd[] = {NAN, INFINITY, -3e38f, 1e12f};
  for (int i = 0; i < count / 50; ++i)
    xyz[random.between(0, 3 * count - 1)] = odd[i % (grid.cells ? 4 : 2)];
  std::vector<char> unaligned(1);
  unaligned.insert(unaligned.end(), reinterpret_cast<char*>(xyz.data()),
                   reinterpret_cast<char*>(xyz.data() + xyz.size()));
  Points points{count, {}, {}, nullptr};
  for (int axis = 0; axis < grid.axes; ++axis) {
    points.position.push_back({unaligned.data() + (count ? 1 + 4 * axis : 0), 12, false});
  }
  points.features = {points.position[1]};
  const Voxels found = voxelize(device, points, grid);

  std::map<Site, std::vector<float>> expected;
  int64_t kept = 0;
  for (int64_t point = 0; point < count; ++point) {
    Site site{};
    bool keep = true;
    for (int axis = 0; axis < grid.axes; ++axis) {
      const double cell = std::floor((xyz[3 * point + axis] - grid.low[axis]) / grid.size[axis]);
      keep &= std::isfinite(cell) && (!grid.cells || (cell >= 0 && cell < (*grid.cells)[axis]));
      if (keep) site[kColumns - grid.axes + axis] = cell;
    }
    keep = keep && (expected.count(site) || int64_t(expected.size()) < grid.max_voxels) &&
           int64_t(expected[site].size()) < grid.max_points;
    const int32_t row = found.point_voxel[point];
    CHECK(keep ? row >= 0 && found.sites.site(row) == site : row == -1);
    if (keep) expected[site].push_back(xyz[3 * point + 1]);
    kept += keep;
  }
  CHECK(found.counts.kept == kept && found.sites.size() == int64_t(expected.size()));
  int64_t row = 0;
  for (const auto& [site, values] : expected) {
    double sum = 0;
    for (const float value : values) sum += value;
    CHECK(found.sites.site(row) == site && found.features.values[row++] == static_cast<float>(sum));
  }
}

void test_lzf() {
  // Two literals, then six bytes from two back, which overlap their own copy.
  const std::vector<uint8_t> stream{1, 'a', 'b', 4 << 5, 1};
  std::string text(8, ' ');
  CHECK(expand_lzf(stream.data(), stream.size(), reinterpret_cast<uint8_t*>(text.data()), 8));
  CHECK(text == "abababab");
  Random random(0);
  for (int round = 0; round < 20'000; ++round) {
    std::vector<uint8_t> damaged = stream, output(random.between(1, 40));
    damaged.resize(random.between(1, 8));
    damaged[random.between(0, damaged.size() - 1)] = random.between(0, 255);
    if (expand_lzf(damaged.data(), damaged.size(), output.data(), output.size())) {
      CHECK(damaged[0] < 32 && output[0] == damaged[1]);
    }
  }
}

}  // namespace

int main() {
  for (int seed = 0; seed < 32; ++seed) test_voxelize(seed);
  test_lzf();
}
