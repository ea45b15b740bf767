#include "server.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <system_error>
#include <thread>
#include <utility>

#include "../common/descriptors.h"
#include "hmac.h"

namespace shoal::store {
namespace {

using namespace std::chrono_literals;

constexpr size_t kTurnBytes = 256 << 10;
constexpr int kTurnAccepts = 64;
constexpr auto kHelloTimeout = 30s;
constexpr auto kLateClientTimeout = 30s;
// A closed unix socket proves that its client has gone. A closed TCP connection may be a network fault.
constexpr auto kTcpGrace = 3s;

int must_open(const std::function<int()>& open) {
  int descriptor = open_descriptor(open);
  if (descriptor < 0) throw std::system_error(errno, std::generic_category(), "cannot start the store's server");
  return descriptor;
}

Clock::duration from_seconds(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(std::min(seconds, 1e9)));
}

bool is_own_user(int socket) {
  ucred peer{};
  socklen_t bytes = sizeof peer;
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) == 0 && peer.uid == geteuid();
}

// For the handshake, whose few bytes always fit in a new socket's buffer.
bool send_whole(int socket, std::string_view bytes) {
  return send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL) == static_cast<ssize_t>(bytes.size());
}

bool is_not_ready(ssize_t result) { return result < 0 && (errno == EAGAIN || errno == EINTR); }

}  // namespace

Server::Server(int tcp_listener, int unix_listener, const Id& instance, Admits admits, std::string key)
    : greeting_{kMagic, instance, {}, admits, {}}, key_(std::move(key)), buffer_(kTurnBytes) {
  try {
    epoll_ = must_open([] { return epoll_create1(EPOLL_CLOEXEC); });
    wakeup_ = must_open([] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
    tcp_listener_ = must_open([&] { return fcntl(tcp_listener, F_DUPFD_CLOEXEC, 0); });
    unix_listener_ = must_open([&] { return fcntl(unix_listener, F_DUPFD_CLOEXEC, 0); });
    for (int descriptor : {wakeup_, tcp_listener_, unix_listener_}) poll(EPOLL_CTL_ADD, descriptor, EPOLLIN);
  } catch (...) {
    close_all();
    throw;
  }
}

Server::~Server() { close_all(); }

void Server::start() {
  // The thread inherits this mask, so signals go to Python's threads.
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::shared_ptr<void> restore(nullptr, [&](void*) { pthread_sigmask(SIG_SETMASK, &before, nullptr); });
  std::thread([self = shared_from_this()] { self->run(); }).detach();
}

void Server::close_port() {
  std::lock_guard lock(mutex_);
  if (tcp_listener_ < 0) return;
  epoll_ctl(epoll_, EPOLL_CTL_DEL, tcp_listener_, nullptr);
  shutdown(tcp_listener_, SHUT_RDWR);  // frees the port even while a child between fork and exec has a copy
  close_descriptor(tcp_listener_);
}

void Server::retire(double patience_s, size_t expected) {
  std::unique_lock lock(mutex_);
  if (stopped_ || retired_at_ != kNever) return;
  retired_at_ = last_call_ = Clock::now();
  patience_ = from_seconds(patience_s);
  expected_ = expected;
  eventfd_write(wakeup_, 1);
  if (retirement() <= retired_at_) {
    stopping_ = true;
    stopped_changed_.wait(lock, [&] { return stopped_; });
  }
}

Time Server::retirement() const {
  if (retired_at_ == kNever) return kNever;
  if (service_->members()) return last_call_ + patience_;
  if (service_->members_ever() >= expected_) return retired_at_;
  return last_call_ + std::min<Clock::duration>(patience_, kLateClientTimeout);
}

void Server::stop() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  if (!stopped_) eventfd_write(wakeup_, 1);
  stopped_changed_.wait(lock, [&] { return stopped_; });
}

bool Server::wait(double timeout_s) {
  std::unique_lock lock(mutex_);
  return stopped_changed_.wait_for(lock, from_seconds(timeout_s), [&] { return stopped_; });
}

