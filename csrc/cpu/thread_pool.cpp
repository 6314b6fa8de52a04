#include "cpu/thread_pool.hpp"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#include "common/error.hpp"
#include "cpu/float_mode.hpp"
#include "cpu/fork.hpp"

namespace spcli::cpu {
namespace {

// Long enough to span the Python between two layers, since waking a sleeper costs about as much.
constexpr std::chrono::microseconds kSpinTime{300};

template <class Condition>
void spin_until(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!condition() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

// Each worker starts on its own stretch of the tasks and then helps the others. So from layer to
// layer it meets much the same rows, in its own cache.
struct Job {
  struct alignas(64) Stretch {
    std::atomic<int64_t> next;
    int64_t end;
  };

  Job(int64_t count, int workers, const ThreadPool::Task& each) : stretches(workers), task(each) {
    for (int worker = 0; worker < workers; ++worker) {
      stretches[worker].next.store(count * worker / workers, std::memory_order_relaxed);
      stretches[worker].end = count * (worker + 1) / workers;
    }
  }

  void work(int worker) {
    const StrictFloatMode strict;
    try {
      for (size_t turn = 0; turn < stretches.size(); ++turn) {
        auto& [next, end] = stretches[(worker + turn) % stretches.size()];
        for (int64_t index; !failed && next < end && (index = next++) < end;) task(index, worker);
      }
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  }

  std::vector<Stretch> stretches;
  const ThreadPool::Task& task;
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<int> joined{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure{};
};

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
    finished_.wait(lock, [&] { return busy_ == 0; });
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

ThreadPool::ThreadPool(int threads, Team team) : threads_(threads), team_(team) {
  require(threads >= 1, "at least one thread is needed");
}

ThreadPool::~ThreadPool() {
  // A parent's threads do not exist in its child, so their crew can only be abandoned.
  if (ForkSafeLock().forks() != crew_forks_) static_cast<void>(crew_.release());
}

ThreadPool::Crew& ThreadPool::crew() {
  const ForkSafeLock lock;
  if (lock.forks() != crew_forks_) static_cast<void>(crew_.release());
  crew_forks_ = lock.forks();
  if (!crew_) crew_ = std::make_unique<Crew>(threads_);
  return *crew_;
}

void ThreadPool::run(int64_t count, const Task& task) {
  Job job(count, count <= 1 ? 1 : threads_, task);
  if (job.stretches.size() == 1) {
    job.work(0);
  } else if (team_) {
    const auto join = [](void* data) {
      Job& shared = *static_cast<Job*>(data);
      shared.work(std::this_thread::get_id() == shared.caller ? 0 : ++shared.joined);
    };
    team_(join, &job, threads_, 0);
  } else {
    crew().run(job);
  }
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace spcli::cpu
