// A link within a host: shared memory, and a unix socket whose close reports a death.
//
// Each direction has a ring for headers and small payloads. A larger payload travels in a slot, out of which the
// receiver reduces. The slot then belongs to the receiver, which fills it for its own next frame: the lines are in
// its cache already, where those of a ring would first have to be taken back from the other core. Slots go back
// empty only when traffic is one-way.
#include <fcntl.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cstring>
#include <deque>

#include "link.h"

namespace shoal {
namespace {

constexpr size_t kRingBytes = 128 << 10;
constexpr size_t kMaxInlineBytes = 4 << 10;
constexpr size_t kSlots = 20;
// A side keeps no more free slots, and lends no more for long, than these. Together they leave its peer some.
constexpr size_t kMaxKeptSlots = kSlots / 2;
constexpr size_t kMaxLentSlots = 4;
static_assert(kMaxKeptSlots + 2 * kMaxLentSlots < kSlots);
constexpr Kind kWrap = static_cast<Kind>(0xff);  // the next frame is at the start of the ring

// One direction. Positions count bytes since the link was made. All accesses are sequentially consistent: see
// Presence::asleep.
struct Ring {
  // Stored by the sender, loaded by the receiver: the frames below it, and their slots, are complete.
  alignas(128) std::atomic<uint64_t> written;
  // Stored by the receiver, loaded by the sender: the bytes below it may be written again.
  alignas(128) std::atomic<uint64_t> freed;
  // A bit for each slot that the receiver has given back, and reads no more. The sender takes them all at once.
  alignas(128) std::atomic<uint32_t> returned;
  // Set by a sender that found no room; cleared by the receiver, which then wakes it.
  alignas(128) std::atomic<uint32_t> starved;
  alignas(4096) std::byte bytes[kRingBytes];
};

struct Shared {
  Ring rings[2];
  std::byte slots[kSlots][kSharedPayloadBytes];
};

bool needs_slot(const Frame& frame) { return frame.bytes > kMaxInlineBytes; }

size_t footprint(const Frame& frame) {
  return sizeof(Frame) + (needs_slot(frame) ? 0 : (size_t{frame.bytes} + 63) / 64 * 64);
}

template <typename T>
T& view(const Mapping& mapping) {
  if (mapping.size() < sizeof(T)) throw ProtocolError("shared memory of the wrong size");
  return *reinterpret_cast<T*>(mapping.data());
}

class SharedLink final : public Link {
 public:
  SharedLink(int socket, int memory, int side, int peer_presence, int peer_doorbell)
      : socket_(fcntl(socket, F_DUPFD_CLOEXEC, 0), "cannot keep a link's socket"),
        doorbell_(fcntl(peer_doorbell, F_DUPFD_CLOEXEC, 0), "cannot keep a peer's doorbell"),
        memory_(memory),
        presence_page_(peer_presence),
        presence_(view<Presence>(presence_page_)),
        shared_(view<Shared>(memory_)),
        out_(shared_.rings[side]),
        in_(shared_.rings[1 - side]) {
    for (uint32_t slot = side; slot < kSlots; slot += 2) free_slots_.push_back(slot);
  }

  ~SharedLink() override { recall_loans(); }

  bool write(const Frame& frame, const std::byte* payload) override {
    if (frame.bytes > kSharedPayloadBytes) throw std::length_error("a frame is too long for shared memory");
    std::byte* place = make_room(frame, needs_slot(frame));
    if (!place) return false;
    Frame header = frame;
    if (needs_slot(frame)) {
      header.slot = free_slots_.back();
      free_slots_.pop_back();
      std::memcpy(shared_.slots[header.slot], payload, frame.bytes);
    } else if (frame.bytes) {
      std::memcpy(place + sizeof header, payload, frame.bytes);
    }
    publish(header, place);
    return true;
  }

  bool write_back(Parcel& parcel) override {
    if (parcel.lender != this) return Link::write_back(parcel);
    std::byte* place = make_room(parcel.frame, false);
    if (!place) return false;
    std::erase(loans_, &parcel);
    parcel.lender = nullptr;
    publish(parcel.frame, place);
    return true;
  }

  bool poll(std::vector<ParcelPtr>& arrived) override {
    // Loans that outlast a round of work wait for a call that may be far off, and must not block the link.
    const bool recall = loans_.size() > kMaxLentSlots;
    if (recall) recall_loans();
    const uint64_t written = in_.written.load();
    if (written == read_) {
      ended_ = hung_up_;
      return recall;
    }
    if (written - read_ > kRingBytes || written % 64) throw ProtocolError("a ring position out of range");
    while (read_ < written) read_frame(arrived);
    if (read_ - published_freed_ >= kRingBytes / 4) {  // less is not worth moving a cache line
      in_.freed.store(published_freed_ = read_);
      wake_starved_peer();
    }
    return true;
  }

