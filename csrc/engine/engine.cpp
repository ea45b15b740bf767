// Peers, links, and one round of work over them.
#include "engine.h"

#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>

namespace shoal {
namespace {

constexpr size_t kRetiredNames = 4096;

int new_eventfd() { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); }

int watch(const Fd& epoll, int operation, int fd, uint32_t events, int peer) {
  epoll_event event{.events = events, .data = {.u64 = static_cast<uint64_t>(peer)}};
  return epoll_ctl(epoll.get(), operation, fd, &event);
}

}  // namespace

void Engine::Retired::add(uint64_t name) {
  if (names_.insert(name).second) order_.push_back(name);
  if (order_.size() > kRetiredNames) {
    names_.erase(order_.front());
    order_.pop_front();
  }
}

Engine::Engine()
    : epoll_(epoll_create1(EPOLL_CLOEXEC), "cannot create an epoll instance"),
      doorbell_(new_eventfd(), "cannot create a doorbell"),
      events_fd_(new_eventfd(), "cannot create an event counter"),
      presence_fd_(make_shared_memory(sizeof(Presence)), "cannot create shared memory"),
      presence_page_(presence_fd_.get()),
      presence_(*reinterpret_cast<Presence*>(presence_page_.data())) {
  // Edge-triggered, so that nobody has to read it.
  if (watch(epoll_, EPOLL_CTL_ADD, doorbell_.get(), EPOLLIN | EPOLLET, kSelf)) throw_errno("cannot watch the doorbell");
  attach(add_peer(), make_link_to_self());
  thread_ = std::thread([this] {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);  // a signal should interrupt a thread that can act on it
    pthread_setname_np(pthread_self(), "shoal-engine");
    run_thread();
  });
}

void Engine::close() {
  {
    Lock held = lock();
    if (std::exchange(closed_, true)) return;
    for (auto& [id, channel] : channels_) fail(channel, Op::kClosed);
    while (!linked_.empty()) end_link(linked_.back(), "closed");
    ports_.clear();
    for (Waiter* caller : callers_) wake(*caller);
    wake(own_waiter_);
    unpark_.notify_one();
    finished_changed_.notify_all();
  }
  thread_.join();
  // Python may keep this object for long, so the descriptors go now: as soon as no thread sleeps on them.
  Lock held = lock();
  while (!callers_.empty()) {
    held.unlock();
    std::this_thread::yield();
    held.lock();
  }
  for (Fd* fd : {&epoll_, &doorbell_, &events_fd_, &presence_fd_}) fd->close();
  presence_page_.close();
}

Engine::Lock Engine::lock() {
  if (inherited())
    throw std::runtime_error(
        "this process is a fork of the one that joined the job, and has none of its links. "
        "Communicate from the parent, or have the child join a job of its own.");
  return Lock(mutex_);
}

Peer& Engine::peer_at(int peer) { return peers_.at(static_cast<size_t>(peer)); }

int Engine::add_peer() {
  Lock held = lock();
  peers_.emplace_back();
  return static_cast<int>(peers_.size()) - 1;
}

void Engine::attach(int index, std::unique_ptr<Link> link) {
  Lock held = lock();
  Peer& peer = peer_at(index);
  if (peer.link || peer.gone || closed_) return;
  if (link->socket() >= 0 && watch(epoll_, EPOLL_CTL_ADD, link->socket(), EPOLLIN, index))
    throw_errno("cannot watch a link");
  tcp_links_ += link->carries_data_on_socket();
  peer.link = std::move(link);
  peer.heard_at_s = awake_s_;
  linked_.push_back(index);
  ring_doorbell(doorbell_.get());  // frames may be waiting on either side
}

void Engine::disconnect(int peer) {
  Lock held = lock();
  if (peer_at(peer).link) {
    flush_output(peer);
    poll_link(peer);
  }
  end_link(peer, "closed");
}

bool Engine::delivered(int index) {
  Lock held = lock();
  const Peer& peer = peer_at(index);
  return peer.gone || (peer.queued_bytes == 0 && (!peer.link || peer.link->delivered()));
}

