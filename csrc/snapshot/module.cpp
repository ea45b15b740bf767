// Copies that bypass the cache: into the staging buffer of an async save, and from a file's bfloat16 into float32.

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

// A bfloat16 is the upper half of a float32.
void widen_non_temporal(std::uint32_t* to, const std::uint16_t* from, std::size_t count) {
  std::size_t at = 0;
#if defined(__x86_64__)
  for (; at < count && reinterpret_cast<std::uintptr_t>(to + at) % sizeof(__m128i) != 0; ++at) {
    to[at] = std::uint32_t{from[at]} << 16;
  }
  for (; at + 8 <= count; at += 8) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at));
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + at), _mm_unpacklo_epi16(_mm_setzero_si128(), halves));
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + at + 4), _mm_unpackhi_epi16(_mm_setzero_si128(), halves));
  }
  _mm_sfence();
#endif
  for (; at < count; ++at) to[at] = std::uint32_t{from[at]} << 16;
}

}  // namespace

NB_MODULE(snapshot, module) {
  module.def(
      "copy",
      [](std::uintptr_t to, std::uintptr_t from, std::size_t bytes) {
        copy_non_temporal(reinterpret_cast<char*>(to), reinterpret_cast<const char*>(from), bytes);
      },
      nanobind::call_guard<shoal::WithoutGil>());
  module.def(
      "widen_bfloat16",
      [](std::uintptr_t to, std::uintptr_t from, std::size_t count) {
        widen_non_temporal(reinterpret_cast<std::uint32_t*>(to), reinterpret_cast<const std::uint16_t*>(from), count);
      },
      nanobind::call_guard<shoal::WithoutGil>());
}
