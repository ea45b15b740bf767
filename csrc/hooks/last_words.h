// gloo and NCCL end the process on some errors, by an exception on a thread of their own. This delays that end, so that
// the rank can still say which call it was in.
#pragma once

#include <Python.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <exception>

#include "../common/descriptors.h"

namespace shoal::last_words {

constexpr int kMostMs = 4000;

inline std::terminate_handler previous;
inline int doorbell = -1;
inline char what[1000];  // written once, before the doorbell rings
// The process that will answer the doorbell, or 0. Python writes it; storing the id publishes `doorbell` to `delay`.
inline std::atomic<pid_t> listener = 0;
inline std::atomic_flag rung;  // set by the first thread that terminates, which alone writes `what`

[[noreturn]] inline void delay() {
  if (listener == getpid() && std::current_exception() && !PyGILState_Check()) {
    try {
      if (!rung.test_and_set()) throw;
    } catch (const std::exception& error) {
      std::strncpy(what, error.what(), sizeof what - 1);
    } catch (...) {
      std::strcpy(what, "an unknown exception");
    }
    eventfd_write(doorbell, 1);
    for (int ms = 0; ms < kMostMs && listener; ++ms) usleep(1000);
  }
  previous();
  std::abort();
}

// Returns a descriptor that becomes readable when the process is about to abort.
inline int listen() {
  if (!previous) previous = std::set_terminate(delay);
  doorbell = open_descriptor([] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
  listener = getpid();
  return doorbell;
}

}  // namespace shoal::last_words
