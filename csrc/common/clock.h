#pragma once

#include <chrono>
#include <cstdint>

namespace shoal {

// As Python's time.time_ns.
inline int64_t wall_clock_ns() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace shoal