void Engine::end_link(int index, std::string reason) {
  Peer& peer = peer_at(index);
  if (std::exchange(peer.gone, true)) return;
  if (peer.link) {
    if (peer.link->socket() >= 0) watch(epoll_, EPOLL_CTL_DEL, peer.link->socket(), 0, index);
    tcp_links_ -= peer.link->carries_data_on_socket();
    backlogged_links_ -= peer.watching_output;
    peer.link.reset();
    std::erase(linked_, index);
  }
  // Its sends and recvs stay pending: whether they fail, and with what, is for Python to say.
  with_output_.erase(index);
  peer.notes.clear();
  peer.small_messages.clear();
  peer.large_messages.clear();
  peer.queued_bytes = 0;
  peer.incoming.reset();
  report({.type = Event::kEnded, .peer = index, .text = std::move(reason)});
}

void Engine::report(Event event) {
  if (events_.empty()) ring_doorbell(events_fd_.get());
  events_.push_back(std::move(event));
}

std::vector<Event> Engine::take_events() {
  Lock held = lock();
  eventfd_t count;
  eventfd_read(events_fd_.get(), &count);
  return std::exchange(events_, {});
}

// Does what can be done now, a few chunks at most for each op. False if there was nothing.
bool Engine::progress() {
  bool moved = false;
  for (size_t i = linked_.size(); i-- > 0;) moved |= poll_link(linked_[i]);
  moved |= advance_collectives();
  for (auto next = with_output_.begin(); next != with_output_.end();) {
    moved |= flush_output(*next);
    next = peers_[*next].has_output() ? std::next(next) : with_output_.erase(next);
  }
  return moved;
}

bool Engine::poll_link(int index) {
  Link& link = *peers_[index].link;
  try {
    if (link.poll(arrived_)) {
      for (ParcelPtr& parcel : arrived_) {
        parcel->from = index;
        dispatch(std::move(parcel));
      }
      arrived_.clear();
      watch_output(index);
      return true;
    }
    if (!link.ended()) return false;
    end_link(index, "");
  } catch (const ProtocolError& error) {
    end_link(index, std::string("sent ") + error.what());
  } catch (const std::bad_alloc&) {
    end_link(index, "sent more than this process has memory for");
  }
  arrived_.clear();
  return true;
}

void Engine::dispatch(ParcelPtr parcel) {
  const Kind kind = parcel->frame.kind;
  if (kind <= Kind::kCheck) {
    on_collective_frame(std::move(parcel));
  } else if (kind <= Kind::kCredit) {
    on_transfer_frame(std::move(parcel));
  } else if (kind == Kind::kMessage) {
    on_message_frame(*parcel);
  }
}

bool Engine::flush_output(int index) {
  Peer& peer = peers_[index];
  if (!peer.link) return false;
  bool moved = false;
  for (; !peer.notes.empty() && write(index, peer.notes.front(), nullptr); moved = true) peer.notes.pop_front();
  moved |= flush_messages(index);
  moved |= flush_transfers(index);
  return moved;
}

// Asks epoll which sockets need a look. With a lock to release, it may sleep.
void Engine::check_sockets(int timeout_ms, Lock* released_meanwhile) {
  epoll_event events[64];
  if (released_meanwhile) released_meanwhile->unlock();
  const int count = epoll_wait(epoll_.get(), events, std::size(events), timeout_ms);
  if (released_meanwhile) *released_meanwhile = lock();
  for (int i = 0; i < count; ++i) {
    const auto index = static_cast<int>(events[i].data.u64);
    if (const auto& link = peers_[index].link) link->on_socket_ready();
    // The doorbell is reported once, and it was meant for the sleeper.
    if (index == kSelf && !released_meanwhile && sleeper_) ring_doorbell(doorbell_.get());
  }
}

bool Engine::write(int index, const Frame& frame, const std::byte* payload) {
  const auto& link = peers_[index].link;
  if (!link || !link->write(frame, payload)) return false;
  watch_output(index);
  return true;
}

void Engine::note(int index, const Frame& frame) {
  Peer& peer = peers_[index];
  if (peer.gone || (peer.notes.empty() && write(index, frame, nullptr))) return;
  peer.notes.push_back(frame);
  with_output_.insert(index);
}

void Engine::watch_output(int index) {
  Peer& peer = peers_[index];
  const bool backlog = peer.link->has_backlog();
  if (std::exchange(peer.watching_output, backlog) == backlog) return;
  backlogged_links_ += backlog ? 1 : -1;
  if (peer.link->socket() >= 0)
    watch(epoll_, EPOLL_CTL_MOD, peer.link->socket(), backlog ? EPOLLIN | EPOLLOUT : EPOLLIN, index);
}

}  // namespace shoal
