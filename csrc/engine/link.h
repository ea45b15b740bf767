// A link carries frames to and from one peer, in order. No method blocks, and the engine's mutex guards them all.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "board.h"
#include "frame.h"
#include "memory.h"

namespace shoal {

class Link;
struct Op;

// A frame that has arrived. Its payload is in this object, in shared memory that the link `slot_owner` has lent, or
// already in its destination.
struct Received {
  Received(const Frame& header, std::byte* payload) : frame(header), data(payload) {}
  // With room for the payload, which it copies if there is one.
  static std::unique_ptr<Received> with_room(const Frame& header, const std::byte* payload = nullptr);
  Received(const Received&) = delete;
  ~Received();

  Frame frame;
  std::byte* data;
  Link* slot_owner = nullptr;
  bool reusable = false;  // it lies in a slot that this process may overwrite and send back
  int from = 0;           // the peer
  Block large;
  alignas(16) std::byte small[128];
};
using ReceivedPtr = std::unique_ptr<Received>;

inline ReceivedPtr Received::with_room(const Frame& header, const std::byte* payload) {
  auto received = std::make_unique<Received>(header, nullptr);
  if (header.bytes > sizeof small) received->large = Block(header.bytes);
  received->data = header.bytes > sizeof small ? received->large.data() : received->small;
  if (payload) std::memcpy(received->data, payload, header.bytes);
  return received;
}

// The place in an op's buffers that a payload is meant for.
struct Destination {
  const Op* op = nullptr;
  std::byte* data = nullptr;
};

// Where a link hands what it reads. The `on_` methods may write to the link. If one throws, the link must be closed.
class Receiver {
 public:
  // Where the link may put the frame's payload as it comes, until it is told to `forget` that op. May be empty.
  virtual Destination destination(const Frame& frame) = 0;
  virtual void on_frame(ReceivedPtr received) = 0;
  // There was no memory to keep this frame. The link goes on with the next one.
  virtual void on_frame_lost(Frame frame) = 0;

 protected:
  ~Receiver() = default;
};

class Link {
 public:
  virtual ~Link() = default;

  // Takes the whole frame and is done with `payload`, or returns false if there is no room now. If it throws
  // std::bad_alloc, it has sent nothing.
  virtual bool write(const Frame& frame, const std::byte* payload) = 0;
  // Sends a received frame whose header and payload have been overwritten. No copy if it lies in this link's slot.
  virtual bool write_in_place(Received& received) { return write(received.frame, received.data); }
  // Like `write`, but the link may go on reading `payload`, for as long as it `borrows` what was written up to here.
  virtual bool lend(const Frame& frame, const std::byte* payload, const Op&) { return write(frame, payload); }
  virtual bool borrows(uint64_t /*written*/) const { return false; }
  // From now on the link neither reads nor writes this op's buffers. Allocates nothing.
  virtual void forget(const Op&) {}
  // Whether a payload of this size can go by way of the board, and `write` for one that is there.
  virtual bool takes_postings(uint32_t /*bytes*/) const { return false; }
  virtual bool write_posted(const Frame&, const Board::Posting&) { return false; }
  // Hands over the frames that have arrived, and sends what `write` had to buffer. True if any byte moved.
  virtual bool poll(Receiver& receiver) = 0;
  virtual uint32_t max_payload_bytes() const { return kMaxPayloadBytes / 2; }

  // The socket to watch, if there is one, and what to do when epoll reports it.
  virtual int socket() const { return -1; }
  virtual void on_socket_ready() {}
  virtual bool carries_data_on_socket() const { return false; }
  virtual bool has_backlog() const { return false; }
  // The bytes written so far, or 0 if what is written is with the peer at once.
  virtual uint64_t written() const { return 0; }
  // Whether that many have left this host. If not, the link has a backlog until they have.
  virtual bool has_sent(uint64_t) { return true; }
  // Whether the peer's host has all that was written.
  virtual bool delivered() const { return true; }
  // Set once the peer has closed its end and `poll` has returned all that it sent.
  virtual bool ended() const { return false; }

  // Called a few times a second. Sends a heartbeat, and returns whether the peer was heard since the last call.
  virtual bool exchange_heartbeats() { return true; }
  // Copies the payloads that still lie in this link's memory to the heap. Must be called before it is destroyed.
  virtual void copy_out_of_slots(Receiver&) {}
  // Frees the slot that holds this frame's payload.
  virtual void release_slot(Received*) {}
};

inline Received::~Received() {
  if (slot_owner) slot_owner->release_slot(this);
}

// The memory that each process shares with the peers on its host.
struct Presence {
  // Set by the owner before it sleeps; cleared by the peer that rings its doorbell. The owner stores this and then
  // loads the rings' counters, a peer does the reverse, and all are sequentially consistent: so no wake-up is lost.
  alignas(64) std::atomic<uint32_t> asleep;
  // Counted up by the owner, read by peers. It orders nothing.
  alignas(64) std::atomic<uint64_t> heartbeats;
  alignas(4096) Slot board[kBoardSlots];
};

// Adds one to an eventfd.
void ring_doorbell(int fd);

// The shared memory of one link, which its two ends use in equal parts. It is smaller on a host with many ranks.
size_t link_bytes(size_t ranks_on_host);
// `side` is 0 at one end and 1 at the other. The link keeps copies of the descriptors that it needs.
std::unique_ptr<Link> make_shared_link(int socket, int memory, int side, int peer_presence, int peer_doorbell);
std::unique_ptr<Link> make_tcp_link(int socket);
std::unique_ptr<Link> make_link_to_self();

}  // namespace shoal
