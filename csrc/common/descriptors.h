// File descriptors that a forked child closes at once. Otherwise its copies would keep peers from seeing the parent
// die, and keep the parent's ports bound.
#pragma once

#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <unordered_set>

namespace shoal {

struct Descriptors {
  std::mutex mutex;  // held across fork, so that the child finds `open` consistent
  std::unordered_set<int> open;
};

// Each module has its own. Never destroyed: threads may outlive static destructors.
inline Descriptors& descriptors = *[] {
  pthread_atfork([] { descriptors.mutex.lock(); }, [] { descriptors.mutex.unlock(); },
                 [] {
                   for (int descriptor : descriptors.open) ::close(descriptor);
                   descriptors.open.clear();
                   descriptors.mutex.unlock();
                 });
  return new Descriptors;
}();

// Calls `open` while no fork can happen, and returns its result with its errno.
template <typename Open>
int open_descriptor(Open&& open) {
  std::lock_guard lock(descriptors.mutex);
  int descriptor = open();
  try {
    if (descriptor >= 0) descriptors.open.insert(descriptor);
  } catch (const std::bad_alloc&) {
    ::close(descriptor);
    throw;
  }
  return descriptor;
}

// Sets `descriptor` to -1, and does nothing if it already is.
inline void close_descriptor(int& descriptor) {
  std::lock_guard lock(descriptors.mutex);
  if (descriptors.open.erase(descriptor)) ::close(descriptor);
  descriptor = -1;
}

}  // namespace shoal