void Server::run() {
  pthread_setname_np(pthread_self(), "shoal-store");
  std::array<epoll_event, 256> events;
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    Time now = Clock::now();
    while (!unproven_.empty() && unproven_.begin()->first <= now) drop(unproven_.begin()->second);
    if (listen_again_ <= now) {
      listen_again_ = kNever;
      poll_listeners(EPOLLIN);
    }
    service_->expire(now);
    send_answers();
    if (retirement() <= now) break;

    Time next = std::min({service_->next_deadline(), listen_again_, retirement(),
                          unproven_.empty() ? kNever : unproven_.begin()->first});
    auto sleep = std::chrono::ceil<std::chrono::milliseconds>(std::clamp<Clock::duration>(next - now, 0s, 1h));
    lock.unlock();
    int count = epoll_wait(epoll_, events.data(), events.size(), sleep.count());
    lock.lock();
    for (int i = 0; i < count; ++i) turn(events[i].data.fd, events[i].events);
  }
  close_all();
  stopped_ = true;
  stopped_changed_.notify_all();
}

// An event may be stale: its connection dropped, and the number perhaps reused. Nothing here then blocks or fails.
void Server::turn(int descriptor, uint32_t events) {
  if (descriptor == wakeup_) {
    eventfd_t ignored;
    eventfd_read(wakeup_, &ignored);
    return;
  }
  if (descriptor == tcp_listener_ || descriptor == unix_listener_) return accept_from(descriptor);
  auto found = connections_.find(descriptor);
  if (found == connections_.end()) return;
  Connection& connection = found->second;
  bool healthy = true;
  try {
    if (events & EPOLLOUT && connection.reply) healthy = write_reply(connection);
    if (healthy && events & ~EPOLLOUT) healthy = connection.slot ? read_request(connection) : read_hello(connection);
  } catch (const std::exception&) {  // out of memory, most likely because this client's request is huge
    healthy = false;
  }
  if (!healthy) drop(descriptor);
  send_answers();
}

void Server::accept_from(int listener) {
  for (int i = 0; i < kTurnAccepts; ++i) {
    int socket = open_descriptor([&] { return accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
    if (socket >= 0) {
      greet(socket, listener == unix_listener_);
    } else if (errno == EAGAIN) {
      return;
    } else if (errno != ECONNABORTED && !(errno == EMFILE && make_room())) {
      poll_listeners(0);  // or the waiting connection would keep this thread spinning
      listen_again_ = Clock::now() + 20ms;
      return;
    }
  }
}

// Finds a descriptor for a new connection: raises the limit, or else drops the oldest unfinished handshake.
bool Server::make_room() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur < limit.rlim_max) {
    limit.rlim_cur = limit.rlim_max;
    if (setrlimit(RLIMIT_NOFILE, &limit) == 0) return true;
  }
  if (unproven_.empty() || unproven_.begin()->first - kHelloTimeout + 100ms > Clock::now()) return false;
  drop(unproven_.begin()->second);
  return true;
}

void Server::greet(int socket, bool is_unix) {
  try {
    Connection& connection = connections_[socket];
    connection.socket = socket;
    connection.is_unix = is_unix;
    connection.hello_deadline = Clock::now() + kHelloTimeout;
    unproven_.emplace(connection.hello_deadline, socket);
    poll(EPOLL_CTL_ADD, socket, EPOLLIN);
    Greeting greeting = greeting_;
    if (getrandom(greeting.nonce.data(), sizeof(Digest), 0) != sizeof(Digest)) return drop(socket);
    if (is_unix) {
      int bytes = 2 * kTurnBytes;  // a unix socket's buffer does not grow by itself
      setsockopt(socket, SOL_SOCKET, SO_SNDBUF, &bytes, sizeof bytes);
      if (greeting.admits == Admits::kOwnUser && is_own_user(socket)) key_.copy(greeting.key.data(), sizeof(Digest));
    }
    if (!send_whole(socket, connection.handshake = bytes_of(greeting))) drop(socket);
  } catch (const std::exception&) {
    drop(socket);
  }
}

