// For LD_PRELOAD. Makes `new` and `aligned_alloc`, which the engine uses and Python does not, fail on demand.
#include <malloc.h>

#include <atomic>
#include <cstdlib>
#include <new>

namespace {

std::atomic<long> to_allow, to_fail, failed;

bool fails() {
  if (to_fail <= 0 || to_allow-- > 0 || to_fail-- <= 0) return false;
  ++failed;
  return true;
}

}  // namespace

// Allows `after` more allocations, and fails the next `count`. Returns how many failed since the last call.
extern "C" long fail_allocations(long after, long count) {
  to_fail = 0;
  to_allow = after;
  const long before = failed.exchange(0);
  to_fail = count;
  return before;
}

extern "C" void* aligned_alloc(size_t alignment, size_t size) { return fails() ? nullptr : memalign(alignment, size); }

void* operator new(size_t size) {
  if (void* memory = fails() ? nullptr : std::malloc(size)) return memory;
  throw std::bad_alloc();
}
