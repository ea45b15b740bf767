#include "descriptors.h"

#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <unordered_set>

namespace shoal::store {
namespace {

std::mutex mutex;
// Never destroyed: a server's thread may run while the process exits.
std::unordered_set<int>& descriptors = *new std::unordered_set<int>;

void close_all_in_child() {
  for (int descriptor : descriptors) close(descriptor);
  descriptors.clear();
  mutex.unlock();
}

[[maybe_unused]] const int registered =
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, close_all_in_child);

}  // namespace

int open_descriptor(const std::function<int()>& open) {
  std::lock_guard lock(mutex);
  int descriptor = open();
  if (descriptor >= 0) descriptors.insert(descriptor);
  return descriptor;
}

void close_descriptor(int& descriptor) {
  std::lock_guard lock(mutex);
  if (descriptors.erase(descriptor)) close(descriptor);
  descriptor = -1;
}

}  // namespace shoal::store
