// A block's threads as fibers. EMULATOR_ORDER is forward, reverse or shuffled: the order of blocks,
// and of the threads that may go on. Each runs as far ahead as its barriers allow, so that a
// missing one shows. This file is built without sanitizers, which would object to the changes of
// stack.
#include <cuda_runtime.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <string>
#include <vector>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr unsigned kMostThreads = 1024;
constexpr size_t kStackBytes = 256 << 10;

enum class State { kReady, kAtBarrier, kAtExchange, kDone };

struct Copy {
  void* to;
  uint4 value;
  size_t group;
};

struct Fiber {
  void* jump[5];
  std::unique_ptr<char[]> stack;
  State state;
  unsigned exchanges;
  std::deque<Copy> copies;
  size_t groups;
};

Fiber fibers[kMostThreads];
void* scheduler[5];
const std::function<void()>* kernel;
// Two sets, since a lane may offer again before another has read the last offers.
emulator::Offers offers[kMostThreads / 32][2];
std::map<const void*, std::unique_ptr<void, decltype(&std::free)>> shared;

[[gnu::noinline]] void jump(void** to) { __builtin_longjmp(to, 1); }

// swapcontext would make a system call each time.
[[gnu::noinline]] void change(void** from, void** to) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

void wait(State state) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state;
  change(self.jump, scheduler);
}

void live() {
  for (;;) {
    (*kernel)();
    wait(State::kDone);
  }
}

[[gnu::noinline]] void resume(unsigned thread) {
  threadIdx = dim3(thread, 0);
  Fiber& fiber = fibers[thread];
  if (fiber.stack) return change(scheduler, fiber.jump);
  fiber.stack.reset(new char[kStackBytes]);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {};
  context.uc_stack.ss_sp = fiber.stack.get();
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, live, 0);
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

std::vector<unsigned> in_order(unsigned count) {
  static const std::string order = std::getenv("EMULATOR_ORDER") ?: "forward";
  static std::mt19937 generator;
  std::vector<unsigned> items(count);
  std::iota(items.begin(), items.end(), 0);
  if (order == "reverse") std::reverse(items.begin(), items.end());
  if (order == "shuffled") std::shuffle(items.begin(), items.end(), generator);
  return items;
}

bool all_in(State state, unsigned first, unsigned count) {
  return std::all_of(fibers + first, fibers + first + count,
                     [&](const Fiber& f) { return f.state == state; });
}

void release(unsigned first, unsigned count) {
  for (unsigned thread = first; thread < first + count; ++thread)
    fibers[thread].state = State::kReady;
}

void run_block(unsigned threads) {
  shared.clear();
  for (unsigned thread = 0; thread < threads; ++thread) {
    fibers[thread].exchanges = 0;
    fibers[thread].copies.clear();
  }
  do {
    release(0, threads);
    const std::vector<unsigned> lanes = in_order(32);
    for (const unsigned warp : in_order(threads / 32)) {
      do {
        release(32 * warp, 32);
        for (const unsigned lane : lanes) resume(32 * warp + lane);
      } while (all_in(State::kAtExchange, 32 * warp, 32));
    }
  } while (all_in(State::kAtBarrier, 0, threads));
  if (all_in(State::kDone, 0, threads)) return;
  std::fputs("emulator: only some threads reached a barrier or a warp's exchange\n", stderr);
  std::abort();
}

}  // namespace

cudaError_t emulator::run_grid(dim3 blocks, dim3 threads, const std::function<void()>& thread) {
  const bool fits = std::min({blocks.x, blocks.y, blocks.z}) > 0 &&
                    std::max(blocks.y, blocks.z) <= 65535 && threads.x <= kMostThreads;
  if (!fits || threads.x % 32 != 0 || threads.y != 1) return cudaErrorInvalidConfiguration;
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  gridDim = blocks;
  blockDim = threads;
  kernel = &thread;
  for (const unsigned block : in_order(blocks.x * blocks.y * blocks.z)) {
    blockIdx = dim3(block % blocks.x, block / blocks.x % blocks.y, block / blocks.x / blocks.y);
    run_block(threads.x);
  }
  return cudaSuccess;
}

void* emulator::shared_memory(const void* name, size_t bytes) {
  if (!shared.count(name))
    shared.try_emplace(name, std::memset(std::malloc(bytes), 0xff, bytes), &std::free);
  return shared.at(name).get();
}

const emulator::Offers& emulator::exchange(const void* offer, size_t bytes) {
  Offers& set = offers[threadIdx.x / 32][fibers[threadIdx.x].exchanges++ % 2];
  std::memcpy(set[threadIdx.x % 32], offer, bytes);
  wait(State::kAtExchange);
  return set;
}

void emulator::start_copy(void* to, const uint4& value) {
  Fiber& self = fibers[threadIdx.x];
  std::memset(to, 0xff, sizeof value);  // NaN, for whoever still reads it or reads it too soon.
  self.copies.push_back({to, value, self.groups});
}

void emulator::close_copies() { ++fibers[threadIdx.x].groups; }

void emulator::wait_for_copies(size_t pending) {
  Fiber& self = fibers[threadIdx.x];
  for (; !self.copies.empty() && self.copies[0].group + pending < self.groups;
       self.copies.pop_front()) {
    std::memcpy(self.copies[0].to, &self.copies[0].value, sizeof(uint4));
  }
}

void __syncthreads() { wait(State::kAtBarrier); }
