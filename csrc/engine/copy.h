// Copies of a payload into its destination.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shoal {

// Copies a part of a message of `total` bytes. Does nothing if it is there already.
void copy_part(std::byte* to, const std::byte* from, size_t bytes, uint64_t total);

}  // namespace shoal
