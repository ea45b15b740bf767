#include "hmac.h"

#include <string>

namespace shoal::store {
namespace {

constexpr size_t kBlockBytes = 64;
using State = std::array<uint32_t, 8>;

// The fractional bits of the square roots, and of the cube roots, of the first primes.
constexpr State kStart = {
    0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
};
constexpr std::array<uint32_t, 64> kRounds = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

void absorb(State& state, const char* block) {
  using std::rotr;
  std::array<uint32_t, 64> words{};
  for (size_t i = 0; i < kBlockBytes; ++i) words[i / 4] = words[i / 4] << 8 | static_cast<uint8_t>(block[i]);
  for (size_t i = 16; i < words.size(); ++i) {
    uint32_t far = words[i - 15], near = words[i - 2];
    words[i] = words[i - 16] + words[i - 7] + (rotr(far, 7) ^ rotr(far, 18) ^ far >> 3) +
               (rotr(near, 17) ^ rotr(near, 19) ^ near >> 10);
  }
  State mixed = state;
  for (size_t i = 0; i < words.size(); ++i) {
    auto [a, b, c, d, e, f, g, h] = mixed;
    uint32_t first = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) + kRounds[i] + words[i];
    uint32_t second = (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    mixed = {first + second, a, b, c, d + first, e, f, g};
  }
  for (size_t i = 0; i < state.size(); ++i) state[i] += mixed[i];
}

Digest sha256(std::string text) {
  uint64_t bits = text.size() * 8;
  text += '\x80';
  while (text.size() % kBlockBytes != kBlockBytes - sizeof bits) text += '\0';
  for (int shift = 56; shift >= 0; shift -= 8) text += static_cast<char>(bits >> shift);
  State state = kStart;
  for (size_t at = 0; at < text.size(); at += kBlockBytes) absorb(state, &text[at]);
  Digest digest;
  for (size_t i = 0; i < digest.size(); ++i) digest[i] = static_cast<char>(state[i / 4] >> (24 - i % 4 * 8));
  return digest;
}

Digest keyed(std::string key, char mask, std::string_view message) {
  key.resize(kBlockBytes);
  for (char& byte : key) byte ^= mask;
  return sha256(key.append(message));
}

}  // namespace

Digest hmac(std::string_view key, std::string_view message) {
  std::string block(key);
  if (block.size() > kBlockBytes) {
    Digest shortened = sha256(block);
    block.assign(shortened.data(), shortened.size());
  }
  Digest inner = keyed(block, 0x36, message);
  return keyed(block, 0x5c, {inner.data(), inner.size()});
}

bool same_digest(const Digest& a, const Digest& b) {
  volatile char difference = 0;
  for (size_t i = 0; i < a.size(); ++i) difference = difference | (a[i] ^ b[i]);
  return difference == 0;
}

}  // namespace shoal::store
