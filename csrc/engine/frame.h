// What travels on a link: frames, each a 64-byte header and a payload, in the host's byte order.
#pragma once

#include <bit>
#include <cstdint>
#include <stdexcept>

namespace shoal {

static_assert(std::endian::native == std::endian::little);

enum class Kind : uint32_t {
  // Collectives. `number` counts the channel's collectives, and `label` a plan's messages between two ranks.
  kChunk = 0x73680001,  // bytes [offset, offset + bytes) of a message of `total` bytes
  kReady,               // in a paced plan, the receiver asks for that chunk
  kCheck,               // a stalled rank's signature, for a peer that it waits for to compare with its own
  // Send and recv. `number` names the send, `signature` is its tag, and `label` its dtype.
  kEager,   // a whole small send
  kOffer,   // a send of `total` bytes that waits for its recv
  kAccept,  // a matching recv has been posted
  kStream,  // a piece of an accepted send
  kCredit,  // `total` bytes of eager sends have been received
  // A piece of a message with `label` parts, for the port `channel`.
  kMessage,
  kHeartbeat,
  kOutOfMemory,  // the sender is closing the link, because it had no memory for a message
};

constexpr uint32_t kMaxPayloadBytes = 512 << 10;
constexpr uint64_t kMaxMessageBytes = uint64_t{16} << 30;

struct Frame {
  Kind kind;
  uint32_t bytes = 0;  // of the payload
  uint64_t channel = 0;
  uint64_t number = 0;
  uint64_t signature = 0;
  uint32_t label = 0;
  uint32_t line = 0;  // of a collective: see Run::line
  uint64_t total = 0;
  uint64_t offset = 0;
  // Over shared memory, the slot of a large payload. In an opening, which has no payloads, see flow_control.cpp.
  uint64_t slot_or_ticket = 0;
};
static_assert(sizeof(Frame) == 64);

// A peer sent an invalid frame. Its link is closed.
struct ProtocolError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void validate(const Frame& frame) {
  if (frame.kind < Kind::kChunk || frame.kind > Kind::kOutOfMemory) throw ProtocolError("a frame of an unknown kind");
  if (frame.bytes > kMaxPayloadBytes) throw ProtocolError("a frame that is too long");
  if (frame.offset > frame.total || frame.bytes > frame.total - frame.offset)
    throw ProtocolError("a frame that lies outside its message");
}

}  // namespace shoal
