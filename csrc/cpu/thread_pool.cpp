#include "cpu/thread_pool.hpp"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <ctime>
#include <exception>
#include <mutex>
#include <string>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "common/error.hpp"
#include "cpu/float_mode.hpp"
#include "cpu/fork.hpp"

namespace spcli::cpu {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough to span the Python code between two layers. Waking a thread costs about as much.
constexpr std::chrono::microseconds kSpinTime{300};

// A poll may wait some milliseconds for Python's lock, so it is kept rare.
constexpr std::chrono::milliseconds kPollInterval{200};

// A thread that joins this late was waiting for a core. OpenMP is then avoided for so long that
// such delays cost a few percent of the time.
constexpr Clock::duration kLateJoin = std::chrono::milliseconds{1};
constexpr Clock::duration kLongestDelay = std::chrono::milliseconds{20};
constexpr int kPausePerDelay = 30;

template <class Condition>
void spin_until(const Condition& condition) {
  const auto deadline = Clock::now() + kSpinTime;
  while (!condition() && Clock::now() < deadline) std::this_thread::yield();
}

struct Job;
thread_local Job* current_job = nullptr;
thread_local Clock::time_point next_poll;

// Each worker starts on its own range of tasks and then steals from the others. From layer to layer
// it therefore gets mostly the same rows, which are still in its cache.
struct Job {
  struct alignas(64) Stretch {
    std::atomic<int64_t> next;
    int64_t end;
  };

  Job(int64_t count, int workers, const ThreadPool::Task& each, ThreadPool::Poll callers_poll,
      const std::atomic<bool>& pool_cancelled)
      : stretches(workers), task(each), poll(callers_poll), cancelled(pool_cancelled) {
    for (int worker = 0; worker < workers; ++worker) {
      stretches[worker].next.store(count * worker / workers, std::memory_order_relaxed);
      stretches[worker].end = count * (worker + 1) / workers;
    }
  }

  void work(int worker) {
    const StrictFloatMode strict;
    guarded([&] {
      for (size_t turn = 0; turn < stretches.size(); ++turn) {
        auto& [next, end] = stretches[(worker + turn) % stretches.size()];
        for (int64_t index; next < end && (index = next++) < end;) {
          checkpoint();
          task(index, worker);
        }
      }
    });
  }

  // Keeps the first exception, which then stops the other workers at their checkpoints.
  template <class Work>
  void guarded(const Work& work) {
    Job* const outer = std::exchange(current_job, this);
    try {
      work();
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
    current_job = outer;
  }

  void checkpoint() const {
    if (failed || cancelled) throw Cancelled{};
    if (!poll || std::this_thread::get_id() != caller) return;
    const auto now = Clock::now();
    if (now < next_poll) return;
    next_poll = now + kPollInterval;
    poll();
  }

  std::vector<Stretch> stretches;
  const ThreadPool::Task& task;
  const ThreadPool::Poll poll;
  const std::atomic<bool>& cancelled;
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<bool> failed{false};
  std::exception_ptr failure{};
};

// OpenMP waits for every thread, even for one that a busy machine is slow to schedule. The Crew
// does not. Returns the time until which the Crew should be used instead.
Clock::time_point run_on_team(ThreadPool::Team team, Job& job) {
  struct Call {
    Job& job;
    const Clock::time_point start = Clock::now();
    std::atomic<int> joined{0};
    std::atomic<Clock::duration> delay{Clock::duration::zero()};  // That of the last to join.
  } call{job};
  const auto join = [](void* data) {
    Call& shared = *static_cast<Call*>(data);
    shared.delay = Clock::now() - shared.start;
    shared.job.work(std::this_thread::get_id() == shared.job.caller ? 0 : ++shared.joined);
  };
  team(join, &call, job.stretches.size(), 0);
  const Clock::duration delay = call.delay;
  return delay < kLateJoin ? call.start
                           : Clock::now() + kPausePerDelay * std::min(delay, kLongestDelay);
}

}  // namespace

class ThreadPool::Crew {
 public:
  explicit Crew(int threads) {
    try {
      for (int worker = 1; worker < threads; ++worker) {
        threads_.emplace_back([this, worker] { serve(worker); });
      }
    } catch (const std::system_error& error) {
      stop();
      throw InputError("cannot start " + std::to_string(threads) + " threads: " + error.what());
    }
  }
  ~Crew() { stop(); }

