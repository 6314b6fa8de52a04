#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

namespace spcli::cpu {

// Thrown by the calls of a pool that has been cancelled.
struct Cancelled {};

// Threads of our own rather than OpenMP's, so that torch's settings and fork() cannot reach them.
class ThreadPool {
 public:
  // `worker` is below size(), and no two tasks of one call have the same one at the same time.
  using Task = std::function<void(int64_t index, int worker)>;

  // OpenMP's GOMP_parallel. Between torch's own operations its threads spin, and would compete
  // with ours, so training borrows them instead, unless the machine is busy.
  using Team = void (*)(void (*work)(void*), void* data, unsigned threads, unsigned flags);

  // A callback that the calling thread runs five times a second. If it throws, the job does too.
  using Poll = void (*)();

  explicit ThreadPool(int threads, Team team = nullptr, Poll poll = nullptr);
  ~ThreadPool();

  int size() const { return threads_; }

  // Runs tasks 0 to count - 1, the caller among the workers, and rethrows the first exception.
  void run(int64_t count, const Task& task) { run_if(true, count, task); }

  // As run(), but the caller works alone unless the work is worth sharing.
  void run_if(bool share, int64_t count, const Task& task);

  // Long tasks call this periodically. It throws if the job has failed or been cancelled.
  static void checkpoint();

  // Ends the running calls, and every later one. Any thread may call it.
  void cancel() { cancelled_ = true; }

  // One call that threads would share: its start, its end, and how long each of its tasks took. All
  // are seconds of the calling thread's CPU time.
  using Region = std::tuple<double, double, std::vector<double>>;

  // While recording, the caller runs every task itself, but work is still cut up for size()
  // threads. That predicts how a run scales on more cores than there are. Only one thread may use
  // the pool.
  void start_recording() { regions_.emplace(); }
  std::vector<Region> stop_recording();

  // Calls body(begin, end, worker) on ranges of `grain` items.
  template <class Body>
  void run_ranges(int64_t items, int64_t grain, const Body& body) {
    run((items + grain - 1) / grain, [&](int64_t index, int worker) {
      body(index * grain, std::min(items, (index + 1) * grain), worker);
    });
  }

 private:
  class Crew;
  Crew& crew();
  void run_recorded(int64_t count, const Task& task);

  int threads_;
  Team team_;
  std::atomic<std::chrono::steady_clock::time_point> avoid_team_until_{{}};
  Poll poll_;
  std::atomic<bool> cancelled_{false};
  std::unique_ptr<Crew> crew_;  // Started on first use, and again after a fork.
  uint64_t crew_forks_ = 0;
  std::optional<std::vector<Region>> regions_;
};

}  // namespace spcli::cpu
