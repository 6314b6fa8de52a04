#include "cpu/memory.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <new>

#include "cpu/fork.hpp"

namespace spcli::cpu {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kGranule = size_t{64} << 10;
#ifdef SPCLI_EXACT_ALLOCATIONS  // Sanitizers must see the true end of every buffer.
constexpr size_t kSmallestPooled = SIZE_MAX;
#else
constexpr size_t kSmallestPooled = kGranule;
#endif

size_t round_up(size_t value, size_t step) { return (value + step - 1) / step * step; }

void* map_pages(size_t bytes) {
  const size_t slack = bytes >= kHugePage ? kHugePage : 0;
  void* mapped =
      mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  if (slack == 0) return mapped;
  // Only an aligned range can be backed by huge pages.
  const auto address = reinterpret_cast<uintptr_t>(mapped);
  const size_t lead = round_up(address, kHugePage) - address;
  char* start = static_cast<char*>(mapped) + lead;
  if (lead > 0) munmap(mapped, lead);
  munmap(start + bytes, slack - lead);
#ifdef MADV_HUGEPAGE
  madvise(start, bytes, MADV_HUGEPAGE);
#endif
  return start;
}

}  // namespace

MemoryPool::~MemoryPool() {
  for (const Block& block : idle_) munmap(block.data, block.bytes);
}

std::shared_ptr<void> MemoryPool::allocate(size_t bytes) {
  if (bytes < kSmallestPooled) {
    void* data = nullptr;
    if (posix_memalign(&data, 64, std::max<size_t>(bytes, 1)) != 0) throw std::bad_alloc();
    return {data, std::free};
  }
  const Block block = take(round_up(bytes, bytes >= kHugePage / 2 ? kHugePage : kGranule));
  return {block.data, [block, weak = weak_from_this()](void*) {
            if (const auto pool = weak.lock()) {
              pool->give_back(block);
            } else {
              munmap(block.data, block.bytes);
            }
          }};
}

MemoryPool::Block MemoryPool::take(size_t bytes) {
  const ForkSafeLock lock;
  const size_t largest = bytes + (bytes < limit_ / 64 ? bytes : bytes / 4);
  auto best = idle_.end();
  for (auto it = idle_.begin(); it != idle_.end(); ++it) {
    const bool fits = it->bytes >= bytes && it->bytes <= largest;
    if (fits && (best == idle_.end() || it->bytes <= best->bytes)) best = it;
  }
  Block block;
  if (best != idle_.end()) {
    block = *best;
    idle_.erase(best);
    idle_bytes_ -= block.bytes;
  } else {
    release_idle(bytes, std::min(limit_, 2 * std::max(peak_bytes_, used_bytes_ + bytes)));
    block = {map_pages(bytes), bytes};
  }
  used_bytes_ += block.bytes;
  peak_bytes_ = std::max(peak_bytes_, used_bytes_);
  return block;
}

void MemoryPool::give_back(Block block) {
  const ForkSafeLock lock;
  idle_.push_back(block);
  idle_bytes_ += block.bytes;
  used_bytes_ -= block.bytes;
  release_idle(0, limit_);
}

void MemoryPool::limit(size_t bytes) {
  const ForkSafeLock lock;
  limit_ = bytes;
  release_idle(0, limit_);
}

void MemoryPool::release_idle(size_t wanted, size_t allowed) {
  while (!idle_.empty() && used_bytes_ + idle_bytes_ + wanted > allowed) {
    munmap(idle_.front().data, idle_.front().bytes);
    idle_bytes_ -= idle_.front().bytes;
    idle_.erase(idle_.begin());
  }
}

}  // namespace spcli::cpu
