// Element-wise reductions.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

namespace shoal {

// target = ((sources[0] op sources[1]) op ...) / divisor, over `bytes` of each. The target may be one of the
// sources. 16-bit floats are accumulated in float32 and rounded once. Only floats can be divided.
struct Reduction {
  std::byte* target;
  std::span<const std::byte* const> sources;
  size_t bytes;
  int divisor;
  // If set, `refill_target` is one of the sources, and is overwritten from `refill_source` as it is read.
  std::byte* refill_target = nullptr;
  const std::byte* refill_source = nullptr;
};
using Kernel = void (*)(const Reduction&);

// The vector paths that this CPU can run, best first. All give the same bits.
std::vector<std::string_view> vector_paths();

// `dtype` is torch's name for it, and `op` one of sum, product, min, max, band, bor and bxor.
// Throws std::invalid_argument if there is no such kernel.
Kernel find_kernel(std::string_view dtype, std::string_view op, std::string_view vector_path);

}  // namespace shoal
