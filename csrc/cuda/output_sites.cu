// Output sites come out in order without a sort. Through any one kernel offset, ascending inputs
// reach ascending outputs. Each output is claimed by the first offset that reaches it, in a bitmap
// of [offset][input row]. Its row is then the number of claims, over all offsets, to outputs before
// it.
#include "cuda/kernels/launch.cuh"
#include "cuda/kernels/reach.cuh"
#include "cuda/output_sites.hpp"
#include "cuda/sort.hpp"

namespace spcli::cuda {
namespace {

// With a large kernel and stride, the bitmap would be mostly empty, and a sort is quicker.
constexpr int64_t kMostOffsetsPerChoice = 32;

void claim_outputs(Device& device, const Reach reach, uint32_t* claims, uint32_t* counts) {
  for_each(device, reach.candidates(), [=] __device__(int64_t i) {
    const auto [key, output, row, offset] = reach.candidate(i);
    if (key == kNoKey || reach.is_reached_before(output, offset)) return;
    atomicOr(claims + offset * reach.words + row / 32, 1u << row % 32);
    atomicAdd(counts + offset * reach.words + row / 32, 1u);
  });
}

Sites sort_candidates(Device& device, const Reach reach, int axes) {
  const Buffer<Key> candidates(device, reach.candidates());
  const Key end = end_key(reach.to);
  Key* keys = candidates.data();
  for_each(device, candidates.size(), [=] __device__(int64_t i) {
    const Key key = reach.candidate(i).key;
    keys[i] = key == kNoKey ? end : key;
  });
  return unique_sites(device, reach.to, axes, candidates);
}

constexpr int kTeamLanes = 8;  // The lanes that share the kernel offsets of one output.

// `before` is the prefix sum of the claims in each word.
__global__ void place_outputs(Reach reach, int volume, const uint32_t* claims,
                              const uint32_t* before, int64_t count, Key* outputs) {
  const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t claim = thread / kTeamLanes < count ? thread / kTeamLanes : count - 1;
  const int64_t word = first_not_below(before, volume * reach.words, uint32_t(claim + 1)) - 1;
  uint32_t bits = claims[word];
  for (int64_t skipped = before[word]; skipped < claim; ++skipped) bits &= bits - 1;
  const int64_t own_row = word % reach.words * 32 + lowest_bit(bits);
  const Site output =
      reach.output(reach.from.unpack(reach.keys[own_row]), reach.axes.cell(word / reach.words));
  uint32_t place = 0;
  for (int offset = thread % kTeamLanes; offset < volume; offset += kTeamLanes) {
    const int64_t row = reach.inputs_before(output, reach.axes.cell(offset)),
                  first = offset * reach.words;
    const int64_t at = first + row / 32;
    place += before[at] - before[first] + __popc(claims[at] & ((1u << row % 32) - 1));
  }
  for (int distance = kTeamLanes / 2; distance > 0; distance /= 2) {
    place += __shfl_xor_sync(kWholeWarp, place, distance);
  }
  if (thread % kTeamLanes == 0 && thread / kTeamLanes < count) {
    outputs[place] = reach.output_key(output);
  }
}

}  // namespace

Sites output_sites(Device& device, const Sites& input, const Geometry& geometry,
                   const std::optional<Extent>& shape, int64_t limit) {
  require(geometry.offsets.empty(), "output sites are found for a whole window");
  const Box box = reached_box(input.layout.box(), geometry, shape);
  if (input.size() == 0 || box.empty()) return {KeyLayout(Box{}, input.axes), input.axes, {}};
  // Each kernel offset's last word has room for the row after the last.
  const Reach reach{Lookups<AxisReach>(geometry),
                    input.layout,
                    KeyLayout(box, input.axes),
                    input.keys.data(),
                    input.size(),
                    input.size() / 32 + 1};
  check_site_count(reach.candidates());
  if (geometry.volume() * input.size() > kMostOffsetsPerChoice * reach.candidates()) {
    const Sites sites = sort_candidates(device, reach, input.axes);
    check_site_limit(sites.size(), limit);
    return sites;
  }
  const int volume = geometry.volume();
  const int64_t words = volume * reach.words;
  const Buffer<uint32_t> scratch = zeros<uint32_t>(device, 2 * words + 1);
  uint32_t *claims = scratch.data(), *counts = claims + words;
  claim_outputs(device, reach, claims, counts);
  sum_before(device, Buffer<uint32_t>(counts, words + 1));
  const int64_t count = read_back(device, counts + words);
  check_site_limit(count, limit);
  const Sites sites{reach.to, input.axes, Buffer<Key>(device, count)};
  constexpr int kThreads = 256;
  launch(device, place_outputs, dim3(divide_up(count * kTeamLanes, kThreads)), kThreads, reach,
         volume, claims, counts, count, sites.keys.data());
  return sites;
}

}  // namespace spcli::cuda
