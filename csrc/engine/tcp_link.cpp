// A link between hosts. A large payload goes from its source into the kernel, and from there into its destination.
//
// When a process ends with input unread, or input arrives later, its kernel resets the connection and drops what it
// has not sent yet. So an op is over only once its bytes have left this host: see `has_sent`.
#include <fcntl.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "link.h"

namespace shoal {
namespace {

constexpr size_t kSmallFrameBytes = 4 << 10;  // these may join a backlog, so that bulk traffic cannot starve them
constexpr size_t kMaxBacklogFrames = 64;
constexpr int kMaxUnsentBytes = 512 << 10;  // limits the kernel's queue, in which small frames wait behind bulk data

class TcpLink final : public Link {
 public:
  explicit TcpLink(int socket) : socket_(fcntl(socket, F_DUPFD_CLOEXEC, 0), "cannot keep a link's socket") {
    const int on = 1;
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    limit_unsent(kMaxUnsentBytes);
    backlog_.reserve(kMaxBacklogFrames);
  }

  bool write(const Frame& frame, const std::byte* payload) override { return send(frame, payload, nullptr); }

  bool lend(const Frame& frame, const std::byte* payload, const Op& op) override {
    return send(frame, payload, frame.bytes > kSmallFrameBytes ? &op : nullptr);
  }

  bool borrows(uint64_t written) const override { return lender_ && written == borrowed_until_; }

  void forget(const Op& op) override {
    if (lender_ == &op) {
      keep_unsent(backlog_.front(), flushed_, borrowed_);
      lender_ = nullptr;
    }
    if (incomplete_ && filling_ == &op) {
      to_discard_ = incomplete_->frame.bytes - filled_;
      incomplete_.reset();
    }
  }

  bool poll(Receiver& receiver) override {
    if (!std::exchange(ready_, false)) return false;
    if (is_draining()) has_sent(written_);
    const bool flushed = flush();
    return receive(receiver) || flushed;
  }

  int socket() const override { return socket_.get(); }
  void on_socket_ready() override { ready_ = true; }
  bool carries_data_on_socket() const override { return true; }
  bool has_backlog() const override { return !backlog_.empty() || is_draining(); }
  bool ended() const override { return ended_; }
  uint64_t written() const override { return written_; }

  bool has_sent(uint64_t bytes) override {
    if (bytes <= sent_) return true;
    int unsent = 0;
    ioctl(socket_.get(), SIOCOUTQNSD, &unsent);
    sent_ = transmitted_ - std::min(transmitted_, static_cast<uint64_t>(unsent));
    if (sent_ == transmitted_) {
      limit_unsent(kMaxUnsentBytes);
    } else if (bytes > sent_ && backlog_.empty()) {
      limit_unsent(1);
    }
    return bytes <= sent_;
  }

  bool delivered() const override {
    int unacknowledged = 0;
    ioctl(socket_.get(), SIOCOUTQ, &unacknowledged);
    return send_failed_ || (backlog_.empty() && unacknowledged == 0);
  }

  bool exchange_heartbeats() override {
    try {
      if (!wrote_ && !has_backlog()) write({.kind = Kind::kHeartbeat}, nullptr);
    } catch (const std::bad_alloc&) {
      // If memory stays this short, the peer reports this process as silent.
    }
    wrote_ = false;
    return std::exchange(heard_, false);
  }

 private:
  // What the kernel does not take at once joins the backlog: as a copy, or as a pointer if it has a lender.
  bool send(const Frame& frame, const std::byte* payload, const Op* lender) {
    if (send_failed_) return false;
    if (!backlog_.empty() && (frame.bytes > kSmallFrameBytes || backlog_.size() >= kMaxBacklogFrames)) return false;
    const Bytes header = std::as_bytes(std::span(&frame, 1));
    const Bytes body(payload, frame.bytes);
    Block copy(header.size() + body.size());  // now: once a part is sent, failing would corrupt the stream
    const size_t sent = backlog_.empty() ? transmit(header, body) : 0;
    if (send_failed_) return false;
    written_ += copy.size();
    wrote_ = true;
    if (sent == copy.size()) return true;
    std::ranges::copy(header, copy.data());
    if (lender) {
      lender_ = lender;
      borrowed_ = body;
      borrowed_until_ = written_;
    } else {
      keep_unsent(copy, sent, body);
    }
    if (backlog_.empty()) flushed_ = sent;
    backlog_.push_back(std::move(copy));
    return true;
  }

  // What is left of a frame's payload once `sent` bytes of the frame have gone.
  static Bytes rest_of(Bytes body, size_t sent) { return body.subspan(sent - std::min(sent, sizeof(Frame))); }

  static void keep_unsent(Block& copy, size_t sent, Bytes body) {
    std::ranges::copy_backward(rest_of(body, sent), copy.data() + copy.size());
  }

  // The socket is writable only while the kernel has fewer unsent bytes than this.
  void limit_unsent(int bytes) {
    if (std::exchange(unsent_limit_, bytes) != bytes)
      setsockopt(socket_.get(), IPPROTO_TCP, TCP_NOTSENT_LOWAT, &bytes, sizeof bytes);
  }