  void take_back(Parcel* parcel) override {
    std::erase(loans_, parcel);
    free_slot(static_cast<uint32_t>(parcel->frame.slot));
  }

  uint32_t max_payload_bytes() const override { return kSharedPayloadBytes; }
  int socket() const override { return socket_.get(); }
  void on_socket_ready() override { hung_up_ = true; }  // nothing is ever sent on it
  bool ended() const override { return ended_; }

  bool exchange_heartbeats() override {
    const uint64_t now = presence_.heartbeats.load(std::memory_order_relaxed);
    return std::exchange(heartbeats_, now) != now;
  }

 private:
  // The frame's place in the ring, or null if there is none now.
  std::byte* make_room(const Frame& frame, bool with_slot) {
    const size_t until_end = kRingBytes - written_ % kRingBytes;
    const size_t skipped = footprint(frame) > until_end ? until_end : 0;
    if (!has_room(skipped + footprint(frame), with_slot)) return nullptr;
    if (skipped) {
      std::memcpy(out_.bytes + written_ % kRingBytes, &kWrap, sizeof kWrap);
      written_ += skipped;
    }
    return out_.bytes + written_ % kRingBytes;
  }

  void publish(const Frame& frame, std::byte* place) {
    std::memcpy(place, &frame, sizeof frame);
    out_.written.store(written_ += footprint(frame));
    wake_peer();
  }

  bool has_room(size_t ring_bytes, bool slot) {
    auto fits = [&] { return written_ + ring_bytes - known_freed_ <= kRingBytes && !(slot && free_slots_.empty()); };
    auto fits_now = [&] {
      known_freed_ = out_.freed.load();
      take_returned();
      return fits();
    };
    if (fits() || fits_now()) return true;
    if (!out_.starved.load()) out_.starved.store(1);
    return fits_now();
  }

  void take_returned() {
    if (!out_.returned.load()) return;
    const uint32_t returned = out_.returned.exchange(0);
    for (uint32_t slot = 0; slot < kSlots; ++slot)
      if (returned >> slot & 1) free_slots_.push_front(slot);
  }

  void read_frame(std::vector<ParcelPtr>& arrived) {
    const std::byte* place = in_.bytes + read_ % kRingBytes;
    const size_t until_end = kRingBytes - read_ % kRingBytes;
    Frame frame;
    std::memcpy(&frame, place, sizeof frame);
    if (frame.kind == kWrap) {
      read_ += until_end;
      return;
    }
    validate(frame);
    if (footprint(frame) > until_end || frame.bytes > kSharedPayloadBytes || frame.slot >= kSlots)
      throw ProtocolError("a frame that lies outside the shared memory");
    const bool has_inline = frame.bytes && !needs_slot(frame);
    auto parcel =
        std::make_unique<Parcel>(frame, has_inline ? Block(Bytes(place + sizeof frame, frame.bytes)) : Block());
    if (needs_slot(frame)) {
      loans_.push_back(parcel.get());
      parcel->data = shared_.slots[frame.slot];
      parcel->lender = this;
    }
    read_ += footprint(frame);
    arrived.push_back(std::move(parcel));
  }

  void recall_loans() {
    while (!loans_.empty()) {
      Parcel* parcel = loans_.back();
      parcel->owned = Block(Bytes(parcel->data, parcel->frame.bytes));
      parcel->data = parcel->owned.data();
      parcel->lender = nullptr;
      take_back(parcel);
    }
  }

  void free_slot(uint32_t slot) {
    free_slots_.push_back(slot);
    take_returned();
    for (; free_slots_.size() > kMaxKeptSlots; free_slots_.pop_front()) {
      in_.returned.fetch_or(uint32_t{1} << free_slots_.front());
      wake_starved_peer();
    }
  }

  void wake_starved_peer() {
    if (in_.starved.load() && in_.starved.exchange(0)) wake_peer();
  }

  void wake_peer() {
    if (presence_.asleep.load() && presence_.asleep.exchange(0)) ring_doorbell(doorbell_.get());
  }

  Fd socket_;
  Fd doorbell_;
  Mapping memory_;
  Mapping presence_page_;
  Presence& presence_;
  Shared& shared_;
  Ring& out_;
  Ring& in_;
  uint64_t written_ = 0;
  uint64_t known_freed_ = 0;
  uint64_t read_ = 0;
  uint64_t published_freed_ = 0;
  uint64_t heartbeats_ = 0;
  std::deque<uint32_t> free_slots_;  // the warmest last
  std::vector<Parcel*> loans_;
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

int make_link_memory() { return make_shared_memory(sizeof(Shared)); }

std::unique_ptr<Link> make_shared_link(int socket, int memory, int side, int peer_presence, int peer_doorbell) {
  return std::make_unique<SharedLink>(socket, memory, side, peer_presence, peer_doorbell);
}

std::unique_ptr<Link> make_link_to_self() { return std::make_unique<LinkToSelf>(); }

}  // namespace shoal
