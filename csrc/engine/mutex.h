#pragma once

#include <sched.h>

#include <atomic>
#include <mutex>

namespace shoal {

inline void relax_cpu() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// A mutex whose holder can see that others want it. A thread that makes progress in a loop can then let them in.
class Mutex {
 public:
  void lock() {
    if (mutex_.try_lock()) return;
    contenders_.fetch_add(1, std::memory_order_relaxed);
    mutex_.lock();
    contenders_.fetch_sub(1, std::memory_order_relaxed);
  }
  // Tries for as long as a holder that spins needs to notice.
  bool try_lock_briefly() {
    if (mutex_.try_lock()) return true;
    contenders_.fetch_add(1, std::memory_order_relaxed);
    bool locked = false;
    for (int tries = 0; tries < kBriefTries && !(locked = mutex_.try_lock()); ++tries) relax_cpu();
    contenders_.fetch_sub(1, std::memory_order_relaxed);
    return locked;
  }
  void unlock() { mutex_.unlock(); }

  bool wanted() const { return contenders_.load(std::memory_order_relaxed) > 0; }
  void lock_after_waiters() {
    while (wanted()) sched_yield();
    lock();
  }

 private:
  static constexpr int kBriefTries = 100;

  std::mutex mutex_;
  // Counted up and down by threads that wait for the mutex, read by one that would let them in. It orders nothing.
  std::atomic<int> contenders_ = 0;
};

}  // namespace shoal