bool Server::read_hello(Connection& connection) {
  constexpr size_t kBoth = sizeof(Greeting) + sizeof(Hello);
  ssize_t bytes = recv(connection.socket, buffer_.data(), kBoth - connection.handshake.size(), 0);
  if (bytes <= 0) return is_not_ready(bytes);
  if (connection.handshake.append(buffer_.data(), bytes).size() < kBoth) return true;

  Hello hello;
  std::memcpy(&hello, connection.handshake.data() + sizeof(Greeting), sizeof hello);
  std::string challenge = connection.handshake.substr(0, kBoth - sizeof(Digest)).erase(sizeof(Greeting), sizeof(Magic));
  if (hello.magic != kMagic || !same_digest(hello.proof, hmac(key_, "dialer" + challenge))) {
    send_whole(connection.socket, bytes_of(Digest{}));  // so the client can tell a refusal from a dropped link
    return false;
  }
  // A request still on its way over the slot's old connection must not be applied after its successors.
  if (int old = service_->socket_of(hello.slot); old >= 0) drop(old);
  connection.slot = &service_->attach(hello, connection.socket);
  unproven_.erase({connection.hello_deadline, connection.socket});
  return send_whole(connection.socket, bytes_of(hmac(key_, "listener" + challenge)));
}

bool Server::read_request(Connection& connection) {
  ssize_t bytes = recv(connection.socket, buffer_.data(), buffer_.size(), 0);
  if (bytes <= 0) return is_not_ready(bytes);
  if (connection.owed_reply) return false;
  Parser::Result result = connection.parser.feed({buffer_.data(), static_cast<size_t>(bytes)});
  if (result != Parser::Result::kComplete) return result == Parser::Result::kIncomplete;

  Request request = connection.parser.take();
  if (request.header.op == Op::kLeave) {
    service_->leave(*std::exchange(connection.slot, nullptr), request.header.number);
    return false;
  }
  if (retired_at_ != kNever && connection.slot->client->is_member) last_call_ = Clock::now();
  connection.owed_reply = true;
  service_->submit(*connection.slot, std::move(request));
  return true;
}

bool Server::write_reply(Connection& connection) {
  std::array<iovec, 512> spans;
  msghdr message{};
  message.msg_iov = spans.data();
  message.msg_iovlen = connection.reply->unsent(spans, 4 * kTurnBytes + 4096);
  ssize_t bytes = sendmsg(connection.socket, &message, MSG_NOSIGNAL);
  if (bytes < 0 && !is_not_ready(bytes)) return false;
  bool has_more = !connection.reply->advance(std::max<ssize_t>(bytes, 0));
  if (!has_more) {
    connection.reply.reset();
    connection.owed_reply = false;
  }
  if (has_more != connection.polled_for_writing) {
    connection.polled_for_writing = has_more;
    poll(EPOLL_CTL_MOD, connection.socket, has_more ? EPOLLIN | EPOLLOUT : EPOLLIN);
  }
  return true;
}

void Server::send_answers() {
  for (Service::Answer& answer : service_->answers) {
    auto found = connections_.find(answer.socket);
    if (found == connections_.end()) continue;
    found->second.reply = std::move(answer.reply);
    if (!write_reply(found->second)) drop(answer.socket);
  }
  service_->answers.clear();
}

void Server::drop(int socket) {
  if (auto found = connections_.find(socket); found != connections_.end()) {
    Connection& connection = found->second;
    if (connection.slot) service_->detach(*connection.slot, connection.is_unix ? 0s : kTcpGrace);
    unproven_.erase({connection.hello_deadline, socket});
    connections_.erase(found);
  }
  epoll_ctl(epoll_, EPOLL_CTL_DEL, socket, nullptr);  // closing is not enough while a child has a copy
  close_descriptor(socket);
}

void Server::poll(int operation, int descriptor, uint32_t events) {
  epoll_event event{};
  event.events = events;
  event.data.fd = descriptor;
  // Only an addition can fail, as only it allocates.
  if (epoll_ctl(epoll_, operation, descriptor, &event) < 0 && operation == EPOLL_CTL_ADD) {
    throw std::system_error(errno, std::generic_category(), "cannot poll a socket");
  }
}

void Server::poll_listeners(uint32_t events) {
  for (int listener : {tcp_listener_, unix_listener_}) {
    if (listener >= 0) poll(EPOLL_CTL_MOD, listener, events);
  }
}

void Server::close_all() {
  if (tcp_listener_ >= 0) shutdown(tcp_listener_, SHUT_RDWR);
  for (int* descriptor : {&tcp_listener_, &unix_listener_, &wakeup_, &epoll_}) close_descriptor(*descriptor);
  for (auto& [socket, connection] : connections_) close_descriptor(connection.socket);
  connections_.clear();
  service_.reset();
}

}  // namespace shoal::store
