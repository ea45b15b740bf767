// A link within a host: a ring in shared memory for each direction, and a unix socket whose close reports a death.
//
// A receiver reduces straight out of the ring, so frames are lent in place and come back in any order.
#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>

#include "link.h"

namespace shoal {
namespace {

constexpr size_t kCountersBytes = 4096;
constexpr size_t kLentFromBytes = 256;           // smaller payloads are copied, so that they pin nothing
constexpr Kind kWrap = static_cast<Kind>(0xff);  // the next frame is at the start of the ring

// Positions count bytes since the link was made. See Presence::asleep for why accesses are sequentially consistent.
struct Counters {
  // Stored by the sender, loaded by the receiver: the frames below it are complete.
  alignas(128) std::atomic<uint64_t> written;
  // Stored by the receiver, loaded by the sender: the bytes below it may be written again.
  alignas(128) std::atomic<uint64_t> freed;
  // Set by a sender that found no room; cleared by the receiver, which then wakes it.
  alignas(128) std::atomic<uint32_t> starved;
};

size_t footprint(const Frame& frame) { return sizeof(Frame) + (size_t{frame.bytes} + 63) / 64 * 64; }

class SharedLink final : public Link {
 public:
  SharedLink(int socket, int rings, int side, int peer_presence, int peer_doorbell)
      : socket_(fcntl(socket, F_DUPFD_CLOEXEC, 0), "cannot keep a link's socket"),
        doorbell_(fcntl(peer_doorbell, F_DUPFD_CLOEXEC, 0), "cannot keep a peer's doorbell"),
        rings_(rings),
        presence_page_(peer_presence),
        ring_bytes_((rings_.size() - kCountersBytes) / 2),
        presence_(*reinterpret_cast<Presence*>(presence_page_.data())),
        out_(reinterpret_cast<Counters*>(rings_.data())[side]),
        in_(reinterpret_cast<Counters*>(rings_.data())[1 - side]),
        out_ring_(rings_.data() + kCountersBytes + side * ring_bytes_),
        in_ring_(rings_.data() + kCountersBytes + (1 - side) * ring_bytes_) {
    if (rings_.size() < shared_link_bytes(4096) || !std::has_single_bit(ring_bytes_) ||
        presence_page_.size() < sizeof(Presence))
      throw ProtocolError("shared memory of the wrong size");
  }

  ~SharedLink() override { recall_loans(); }

  bool write(const Frame& frame, const std::byte* payload) override {
    const size_t size = footprint(frame);
    const size_t until_end = ring_bytes_ - index(written_);
    const size_t skipped = size > until_end ? until_end : 0;
    if (!has_room(skipped + size)) return false;
    if (skipped) {
      std::memcpy(out_ring_ + index(written_), &kWrap, sizeof kWrap);
      written_ += skipped;
    }
    std::byte* place = out_ring_ + index(written_);
    if (frame.bytes) std::memcpy(place + sizeof frame, payload, frame.bytes);
    std::memcpy(place, &frame, sizeof frame);
    written_ += size;
    out_.written.store(written_);
    wake_peer();
    return true;
  }

  bool poll(std::vector<ParcelPtr>& arrived) override {
    // Loans that outlast a round of work wait for a call that may be far off, and must not block the ring.
    if (!loans_.empty() && read_ - loans_.front().position > ring_bytes_ / 2) {
      recall_loans();
      publish_freed();
    }
    const uint64_t written = in_.written.load();
    if (written == read_) {
      ended_ = hung_up_;
      return false;
    }
    if (written - read_ > ring_bytes_ || written % 64) throw ProtocolError("a ring position out of range");
    while (read_ < written) read_frame(arrived);
    publish_freed();
    return true;
  }

  void take_back(Parcel* parcel) override {
    const bool oldest = loans_.front().parcel == parcel;
    std::erase_if(loans_, [&](const Loan& loan) { return loan.parcel == parcel; });
    if (oldest) publish_freed();
  }

  // An eighth, so that a sender is short of room only when more than half of the ring is taken.
  uint32_t max_payload_bytes() const override {
    return static_cast<uint32_t>(std::min<size_t>(ring_bytes_ / 8, kMaxPayloadBytes));
  }
  int socket() const override { return socket_.get(); }
  void on_socket_ready() override { hung_up_ = true; }  // nothing is ever sent on it
  bool ended() const override { return ended_; }

