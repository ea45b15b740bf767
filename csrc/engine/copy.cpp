#include "copy.h"

#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace shoal {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kUncachedFromBytes = 12 << 20;
constexpr size_t kLineBytes = 64;
constexpr size_t kPrefetchBytes = 1024;

// A message this large would push everything else out of the cache, the slots too. Non-temporal stores bypass it.
[[gnu::target("avx512f")]] void copy_uncached(std::byte* to, const std::byte* from, size_t bytes) {
  size_t at = -reinterpret_cast<uintptr_t>(to) % kLineBytes;
  std::memcpy(to, from, at);
  for (; at + kLineBytes <= bytes; at += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + at + kPrefetchBytes));
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to + at), _mm512_loadu_si512(from + at));
  }
  _mm_sfence();  // these stores are unordered, and another thread may read the tensor next
  std::memcpy(to + at, from + at, bytes - at);
}
#endif

}  // namespace

void copy_part(std::byte* to, const std::byte* from, size_t bytes, [[maybe_unused]] uint64_t total) {
  if (to == from || !bytes) return;
#if defined(__x86_64__)
  if (total >= kUncachedFromBytes && bytes >= kLineBytes && __builtin_cpu_supports("avx512f"))
    return copy_uncached(to, from, bytes);
#endif
  std::memcpy(to, from, bytes);
}

}  // namespace shoal
