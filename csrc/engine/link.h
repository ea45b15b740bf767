// A link carries frames to and from one peer, in order. No method blocks, and the engine's mutex guards them all.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "frame.h"
#include "memory.h"

namespace shoal {

class Link;

// A frame that has arrived. Its payload is either its own, or still lies in the memory of the link that lent it.
struct Parcel {
  Parcel(const Frame& header, Block payload) : frame(header), owned(std::move(payload)), data(owned.data()) {}
  Parcel(const Parcel&) = delete;
  ~Parcel();

  Frame frame;
  Block owned;
  std::byte* data;
  Link* lender = nullptr;
  int from = 0;  // the peer
};
using ParcelPtr = std::unique_ptr<Parcel>;

class Link {
 public:
  virtual ~Link() = default;

  // Takes the whole frame and is done with `payload`, or returns false if there is no room now.
  virtual bool write(const Frame& frame, const std::byte* payload) = 0;
  // Writes a parcel back, with the frame and payload that it has now. It costs no copy if this link lent it.
  virtual bool write_back(Parcel& parcel) { return write(parcel.frame, parcel.data); }
  // Appends the frames that have arrived, and passes on what `write` had to keep. True if any byte moved.
  virtual bool poll(std::vector<ParcelPtr>& arrived) = 0;
  virtual uint32_t max_payload_bytes() const { return kMaxPayloadBytes / 2; }

  // The socket to watch, if there is one, and what to do when epoll reports it.
  virtual int socket() const { return -1; }
  virtual void on_socket_ready() {}
  virtual bool carries_data_on_socket() const { return false; }
  virtual bool has_backlog() const { return false; }
  // Whether all that was written would reach the peer even if this process ended now.
  virtual bool delivered() const { return true; }
  // Set once the peer has closed its end and `poll` has returned all that it sent.
  virtual bool ended() const { return false; }

  // Called a few times a second: shows that this side lives, and tells whether the peer did since the last call.
  virtual bool exchange_heartbeats() { return true; }
  virtual void take_back(Parcel*) {}
};

inline Parcel::~Parcel() {
  if (lender) lender->take_back(this);
}

// A page that each process shares with the peers on its host.
struct Presence {
  // Set by the owner before it sleeps; cleared by the peer that rings its doorbell. The owner stores this and then
  // loads the rings' counters, a peer does the reverse, and all are sequentially consistent: so no wake-up is lost.
  alignas(64) std::atomic<uint32_t> asleep;
  // Counted up by the owner, read by peers. It orders nothing.
  alignas(64) std::atomic<uint64_t> heartbeats;
};

// Adds one to an eventfd.
void ring_doorbell(int fd);

constexpr uint32_t kSharedPayloadBytes = 128 << 10;

// A new memfd, for the two ends of one link.
int make_link_memory();
// `side` is 0 at one end and 1 at the other. The link keeps copies of the descriptors that it needs.
std::unique_ptr<Link> make_shared_link(int socket, int memory, int side, int peer_presence, int peer_doorbell);
std::unique_ptr<Link> make_tcp_link(int socket);
std::unique_ptr<Link> make_link_to_self();

}  // namespace shoal