  bool exchange_heartbeats() override {
    const uint64_t now = presence_.heartbeats.load(std::memory_order_relaxed);
    return std::exchange(heartbeats_, now) != now;
  }

 private:
  struct Loan {
    Parcel* parcel;
    uint64_t position;
  };

  size_t index(uint64_t position) const { return position & (ring_bytes_ - 1); }

  bool has_room(size_t size) {
    auto fits = [&] { return written_ + size - known_freed_ <= ring_bytes_; };
    if (fits()) return true;
    known_freed_ = out_.freed.load();
    if (fits()) return true;
    if (!out_.starved.load()) out_.starved.store(1);
    known_freed_ = out_.freed.load();
    return fits();
  }

  void read_frame(std::vector<ParcelPtr>& arrived) {
    const std::byte* place = in_ring_ + index(read_);
    const size_t until_end = ring_bytes_ - index(read_);
    Frame frame;
    std::memcpy(&frame, place, sizeof frame);
    if (frame.kind == kWrap) {
      read_ += until_end;
      return;
    }
    validate(frame);
    if (footprint(frame) > until_end) throw ProtocolError("a frame that runs past the end of its ring");
    const Bytes payload(place + sizeof frame, frame.bytes);
    const bool lend = payload.size() >= kLentFromBytes;
    auto parcel = std::make_unique<Parcel>(frame, lend || payload.empty() ? Block() : Block(payload));
    if (lend) {
      loans_.push_back({parcel.get(), read_});
      parcel->data = payload.data();
      parcel->lender = this;
    }
    read_ += footprint(frame);
    arrived.push_back(std::move(parcel));
  }

  void recall_loans() {
    for (auto [parcel, position] : loans_) {
      parcel->owned = Block(Bytes(parcel->data, parcel->frame.bytes));
      parcel->data = parcel->owned.data();
      parcel->lender = nullptr;
    }
    loans_.clear();
  }

  void publish_freed() {
    const uint64_t freed = loans_.empty() ? read_ : loans_.front().position;
    if (freed - published_freed_ < ring_bytes_ / 16) return;  // not worth moving a cache line
    in_.freed.store(published_freed_ = freed);
    if (in_.starved.load() && in_.starved.exchange(0)) wake_peer();
  }

  void wake_peer() {
    if (presence_.asleep.load() && presence_.asleep.exchange(0)) ring_doorbell(doorbell_.get());
  }

  Fd socket_;
  Fd doorbell_;
  Mapping rings_;
  Mapping presence_page_;
  const size_t ring_bytes_;
  Presence& presence_;
  Counters& out_;
  Counters& in_;
  std::byte* const out_ring_;
  const std::byte* const in_ring_;
  uint64_t written_ = 0;
  uint64_t known_freed_ = 0;
  uint64_t read_ = 0;
  uint64_t published_freed_ = 0;
  uint64_t heartbeats_ = 0;
  std::vector<Loan> loans_;  // oldest first
  bool hung_up_ = false;
  bool ended_ = false;
};

// Lets a process send to itself as it does to any peer.
class LinkToSelf final : public Link {
 public:
  bool write(const Frame& frame, const std::byte* payload) override {
    queue_.push_back(std::make_unique<Parcel>(frame, Block(Bytes(payload, frame.bytes))));
    return true;
  }

  bool poll(std::vector<ParcelPtr>& arrived) override {
    if (queue_.empty()) return false;
    std::ranges::move(queue_, std::back_inserter(arrived));
    queue_.clear();
    return true;
  }

  bool has_backlog() const override { return !queue_.empty(); }

 private:
  std::vector<ParcelPtr> queue_;
};

}  // namespace

void ring_doorbell(int fd) { eventfd_write(fd, 1); }

size_t shared_link_bytes(size_t ring_bytes) { return kCountersBytes + 2 * ring_bytes; }

std::unique_ptr<Link> make_shared_link(int socket, int rings, int side, int peer_presence, int peer_doorbell) {
  return std::make_unique<SharedLink>(socket, rings, side, peer_presence, peer_doorbell);
}

std::unique_ptr<Link> make_link_to_self() { return std::make_unique<LinkToSelf>(); }

}  // namespace shoal
