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

struct Job {
  int64_t count;
  const ThreadPool::Task& task;
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure{};

  void work(int worker) {
    const StrictFloatMode strict;
    try {
      for (int64_t index; (index = next++) < count;) task(index, worker);
    } catch (...) {
      next = count;
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  }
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

ThreadPool::ThreadPool(int threads) : threads_(threads) {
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
  Job job{count, task};
  if (threads_ == 1 || count <= 1) {
    job.work(0);
  } else {
    crew().run(job);
  }
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace spcli::cpu
