// A link within a host: shared memory, and a unix socket whose close reports a death.
//
// Each direction has a ring for headers and small payloads. A larger payload travels in a slot, and the receiver
// reduces straight out of it. The receiver then keeps the slot for its own next frame: its cache lines are already on
// that core, whereas a ring's would first have to be fetched back from the other one. Empty slots are returned only
// when traffic is one-way. A payload that other peers get too lies on the sender's board instead (board.h).
//
// A slot is filled in pieces. A receiver that is waiting for the frame copies each piece to its destination while the
// sender writes the next.
#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>

#include "copy.h"
#include "link.h"

namespace shoal {
namespace {

constexpr size_t kRingBytes = 64 << 10;
constexpr size_t kMaxInlineBytes = 4 << 10;
constexpr uint32_t kPieceBytes = 16 << 10;
constexpr uint64_t kFirstBoardSlot = 64;  // as frames number them
constexpr Kind kWrap = static_cast<Kind>(0xff);  // the next frame is at the start of the ring

// How a link's slots are shared. Whatever one side does, the other gets at least one.
struct SlotLimits {
  size_t all;
  size_t kept;  // the most free slots that a side keeps
  size_t held;  // the most that hold unused frames between polls
  constexpr bool leave_one() const { return kept + 2 * held < all; }
};
constexpr SlotLimits kManySlots{20, 10, 4}, kFewSlots{8, 3, 2};
static_assert(kManySlots.leave_one() && kFewSlots.leave_one());
constexpr size_t kMaxRanksWithManySlots = 16;

// One direction. Positions count bytes since the link was made. All accesses are sequentially consistent: see
// Presence::asleep.
struct Ring {
  // Stored by the sender, loaded by the receiver: the frames below it, and their slots, are complete.
  alignas(128) std::atomic<uint64_t> written;
  // Stored by the sender, with release: the header at `written` is complete, and so many bytes of its slot. It is zero
  // again before `written` moves on.
  std::atomic<uint32_t> begun;
  // Stored by the receiver, loaded by the sender: the bytes below it may be written again.
  alignas(128) std::atomic<uint64_t> freed;
  // A bit for each slot that the receiver has given back, and reads no more. The sender takes them all at once.
  alignas(128) std::atomic<uint32_t> returned;
  // The same for the slots of the sender's board.
  alignas(128) std::atomic<uint32_t> unposted;
  // Set by a sender that found no room; cleared by the receiver, which then wakes it.
  alignas(128) std::atomic<uint32_t> starved;
  alignas(4096) std::byte bytes[kRingBytes];
};

struct Shared {
  Ring rings[2];
  Slot slots[kManySlots.all];  // of which only the link's own number exist
};

size_t size_with(const SlotLimits& slots) { return offsetof(Shared, slots) + slots.all * sizeof(Slot); }

bool needs_slot(const Frame& frame) { return frame.bytes > kMaxInlineBytes; }

size_t footprint(const Frame& frame) {
  return sizeof(Frame) + (needs_slot(frame) ? 0 : (size_t{frame.bytes} + 63) / 64 * 64);
}

template <typename T>
T& view(const Mapping& mapping, size_t bytes = sizeof(T)) {
  if (mapping.size() < bytes) throw ProtocolError("shared memory of the wrong size");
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
        limits_(memory_.size() < size_with(kManySlots) ? kFewSlots : kManySlots),
        shared_(view<Shared>(memory_, size_with(limits_))),
        out_(shared_.rings[side]),
        in_(shared_.rings[1 - side]) {
    free_slots_.reserve(limits_.all);  // so that giving a slot back never allocates
    in_slots_.reserve(limits_.all);
    on_board_.reserve(kBoardSlots);
    for (uint32_t slot = side; slot < limits_.all; slot += 2) free_slots_.push_back(slot);
  }

  // A peer that has not hung up may be frozen, and read its frames later. Their slots must then stay as they are.
  ~SharedLink() override {
    if (!posted_) return;
    take_unposted();
    if (hung_up_) board_->release(posted_);
  }

  bool write(const Frame& frame, const std::byte* payload) override {
    if (frame.bytes > kSharedPayloadBytes) throw std::length_error("a frame is too long for shared memory");
    if (needs_slot(frame)) take_returned();
    std::byte* place = make_room(frame, needs_slot(frame));
    if (!place) return false;
    Frame header = frame;
    if (needs_slot(frame)) {
      header.slot_or_ticket = free_slots_.back();
      free_slots_.pop_back();
      fill_slot(header, place, payload);
    } else if (frame.bytes) {
      std::memcpy(place + sizeof header, payload, frame.bytes);
    }
    publish(header, place);
    return true;
  }

  bool write_in_place(Received& received) override {
    if (received.slot_owner != this || !received.reusable) return Link::write_in_place(received);
    std::byte* place = make_room(received.frame, false);
    if (!place) return false;
    std::erase(in_slots_, &received);
    received.slot_owner = nullptr;
    publish(received.frame, place);
    return true;
  }

  bool takes_postings(uint32_t bytes) const override { return bytes > kMaxInlineBytes; }

  bool write_posted(const Frame& frame, const Board::Posting& posting) override {
    std::byte* place = make_room(frame, false);
    if (!place) return false;
    board_ = &posting.board();
    board_->hold(posting.slot());
    posted_ |= uint32_t{1} << posting.slot();
    Frame header = frame;
    header.slot_or_ticket = kFirstBoardSlot + posting.slot();
    publish(header, place);
    return true;
  }

  bool poll(Receiver& receiver) override {
    if (posted_) take_unposted();
    // Frames left over from the last round wait for a call that may be far off. Copy them out, or they block the link.
    const bool copy_out = in_slots_.size() > limits_.held;
    if (copy_out) copy_to_heap(in_slots_, receiver);
    // The next header and a small payload come from the other core together with the counter, and not after it.
    for (size_t line : {0, 64}) __builtin_prefetch(in_.bytes + (read_ + line) % kRingBytes);
    const uint64_t written = in_.written.load();
    if (written == read_) {
      if (hung_up_ && !std::exchange(ended_, true)) read_last_words(receiver);
      return read_begun_frame(receiver) || copy_out;
    }
    if (written - read_ > kRingBytes || written % 64) throw ProtocolError("a ring position out of range");
    while (read_ < written) read_frame(receiver);
    if (read_ - published_freed_ >= kRingBytes / 4) {  // in batches, as each store moves a cache line between cores
      in_.freed.store(published_freed_ = read_);
      wake_starved_peer();
    }
    return true;
  }

  void forget(const Op& op) override {
    if (filling_.op == &op) filling_ = {};
  }

  void copy_out_of_slots(Receiver& receiver) override {
    copy_to_heap(in_slots_, receiver);
    copy_to_heap(on_board_, receiver);
  }

  void release_slot(Received* received) override {
    std::erase(received->reusable ? in_slots_ : on_board_, received);
    give_back(received->frame.slot_or_ticket);
  }

  uint32_t max_payload_bytes() const override { return kSharedPayloadBytes; }
  int socket() const override { return socket_.get(); }
  void on_socket_ready() override { hung_up_ = true; }  // only last words are ever sent on it
  bool ended() const override { return ended_; }

  bool exchange_heartbeats() override {
    const uint64_t now = presence_.heartbeats.load(std::memory_order_relaxed);
    return std::exchange(heartbeats_, now) != now;
  }

 private:
  void copy_to_heap(std::vector<Received*>& frames, Receiver& receiver) {
    while (!frames.empty()) {
      Received* received = frames.back();
      try {
        received->large = Block(Bytes(received->data, received->frame.bytes));
      } catch (const std::bad_alloc&) {
        receiver.on_frame_lost(received->frame);  // fails the channel that holds it, which gives its slot back
        continue;
      }
      release_slot(received);
      received->data = received->large.data();
      received->slot_owner = nullptr;
      received->reusable = false;
    }
  }

  // The frame's place in the ring, or null if there is none now.
  std::byte* make_room(const Frame& frame, bool with_slot) {
    const size_t until_end = kRingBytes - written_ % kRingBytes;
    const size_t skipped = footprint(frame) > until_end ? until_end : 0;
    if (!has_room(skipped + footprint(frame), with_slot)) return nullptr;
    if (skipped) {
      std::memcpy(out_.bytes + written_ % kRingBytes, &kWrap, sizeof kWrap);
      out_.written.store(written_ += skipped);
    }
    return out_.bytes + written_ % kRingBytes;
  }

  void fill_slot(const Frame& frame, std::byte* place, const std::byte* payload) {
    std::byte* slot = shared_.slots[frame.slot_or_ticket];
    std::memcpy(place, &frame, sizeof frame);
    uint32_t filled = 0;
    for (; frame.bytes - filled >= 2 * kPieceBytes; out_.begun.store(filled += kPieceBytes, std::memory_order_release))
      std::memcpy(slot + filled, payload + filled, kPieceBytes);
    std::memcpy(slot + filled, payload + filled, frame.bytes - filled);
    out_.begun.store(0, std::memory_order_release);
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
    for (uint32_t slot = 0; slot < limits_.all; ++slot)
      if (returned >> slot & 1) free_slots_.push_back(slot);
  }

  void take_unposted() {
    if (!out_.unposted.load()) return;
    const uint32_t slots = out_.unposted.exchange(0) & posted_;
    posted_ &= ~slots;
    board_->release(slots);
  }

  // The header at `read_`, checked.
  Frame next_frame() const {
    Frame frame;
    std::memcpy(&frame, in_.bytes + read_ % kRingBytes, sizeof frame);
    if (frame.kind == kWrap) return frame;
    validate(frame);
    const uint64_t slot = frame.slot_or_ticket;
    if (footprint(frame) > kRingBytes - read_ % kRingBytes || frame.bytes > kSharedPayloadBytes ||
        (needs_slot(frame) && slot >= limits_.all && slot - kFirstBoardSlot >= kBoardSlots))
      throw ProtocolError("a frame that lies outside the shared memory");
    return frame;
  }

  // Copies the new pieces of the frame that the peer is writing, if it has a destination. True if there were any.
  bool read_begun_frame(Receiver& receiver) {
    const uint32_t begun = in_.begun.load(std::memory_order_acquire);
    if (!begun || in_.written.load() != read_) return false;
    if (!filling_.op) {
      begun_frame_ = next_frame();
      if (begun_frame_.kind == kWrap || begun_frame_.slot_or_ticket >= limits_.all) throw ProtocolError("a stray piece");
      filling_ = receiver.destination(begun_frame_);
      filled_ = 0;
    }
    return filling_.op && copy_begun_frame(std::min(begun, begun_frame_.bytes));
  }

  bool copy_begun_frame(uint32_t until) {
    if (until <= filled_) return false;
    const std::byte* slot = shared_.slots[begun_frame_.slot_or_ticket];
    copy_part(filling_.data + filled_, slot + filled_, until - filled_, begun_frame_.total);
    filled_ = until;
    return true;
  }

  void read_frame(Receiver& receiver) {
    const std::byte* place = in_.bytes + read_ % kRingBytes;
    const Frame frame = filling_.op ? begun_frame_ : next_frame();
    read_ += frame.kind == kWrap ? kRingBytes - read_ % kRingBytes : footprint(frame);
    if (frame.kind == kWrap) return;
    if (filling_.op) copy_begun_frame(frame.bytes);
    std::byte* const destination = std::exchange(filling_, {}).data;
    ReceivedPtr received;
    try {
      received = destination         ? std::make_unique<Received>(frame, destination)
                 : needs_slot(frame) ? in_slot(frame)
                                     : Received::with_room(frame, place + sizeof frame);
    } catch (const std::bad_alloc&) {
      if (needs_slot(frame)) give_back(frame.slot_or_ticket);
      return receiver.on_frame_lost(frame);
    }
    if (destination) give_back(frame.slot_or_ticket);
    receiver.on_frame(std::move(received));
  }

  ReceivedPtr in_slot(const Frame& frame) {
    const uint64_t slot = frame.slot_or_ticket;
    const bool own = slot < kFirstBoardSlot;
    auto received = std::make_unique<Received>(frame, own ? shared_.slots[slot] : presence_.board[slot - kFirstBoardSlot]);
    (own ? in_slots_ : on_board_).push_back(received.get());
    received->slot_owner = this;
    received->reusable = own;
    return received;
  }

  // A peer that cannot set up its end of the link sends one frame over the socket, to say why.
  void read_last_words(Receiver& receiver) {
    struct {
      Frame frame;
      std::byte payload[kMaxInlineBytes];
    } words;
    const ssize_t size = recv(socket_.get(), &words, sizeof words, MSG_DONTWAIT);
    if (size <= 0) return;
    if (static_cast<size_t>(size) != sizeof(Frame) + words.frame.bytes) throw ProtocolError("a part of a frame");
    validate(words.frame);
    receiver.on_frame(Received::with_room(words.frame, words.payload));
  }

  // One-way traffic gets the slot back that it has just used, so that it cycles through few, and they stay in cache.
  void give_back(uint64_t slot) {
    if (slot >= kFirstBoardSlot) return void(in_.unposted.fetch_or(uint32_t{1} << (slot - kFirstBoardSlot)));
    take_returned();
    free_slots_.push_back(static_cast<uint32_t>(slot));
    for (; free_slots_.size() > limits_.kept; free_slots_.pop_back()) {
      in_.returned.fetch_or(uint32_t{1} << free_slots_.back());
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
  const SlotLimits limits_;
  Shared& shared_;
  Ring& out_;
  Ring& in_;
  uint64_t written_ = 0;
  uint64_t known_freed_ = 0;
  uint64_t read_ = 0;
  uint64_t published_freed_ = 0;
  uint64_t heartbeats_ = 0;
  std::vector<uint32_t> free_slots_;  // the most recently used last
  std::vector<Received*> in_slots_;   // received frames whose payloads still lie in slots
  std::vector<Received*> on_board_;   // or on the peer's board
  Board* board_ = nullptr;            // this process's
  uint32_t posted_ = 0;               // a bit for each of its slots that the peer may be reading
  Destination filling_;               // of the frame that the peer is writing,
  Frame begun_frame_{};
  uint32_t filled_ = 0;               // and the bytes of it that are there
  bool hung_up_ = false;
  bool ended_ = false;
};

// Lets a process send to itself as it does to any peer.
class LinkToSelf final : public Link {
 public:
  bool write(const Frame& frame, const std::byte* payload) override {
    queue_.push_back(Received::with_room(frame, payload));
    return true;
  }

  bool poll(Receiver& receiver) override {
    if (queue_.empty()) return false;
    for (ReceivedPtr& received : std::exchange(queue_, {})) receiver.on_frame(std::move(received));
    return true;
  }

  bool has_backlog() const override { return !queue_.empty(); }

 private:
  std::vector<ReceivedPtr> queue_;
};

}  // namespace

void ring_doorbell(int fd) { eventfd_write(fd, 1); }

size_t link_bytes(size_t ranks_on_host) { return size_with(ranks_on_host > kMaxRanksWithManySlots ? kFewSlots : kManySlots); }

std::unique_ptr<Link> make_shared_link(int socket, int memory, int side, int peer_presence, int peer_doorbell) {
  return std::make_unique<SharedLink>(socket, memory, side, peer_presence, peer_doorbell);
}

std::unique_ptr<Link> make_link_to_self() { return std::make_unique<LinkToSelf>(); }

}  // namespace shoal