  bool is_draining() const { return unsent_limit_ == 1; }

  size_t transmit(Bytes first, Bytes second) {
    limit_unsent(kMaxUnsentBytes);
    iovec pieces[] = {{const_cast<std::byte*>(first.data()), first.size()},
                      {const_cast<std::byte*>(second.data()), second.size()}};
    msghdr message{};
    message.msg_iov = pieces;
    message.msg_iovlen = 2;
    const ssize_t sent = sendmsg(socket_.get(), &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    // The link stays open for reading: the peer's last frames may say why it left.
    if (sent < 0 && errno != EAGAIN && errno != EINTR) send_failed_ = true;
    if (sent < 0) return 0;
    transmitted_ += static_cast<size_t>(sent);
    return static_cast<size_t>(sent);
  }

  bool flush() {
    bool moved = false;
    while (!backlog_.empty()) {
      const Block& block = backlog_.front();
      const Bytes copied(block.data(), lender_ ? sizeof(Frame) : block.size());
      const size_t sent = transmit(copied.subspan(std::min(flushed_, copied.size())),
                                   lender_ ? rest_of(borrowed_, flushed_) : Bytes());
      moved |= sent > 0;
      flushed_ += sent;
      if (flushed_ < block.size() && !send_failed_) break;
      backlog_.erase(backlog_.begin());
      flushed_ = 0;
      lender_ = nullptr;
    }
    return moved;
  }

  // One read, into the rest of the incomplete frame's payload and then the staging area.
  bool receive(Receiver& receiver) {
    const size_t missing = incomplete_ ? incomplete_->frame.bytes - filled_ : 0;
    iovec pieces[] = {{incomplete_ ? incomplete_->data + filled_ : nullptr, missing},
                      {staging_.data() + staged_, staging_.size() - staged_}};
    msghdr message{};
    message.msg_iov = pieces;
    message.msg_iovlen = 2;
    const ssize_t result = recvmsg(socket_.get(), &message, MSG_DONTWAIT);
    if (result <= 0) {
      ended_ = result == 0 || (errno != EAGAIN && errno != EINTR);
      return false;
    }
    heard_ = true;
    const size_t direct = std::min(static_cast<size_t>(result), missing);
    filled_ += direct;
    staged_ += static_cast<size_t>(result) - direct;
    parse(receiver);
    return true;
  }

  void parse(Receiver& receiver) {
    Bytes rest(staging_.data(), staged_);
    while (true) {
      if (incomplete_ && filled_ == incomplete_->frame.bytes) receiver.on_frame(std::move(incomplete_));
      const size_t discarded = std::min(to_discard_, rest.size());
      to_discard_ -= discarded;
      rest = rest.subspan(discarded);
      if (incomplete_ || rest.size() < sizeof(Frame)) break;
      Frame frame;
      std::memcpy(&frame, rest.data(), sizeof frame);
      validate(frame);
      rest = rest.subspan(sizeof frame);
      // An eager send must outlive a recv that fails, and here there would be no other copy of it.
      const bool direct = frame.bytes > rest.size() && frame.kind != Kind::kEager;
      const Destination destination = direct ? receiver.destination(frame) : Destination();
      filling_ = destination.op;
      try {
        incomplete_ = filling_ ? std::make_unique<Received>(frame, destination.data) : Received::with_room(frame);
      } catch (const std::bad_alloc&) {
        to_discard_ = frame.bytes;
        receiver.on_frame_lost(frame);
        continue;
      }
      filled_ = std::min<size_t>(frame.bytes, rest.size());
      std::ranges::copy(rest.first(filled_), incomplete_->data);
      rest = rest.subspan(filled_);
    }
    std::memmove(staging_.data(), rest.data(), rest.size());
    staged_ = rest.size();
  }

  Fd socket_;
  std::vector<Block> backlog_;  // frames that `write` accepted, and that the kernel has not taken whole
  size_t flushed_ = 0;          // bytes of the first one that it has taken
  const Op* lender_ = nullptr;  // if set, the first one's payload is not in its block but in `borrowed_`,
  Bytes borrowed_;
  uint64_t borrowed_until_ = 0;  // and it ends at this `written_`
  uint64_t written_ = 0;        // all bytes that `write` accepted,
  uint64_t transmitted_ = 0;    // those of them that the kernel has taken,
  uint64_t sent_ = 0;           // and those that it is known to have sent
  int unsent_limit_ = 0;
  std::array<std::byte, 8 << 10> staging_;
  size_t staged_ = 0;
  ReceivedPtr incomplete_;  // the frame whose payload is on its way
  size_t filled_ = 0;
  const Op* filling_ = nullptr;  // the op into whose buffer it goes
  size_t to_discard_ = 0;  // the rest of a payload for which there was no memory
  bool ready_ = true;
  bool wrote_ = false;
  bool heard_ = false;
  bool send_failed_ = false;
  bool ended_ = false;
};

}  // namespace

std::unique_ptr<Link> make_tcp_link(int socket) { return std::make_unique<TcpLink>(socket); }

}  // namespace shoal
