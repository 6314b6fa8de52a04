#pragma once

#include <pthread.h>

#include <cstdint>
#include <mutex>

namespace spcli::cpu {

// A process-wide lock for short bookkeeping. fork() waits for it, so a child never inherits it
// locked by a thread that the child does not have.
class ForkSafeLock {
 public:
  ForkSafeLock() {
    [[maybe_unused]] static const int registered =
        pthread_atfork([] { mutex_.lock(); }, [] { mutex_.unlock(); },
                       [] {
                         ++forks_;
                         mutex_.unlock();
                       });
    mutex_.lock();
  }
  ~ForkSafeLock() { mutex_.unlock(); }
  ForkSafeLock(const ForkSafeLock&) = delete;
  ForkSafeLock& operator=(const ForkSafeLock&) = delete;

  // Counts the forks that led to this process, so that a child can detect one.
  uint64_t forks() const { return forks_; }

 private:
  static inline std::mutex mutex_;
  static inline uint64_t forks_ = 0;
};

}  // namespace spcli::cpu