  void run(Job& job) {
    const std::lock_guard turn(turn_);
    post(&job);
    job.work(0);
    // Withdrawing the job means that a worker which never woke is not waited for.
    std::unique_lock lock(mutex_);
    job_ = nullptr;
    lock.unlock();
    spin_until([&] { return busy_ == 0; });
    lock.lock();
    while (!finished_.wait_for(lock, kPollInterval, [&] { return busy_ == 0; })) {
      lock.unlock();
      job.guarded([&] { job.checkpoint(); });
      lock.lock();
    }
  }

 private:
  void post(Job* job) {
    {
      const std::lock_guard lock(mutex_);
      job_ = job;
      stopping_ = job == nullptr;
      ++posts_;
    }
    posted_.notify_all();
  }

  void stop() {
    post(nullptr);
    for (std::thread& thread : threads_) thread.join();
  }

  void serve(int worker) {
    for (uint64_t seen = 0;;) {
      spin_until([&] { return posts_ != seen; });
      std::unique_lock lock(mutex_);
      posted_.wait(lock, [&] { return posts_ != seen; });
      seen = posts_;
      if (stopping_) return;
      Job* job = job_;
      if (job == nullptr) continue;
      ++busy_;
      lock.unlock();
      job->work(worker);
      lock.lock();
      if (--busy_ == 0) finished_.notify_one();
    }
  }

  std::mutex turn_;  // Callers on several threads take turns.
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable finished_;
  Job* job_ = nullptr;
  bool stopping_ = false;
  std::atomic<uint64_t> posts_{0};
  std::atomic<int> busy_{0};
  std::vector<std::thread> threads_;
};

ThreadPool::ThreadPool(int threads, Team team, Poll poll)
    : threads_(threads), team_(team), poll_(poll) {
  require(threads >= 1, "at least one thread is needed");
}

ThreadPool::~ThreadPool() {
  // A forked child lacks its parent's threads, so their Crew is leaked rather than joined.
  if (ForkSafeLock().forks() != crew_forks_) static_cast<void>(crew_.release());
}

ThreadPool::Crew& ThreadPool::crew() {
  const ForkSafeLock lock;
  if (lock.forks() != crew_forks_) static_cast<void>(crew_.release());
  crew_forks_ = lock.forks();
  if (!crew_) crew_ = std::make_unique<Crew>(threads_);
  return *crew_;
}

void ThreadPool::checkpoint() {
  if (current_job) current_job->checkpoint();
}

std::vector<ThreadPool::Region> ThreadPool::stop_recording() {
  return std::exchange(regions_, std::nullopt).value_or(std::vector<Region>());
}

void ThreadPool::run_recorded(int64_t count, const Task& task) {
  const auto now = [] {
    timespec spent;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &spent);
    return spent.tv_sec + spent.tv_nsec * 1e-9;
  };
  std::vector<double> durations(count);
  const double start = now();
  run_if(false, count, [&](int64_t index, int worker) {
    const double before = now();
    task(index, worker);
    durations[index] = now() - before;
  });
  regions_->emplace_back(start, now(), std::move(durations));
}

void ThreadPool::run_if(bool share, int64_t count, const Task& task) {
  // A signal handler may re-enter while its thread is running a job.
  const bool alone = !share || count <= 1 || current_job != nullptr;
  if (regions_ && !alone) return run_recorded(count, task);
  Job job(count, alone ? 1 : threads_, task, poll_, cancelled_);
  if (job.stretches.size() == 1) {
    job.work(0);
  } else if (team_ && Clock::now() >= avoid_team_until_.load()) {
    avoid_team_until_ = run_on_team(team_, job);
  } else {
    crew().run(job);
  }
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace spcli::cpu
