// Kernels are plain loops, which the compiler vectorises once for each vector path (instruction set).
#include "kernels.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#if defined(__clang__)
#define INDEPENDENT_ITERATIONS _Pragma("clang loop vectorize(assume_safety)")
#else
#pragma GCC optimize("no-trapping-math")  // lets a select between floats become a blend
#define INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif
#define INLINE [[gnu::always_inline]] inline

namespace shoal {
namespace {

constexpr size_t kTileBytes = 256;  // what is reduced at a time
constexpr size_t kPrefetchBytes = 1024;

using Vector [[gnu::vector_size(32), gnu::aligned(1), gnu::may_alias]] = char;

INLINE float as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
INLINE uint32_t as_bits(float value) { return __builtin_bit_cast(uint32_t, value); }

// A format says how elements are stored, and in what type they are accumulated.
template <typename T>
struct Plain {
  using Stored = T;
  using Wide = T;
  INLINE static T load(T value) { return value; }
  INLINE static T store(T value) { return value; }
};

struct BFloat16 {
  using Stored = uint16_t;
  using Wide = float;
  INLINE static float load(uint16_t value) { return as_float(uint32_t{value} << 16); }
  // Rounds to nearest, ties to even. A NaN here came from a bfloat16 or from the hardware, so its low bits are zero
  // and the rounding cannot carry it into another value.
  INLINE static uint32_t round(float value) { return as_bits(value) + 0x7fff + (as_bits(value) >> 16 & 1); }
  INLINE static uint16_t store(float value) { return static_cast<uint16_t>(round(value) >> 16); }
};

struct Float16 {
  using Stored = uint16_t;
  using Wide = float;
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  INLINE static float load(uint16_t value) {
    const int32_t magnitude = value & 0x7fff;
    const uint32_t shifted = static_cast<uint32_t>(magnitude) << 13;
    const uint32_t subnormal = as_bits(static_cast<float>(magnitude) * 0x1p-24f);
    const uint32_t other = shifted + (magnitude >= 0x7c00 ? 2 * kRebias : kRebias);
    return as_float((magnitude < 0x400 ? subnormal : other) | (value & 0x8000u) << 16);
  }

  INLINE static uint16_t store(float value) {
    const uint32_t magnitude = as_bits(value) & 0x7fffffff;
    // Floats next to 0.5 are spaced like float16's subnormals, so the addition does the rounding.
    const uint32_t subnormal = as_bits(as_float(magnitude) + 0.5f) - as_bits(0.5f);
    const uint32_t normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const uint32_t beyond = magnitude > 0x7f800000 ? 0x7e00 | (magnitude >> 13 & 0x3ff) : 0x7c00;
    const uint32_t within = magnitude < as_bits(0x1p-14f) ? subnormal : normal;
    return static_cast<uint16_t>((magnitude >= as_bits(65536.f) ? beyond : within) | (as_bits(value) >> 16 & 0x8000));
  }
};

#if defined(__x86_64__)
// The same conversions by the CPU, a tile at a time. The compiler does not find these instructions itself.
struct NativeFloat16 : Float16 {
  static constexpr size_t kCount = kTileBytes / sizeof(Stored);

  [[gnu::target("f16c")]] static void load_tile(float* wide, const std::byte* stored) {
    for (size_t i = 0; i < kCount; i += 8)
      _mm256_store_ps(wide + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(stored + 2 * i))));
  }
  [[gnu::target("f16c")]] static void store_tile(std::byte* stored, const float* wide) {
    for (size_t i = 0; i < kCount; i += 8) {
      const __m128i rounded = _mm256_cvtps_ph(_mm256_load_ps(wide + i), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(stored + 2 * i), rounded);
    }
  }
};
#endif

template <typename T>
struct Complex {
  T real, imag;
  INLINE Complex operator*(Complex b) const { return {real * b.real - imag * b.imag, real * b.imag + imag * b.real}; }
};

#define OPERATOR(Name, expression)                                   \
  struct Name {                                                      \
    template <typename T>                                            \
    INLINE static T apply(T a, T b) { return static_cast<T>(expression); } \
  }
OPERATOR(Sum, a + b);
OPERATOR(Product, a * b);
OPERATOR(WrappingProduct, 1u * a * b);  // 1u, or narrow types would be promoted to int, which must not overflow
OPERATOR(Min, ((a != a) | (a < b)) ? a : b);  // a NaN wins, as in torch
OPERATOR(Max, ((a != a) | (a > b)) ? a : b);
OPERATOR(And, a & b);
OPERATOR(Or, a | b);
OPERATOR(Xor, a ^ b);

// The hardware's own prefetch stops at each page's end, and a source lies in another core's cache or in memory.
INLINE void prefetch(const void* tile) {
  for (size_t line = 0; line < kTileBytes; line += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(tile) + kPrefetchBytes + line));
}

