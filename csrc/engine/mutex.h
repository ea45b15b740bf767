#pragma once

#include <sched.h>

#include <atomic>
#include <mutex>

namespace shoal {

// A mutex whose holder can see that others want it. A thread that makes progress in a loop can then let them in.
class Mutex {
 public:
  void lock() {
    if (mutex_.try_lock()) return;
    contenders_.fetch_add(1, std::memory_order_relaxed);
    mutex_.lock();
    contenders_.fetch_sub(1, std::memory_order_relaxed);
  }
  void unlock() { mutex_.unlock(); }

  bool wanted() const { return contenders_.load(std::memory_order_relaxed) > 0; }
  void lock_after_waiters() {
    while (wanted()) sched_yield();
    lock();
  }

 private:
  std::mutex mutex_;
  // Counted up and down by threads that wait for the mutex, read by one that would let them in. It orders nothing.
  std::atomic<int> contenders_ = 0;
};

}  // namespace shoal
