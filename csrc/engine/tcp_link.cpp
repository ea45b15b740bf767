// A link between hosts.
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
#include <deque>

#include "link.h"

namespace shoal {
namespace {

constexpr size_t kSmallFrameBytes = 4 << 10;  // these may join a backlog, so that bulk traffic cannot starve them
constexpr size_t kMaxBacklogFrames = 64;
constexpr int kMaxUnsentBytes = 512 << 10;  // in the kernel: what a small frame may have to queue behind

class TcpLink final : public Link {
 public:
  explicit TcpLink(int socket) : socket_(fcntl(socket, F_DUPFD_CLOEXEC, 0), "cannot keep a link's socket") {
    const int on = 1;
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    setsockopt(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &kMaxUnsentBytes, sizeof kMaxUnsentBytes);
  }

  bool write(const Frame& frame, const std::byte* payload) override {
    if (refused_) return false;
    if (!backlog_.empty() && (frame.bytes > kSmallFrameBytes || backlog_.size() >= kMaxBacklogFrames)) return false;
    const Bytes header = std::as_bytes(std::span(&frame, 1));
    const Bytes body(payload, frame.bytes);
    const size_t sent = backlog_.empty() ? transmit(header, body) : 0;
    if (refused_) return false;
    if (sent < header.size() + body.size()) {
      const size_t of_header = std::min(sent, header.size());
      keep(header.subspan(of_header), body.subspan(sent - of_header));
    }
    wrote_ = true;
    return true;
  }

  bool poll(std::vector<ParcelPtr>& arrived) override {
    if (!std::exchange(ready_, false)) return false;
    const bool flushed = flush();
    return receive(arrived) || flushed;
  }

  int socket() const override { return socket_.get(); }
  void on_socket_ready() override { ready_ = true; }
  bool carries_data_on_socket() const override { return true; }
  bool has_backlog() const override { return !backlog_.empty(); }
  bool ended() const override { return ended_; }

  bool delivered() const override {
    int unacknowledged = 0;
    ioctl(socket_.get(), SIOCOUTQ, &unacknowledged);
    return refused_ || (backlog_.empty() && unacknowledged == 0);
  }

  bool exchange_heartbeats() override {
    if (!wrote_ && backlog_.empty()) write({.kind = Kind::kHeartbeat}, nullptr);
    wrote_ = false;
    return std::exchange(heard_, false);
  }

 private:
  size_t transmit(Bytes first, Bytes second) {
    iovec pieces[] = {{const_cast<std::byte*>(first.data()), first.size()},
                      {const_cast<std::byte*>(second.data()), second.size()}};
    msghdr message{};
    message.msg_iov = pieces;
    message.msg_iovlen = 2;
    const ssize_t sent = sendmsg(socket_.get(), &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    // The link stays open for reading: the peer's last frames may say why it left.
    if (sent < 0 && errno != EAGAIN && errno != EINTR) refused_ = true;
    return static_cast<size_t>(std::max<ssize_t>(sent, 0));
  }

  void keep(Bytes header, Bytes body) {
    Block rest(header.size() + body.size());
    std::ranges::copy(body, std::ranges::copy(header, rest.data()).out);
    backlog_.push_back(std::move(rest));
  }

  bool flush() {
    bool moved = false;
    while (!backlog_.empty()) {
      const Block& block = backlog_.front();
      const size_t sent = transmit(Bytes(block.data(), block.size()).subspan(flushed_), {});
      moved |= sent > 0;
      flushed_ += sent;
      if (flushed_ < block.size() && !refused_) break;
      backlog_.pop_front();
      flushed_ = 0;
    }
    return moved;
  }

  // One read, into the rest of the open frame's payload and then the staging area.
  bool receive(std::vector<ParcelPtr>& arrived) {
    const size_t missing = open_ ? open_->frame.bytes - filled_ : 0;
    iovec pieces[] = {{open_ ? open_->owned.data() + filled_ : nullptr, missing},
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
    parse(arrived);
    return true;
  }

  void parse(std::vector<ParcelPtr>& arrived) {
    Bytes rest(staging_.data(), staged_);
    while (true) {
      if (open_ && filled_ == open_->frame.bytes) arrived.push_back(std::move(open_));
      if (open_ || rest.size() < sizeof(Frame)) break;
      Frame frame;
      std::memcpy(&frame, rest.data(), sizeof frame);
      validate(frame);
      open_ = std::make_unique<Parcel>(frame, frame.bytes ? Block(frame.bytes) : Block());
      filled_ = std::min<size_t>(frame.bytes, rest.size() - sizeof frame);
      std::ranges::copy(rest.subspan(sizeof frame, filled_), open_->owned.data());
      rest = rest.subspan(sizeof frame + filled_);
    }
    std::memmove(staging_.data(), rest.data(), rest.size());
    staged_ = rest.size();
  }

  Fd socket_;
  std::deque<Block> backlog_;  // what the kernel has not taken of frames that `write` accepted
  size_t flushed_ = 0;         // of the first of them
  std::array<std::byte, 8 << 10> staging_;
  size_t staged_ = 0;
  ParcelPtr open_;  // the frame whose payload is on its way
  size_t filled_ = 0;
  bool ready_ = true;
  bool wrote_ = false;
  bool heard_ = false;
  bool refused_ = false;
  bool ended_ = false;
};

}  // namespace

std::unique_ptr<Link> make_tcp_link(int socket) { return std::make_unique<TcpLink>(socket); }

}  // namespace shoal
