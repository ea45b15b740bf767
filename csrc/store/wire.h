// What a store's client and server say to each other. shoal/_store/wire.py is the Python side of this file.
//
// A connection opens with Greeting, Hello and the server's proof, all of fixed size. After that the client
// sends one request and reads its reply before it sends the next. Each is a header and then `count` parts,
// and a part is a 32-bit length and that many bytes.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace shoal::store {

static_assert(std::endian::native == std::endian::little, "numbers go on the wire as they lie in memory");

constexpr size_t kMaxKeyBytes = 8 << 10;
constexpr size_t kMaxValueBytes = 128 << 20;
constexpr size_t kMaxCallBytes = 512 << 20;
constexpr size_t kMaxCallKeys = 128 << 10;

using Id = std::array<char, 16>;
using Digest = std::array<char, 32>;

constexpr std::array<char, 8> kMagic = {'s', 'h', 'o', 'a', 'l', 'k', 'v', 1};  // the last byte is the version

// Whom a server admits. It decides the key of the HMAC: the secret, a random one, or an empty one.
enum class Admits : uint8_t { kSecret, kOwnUser, kAnyone };

struct Greeting {
  std::array<char, 8> magic;
  Admits admits;
  Id instance;  // names the server's unix socket, and tells a restarted server from the first
  Id challenge;
  Digest key;  // the random key of kOwnUser if the kernel vouches for the client; otherwise zeros
};

struct Hello {
  Id lane;
  Id client;
  Id challenge;
  uint8_t holds_host;  // whether a host that is done should stay for this client
  Digest proof;
};

enum class Op : uint32_t {
  kSet,         // key, value, key, value...; number 1 ties the keys to the client's life
  kGet,         // keys; blocks
  kAdd,         // key; number is the amount
  kCompareSet,  // key, expected, desired
  kAppend,      // key, value
  kDelete,      // key
  kCheck,       // keys
  kWait,        // keys; blocks
  kWaitCount,   // key; blocks until its value is at least number
  kWaitItem,    // key; blocks until its queue has an item
  kCount,
  kList,
  kPush,    // key, value
  kPop,     // key
  kLength,  // key
  kWatch,   // prefix
  kEvents,  // number is how many events the client has had; blocks
  kHold,    // blocks for ever, which keeps a connection open and shows when it drops
  kLeave,   // ends the lane, and with number 1 the client; has no reply
};

enum class Status : uint32_t {
  kOk,
  kMissing,  // a timeout, whose parts are the first missing keys and whose number counts them; or an empty queue
  kNotANumber,
  kTooLarge,
  kWatchLost,
};

struct RequestHeader {
  Op op;
  uint32_t count;
  uint64_t sequence;  // grows with each call of a lane, and stays the same when a call is sent again
  int64_t number;
  int64_t timeout_ms;  // negative for none
};

struct ReplyHeader {
  Status status;
  uint32_t count;
  int64_t number;
};

static_assert(sizeof(Greeting) == 73 && sizeof(Hello) == 81);
static_assert(sizeof(RequestHeader) == 32 && sizeof(ReplyHeader) == 16);

}  // namespace shoal::store
