// Copies tensors into the staging buffer of an async save, while training waits.

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include "../common/gil.h"

namespace {

// A state dict is far larger than the cache, but memcpy sees one tensor at a time and so uses ordinary stores, which
// first read each cache line that they overwrite. Non-temporal stores do not.
void copy_non_temporal(char* to, const char* from, std::size_t bytes) {
#if defined(__x86_64__)
  constexpr std::size_t kLineBytes = 64;
  constexpr std::size_t kPageBytes = 4096;
  constexpr std::size_t kBlockBytes = 4 * kPageBytes;  // the hardware prefetches in each page separately
  if (reinterpret_cast<std::uintptr_t>(to) % kLineBytes == 0) {
    for (; bytes >= kBlockBytes; bytes -= kBlockBytes, to += kBlockBytes, from += kBlockBytes) {
      for (std::size_t line = 0; line < kPageBytes; line += kLineBytes) {
        for (std::size_t at = line; at < kBlockBytes; at += kPageBytes) {
          __builtin_prefetch(from + at + 4 * kLineBytes);
          for (std::size_t part = at; part < at + kLineBytes; part += sizeof(__m128i)) {
            const __m128i value = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + part));
            _mm_stream_si128(reinterpret_cast<__m128i*>(to + part), value);
          }
        }
      }
    }
    _mm_sfence();  // non-temporal stores are unordered, and another thread reads the snapshot next
  }
#endif
  std::memcpy(to, from, bytes);
}

}  // namespace

NB_MODULE(snapshot, module) {
  module.def(
      "copy",
      [](std::uintptr_t to, std::uintptr_t from, std::size_t bytes) {
        copy_non_temporal(reinterpret_cast<char*>(to), reinterpret_cast<const char*>(from), bytes);
      },
      nanobind::call_guard<shoal::WithoutGil>());
}