template <typename Op, typename Wide>
INLINE void divide(Wide* tile, size_t count, int divisor) {
  if constexpr (std::is_floating_point_v<Wide> && std::is_same_v<Op, Sum>) {
    if (divisor != 1)
      for (size_t i = 0; i < count; ++i) tile[i] /= static_cast<Wide>(divisor);
  }
}

// Any reduction of up to one tile. The three functions after it are quicker ways to the same bits.
template <typename Format, typename Op>
INLINE void reduce_any(const Reduction& r, size_t start, size_t bytes) {
  using Stored = typename Format::Stored;
  const size_t count = bytes / sizeof(Stored);
  alignas(64) typename Format::Wide tile[kTileBytes / sizeof(Stored)];
  const auto* first = reinterpret_cast<const Stored*>(r.sources[0] + start);
  for (size_t i = 0; i < count; ++i) tile[i] = Format::load(first[i]);
  for (const std::byte* source : r.sources.subspan(1)) {
    const auto* next = reinterpret_cast<const Stored*>(source + start);
    for (size_t i = 0; i < count; ++i) tile[i] = Op::apply(tile[i], Format::load(next[i]));
  }
  divide<Op>(tile, count, r.divisor);
  auto* out = reinterpret_cast<Stored*>(r.target + start);
  for (size_t i = 0; i < count; ++i) out[i] = Format::store(tile[i]);
}

template <typename Format, typename Op>
INLINE void reduce_two(const Reduction& r, size_t start) {
  using Stored = typename Format::Stored;
  auto* out = reinterpret_cast<Stored*>(r.target + start);
  const auto* a = reinterpret_cast<const Stored*>(r.sources[0] + start);
  const auto* b = reinterpret_cast<const Stored*>(r.sources[1] + start);
  INDEPENDENT_ITERATIONS
  for (size_t i = 0; i < kTileBytes / sizeof(Stored); ++i)
    out[i] = Format::store(Op::apply(Format::load(a[i]), Format::load(b[i])));
}

// Two elements to a word: widening them one by one takes shuffles, which cost more than all the rest.
template <typename Op>
INLINE void reduce_two_bfloat16(const Reduction& r, size_t start) {
  using Pair [[gnu::aligned(2), gnu::may_alias]] = uint32_t;
  Pair* out = reinterpret_cast<Pair*>(r.target + start);  // `auto` would drop the attributes
  const Pair* a = reinterpret_cast<const Pair*>(r.sources[0] + start);
  const Pair* b = reinterpret_cast<const Pair*>(r.sources[1] + start);
  INDEPENDENT_ITERATIONS
  for (size_t i = 0; i < kTileBytes / sizeof(Pair); ++i) {
    const float low = Op::apply(as_float(a[i] << 16), as_float(b[i] << 16));
    const float high = Op::apply(as_float(a[i] & 0xffff0000), as_float(b[i] & 0xffff0000));
    out[i] = BFloat16::round(low) >> 16 | (BFloat16::round(high) & 0xffff0000);
  }
}

template <typename Format, typename Op>
INLINE void reduce_converting_tile(const Reduction& r, size_t start) {
  alignas(64) float tile[Format::kCount], next[Format::kCount];
  Format::load_tile(tile, r.sources[0] + start);
  for (const std::byte* source : r.sources.subspan(1)) {
    Format::load_tile(next, source + start);
    for (size_t i = 0; i < Format::kCount; ++i) tile[i] = Op::apply(tile[i], next[i]);
  }
  divide<Op>(tile, Format::kCount, r.divisor);
  Format::store_tile(r.target + start, tile);
}

template <typename Format, typename Op>
INLINE void reduce_tile(const Reduction& r, size_t start) {
  if constexpr (requires { Format::load_tile; }) {
    reduce_converting_tile<Format, Op>(r, start);
  } else if (r.sources.size() > 2 || r.divisor != 1) {
    reduce_any<Format, Op>(r, start, kTileBytes);
  } else if constexpr (std::is_same_v<Format, BFloat16>) {
    reduce_two_bfloat16<Op>(r, start);
  } else {
    reduce_two<Format, Op>(r, start);
  }
}

template <typename Format, typename Op>
INLINE void reduce(const Reduction r) {
  size_t start = 0;
  for (; start + kTileBytes <= r.bytes; start += kTileBytes) {
    for (const std::byte* source : r.sources) prefetch(source + start);
    reduce_tile<Format, Op>(r, start);
    if (!r.refill_target) continue;
    prefetch(r.refill_source + start);
    for (size_t at = start; at < start + kTileBytes; at += sizeof(Vector))
      *reinterpret_cast<Vector*>(r.refill_target + at) = *reinterpret_cast<const Vector*>(r.refill_source + at);
  }
  reduce_any<Format, Op>(r, start, r.bytes - start);
  if (r.refill_target) std::memcpy(r.refill_target + start, r.refill_source + start, r.bytes - start);
}

