#pragma once

#include <bit>
#include <cstdint>

namespace shoal {

// Adds a value to a hash. The result is the same in every process.
inline uint64_t mix(uint64_t hash, uint64_t value) { return std::rotl((hash ^ value) * 0x9e3779b97f4a7c15, 29); }

}  // namespace shoal
