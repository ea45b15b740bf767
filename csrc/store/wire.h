// The store's wire protocol. shoal/_store/wire.py is the Python side of this file.
//
// A connection opens with the handshake of shoal/_net/handshake.py: Greeting, Hello, and the server's proof. Then the
// client sends one request at a time, and reads its reply. Each is a header and `count` parts, and a part is a 32-bit
// length and that many bytes.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace shoal::store {

static_assert(std::endian::native == std::endian::little, "structs go on the wire as they are in memory");

constexpr size_t kMaxKeyBytes = 8 << 10;
constexpr size_t kMaxValueBytes = 128 << 20;
constexpr size_t kMaxCallBytes = 512 << 20;
constexpr size_t kMaxCallKeys = 128 << 10;

using Id = std::array<char, 16>;
using Digest = std::array<char, 32>;
using Magic = std::array<char, 8>;

constexpr Magic kMagic = {'s', 'h', 'o', 'a', 'l', 'k', 'v', 2};  // the last byte is the version

// Whom a server admits. It decides the key of the HMAC: the secret, a random one, or an empty one.
enum class Admits : uint8_t { kSecret, kOwnUser, kAnyone };

struct Greeting {
  Magic magic;
  Id instance;  // names the server's unix socket, and tells a restarted server from the first
  Digest nonce;
  Admits admits;
  Digest key;  // under kOwnUser, the random key if this is a unix socket of the same user; otherwise zeros
};

struct Hello {
  Magic magic;
  Digest nonce;
  Id slot, client;
  uint8_t is_member;  // false for a guest, for which a host that has finished does not wait
  Digest proof;
};

enum class Op : uint32_t {
  kSet,         // key, value, key, value...; number 1 makes the keys ephemeral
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
  kEvents,  // number is how many events the client has received; blocks
  kHold,    // blocks for ever, which keeps a connection open and shows when it drops
  kLeave,   // ends the slot, and with number 1 the client; has no reply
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
  uint64_t sequence;  // grows with each call of a slot, and stays the same when a call is sent again
  int64_t number;
  int64_t timeout_ms;  // negative for none
};

struct ReplyHeader {
  Status status;
  uint32_t count;
  int64_t number;
};

static_assert(sizeof(Greeting) == 89 && sizeof(Hello) == 105);
static_assert(sizeof(RequestHeader) == 32 && sizeof(ReplyHeader) == 16);

}  // namespace shoal::store