// torch.set_flush_denormal acts on one thread, and the bits must not depend on which thread reduces.
class KeepSubnormals {
#if defined(__x86_64__)
 public:
  KeepSubnormals() {
    if (saved_ & kFlushBits) _mm_setcsr(saved_ & ~kFlushBits);
  }
  ~KeepSubnormals() {
    if (saved_ & kFlushBits) _mm_setcsr(saved_);
  }

 private:
  static constexpr unsigned kFlushBits = 0x8040;
  const unsigned saved_ = _mm_getcsr();
#endif
};

#define PATH(name, ...)                               \
  template <typename Format, typename Op>             \
  __VA_ARGS__ void name(const Reduction& reduction) { \
    [[maybe_unused]] KeepSubnormals guard;            \
    reduce<Format, Op>(reduction);                    \
  }
PATH(portable)
#if defined(__x86_64__)
PATH(avx2, [[gnu::target("avx2,f16c")]])
PATH(avx512, [[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,f16c")]])
#endif

template <typename Format, typename Op>
Kernel on([[maybe_unused]] std::string_view path) {
#if defined(__x86_64__)
  using Native = std::conditional_t<std::is_same_v<Format, Float16>, NativeFloat16, Format>;
  if (path == "avx512") return avx512<Native, Op>;
  if (path == "avx2") return avx2<Native, Op>;
#endif
  return portable<Format, Op>;
}

template <typename Format>
Kernel for_float(std::string_view op, std::string_view path) {
  if (op == "sum") return on<Format, Sum>(path);
  if (op == "product") return on<Format, Product>(path);
  if (op == "min") return on<Format, Min>(path);
  if (op == "max") return on<Format, Max>(path);
  return nullptr;
}

template <typename T>
Kernel for_integer(std::string_view op, std::string_view path) {
  using Wrapping = Plain<std::make_unsigned_t<T>>;
  if (op == "sum") return on<Wrapping, Sum>(path);
  if (op == "product") return on<Wrapping, WrappingProduct>(path);
  if (op == "min") return on<Plain<T>, Min>(path);
  if (op == "max") return on<Plain<T>, Max>(path);
  if (op == "band") return on<Plain<uint8_t>, And>(path);
  if (op == "bor") return on<Plain<uint8_t>, Or>(path);
  if (op == "bxor") return on<Plain<uint8_t>, Xor>(path);
  return nullptr;
}

Kernel lookup(std::string_view dtype, std::string_view op, std::string_view path) {
  if (dtype == "float32") return for_float<Plain<float>>(op, path);
  if (dtype == "float64") return for_float<Plain<double>>(op, path);
  if (dtype == "float16") return for_float<Float16>(op, path);
  if (dtype == "bfloat16") return for_float<BFloat16>(op, path);
  if (dtype == "int8") return for_integer<int8_t>(op, path);
  if (dtype == "int16") return for_integer<int16_t>(op, path);
  if (dtype == "int32") return for_integer<int32_t>(op, path);
  if (dtype == "int64") return for_integer<int64_t>(op, path);
  if (dtype == "uint8") return for_integer<uint8_t>(op, path);
  if (dtype == "uint16") return for_integer<uint16_t>(op, path);
  if (dtype == "uint32") return for_integer<uint32_t>(op, path);
  if (dtype == "uint64") return for_integer<uint64_t>(op, path);
  if (dtype == "bool") return for_integer<uint8_t>(op == "sum" ? "bor" : op, path);
  if (dtype == "complex32" && op == "sum") return on<Float16, Sum>(path);
  if (dtype == "complex64" && op == "sum") return on<Plain<float>, Sum>(path);
  if (dtype == "complex128" && op == "sum") return on<Plain<double>, Sum>(path);
  if (dtype == "complex64" && op == "product") return portable<Plain<Complex<float>>, Product>;
  if (dtype == "complex128" && op == "product") return portable<Plain<Complex<double>>, Product>;
  return nullptr;
}

}  // namespace

std::vector<std::string_view> vector_paths() {
  std::vector<std::string_view> paths;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    paths.push_back("avx512");
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c")) paths.push_back("avx2");
#endif
  paths.push_back("portable");
  return paths;
}

Kernel find_kernel(std::string_view dtype, std::string_view op, std::string_view vector_path) {
  if (std::ranges::count(vector_paths(), vector_path) == 0)
    throw std::invalid_argument("this CPU has no vector path named " + std::string(vector_path));
  if (Kernel kernel = lookup(dtype, op, vector_path)) return kernel;
  throw std::invalid_argument("no " + std::string(op) + " of " + std::string(dtype));
}

}  // namespace shoal
