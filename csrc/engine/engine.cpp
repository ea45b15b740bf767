// Peers, links, and one round of progress over them.
#include "engine.h"

#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <system_error>

namespace shoal {
namespace {

constexpr size_t kRememberedIds = 4096;
constexpr size_t kMaxReasonBytes = 96;
constexpr uint32_t kRoundsPerFullPoll = 32;

struct PeerOutOfMemory {};

int new_eventfd() { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); }

int watch(const Fd& epoll, int operation, int fd, uint32_t events, int peer) {
  epoll_event event{.events = events, .data = {.u64 = static_cast<uint64_t>(peer)}};
  return epoll_ctl(epoll.get(), operation, fd, &event);
}

}  // namespace

void Engine::ClosedIds::add(uint64_t id) {
  if (ids_.insert(id).second) order_.push_back(id);
  if (order_.size() > kRememberedIds) {
    ids_.erase(order_.front());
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
  try {
    thread_ = std::thread([this] {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_BLOCK, &all, nullptr);  // a signal should interrupt a thread that can act on it
      pthread_setname_np(pthread_self(), "shoal-engine");
      run_thread();
    });
  } catch (const std::system_error&) {
    throw std::runtime_error("can't start new thread");  // as Python does
  }
}

void Engine::close() {
  {
    Lock held = lock();
    if (std::exchange(closed_, true)) return;
    for (auto& [id, channel] : channels_) fail(channel, Op::kClosed);
    while (!linked_.empty()) end_link(linked_.back(), "closed");
    ports_.clear();
    for (Waiter* caller = callers_.first(); caller; caller = caller->next) wake(*caller);
    wake(background_waiter_);
    unpark_.notify_one();
    finished_changed_.notify_all();
  }
  thread_.join();
  // Python may keep this object for long, so close the descriptors as soon as no thread sleeps on them.
  Lock held = lock();
  while (!callers_.empty()) {
    held.unlock();
    std::this_thread::yield();
    held.lock();
  }
  for (Fd* fd : {&epoll_, &doorbell_, &events_fd_, &presence_fd_}) fd->close();
  presence_page_.close();
}

// Makes sure that the calling thread may use the engine.
void Engine::check_thread() const {
  if (inherited())
    throw std::runtime_error(
        "this process is a fork of the one that joined the job, and has none of its links. "
        "Communicate from the parent, or have the child join a job of its own.");
  // A thread's exception state is allocated at its first use, and glibc aborts if that fails. So use it ahead of need.
  [[maybe_unused]] volatile int unwinding = std::uncaught_exceptions();
}

Engine::Lock Engine::lock() {
  check_thread();
  return Lock(mutex_);
}

Engine::Lock Engine::try_lock() {
  check_thread();
  return mutex_.try_lock_briefly() ? Lock(mutex_, std::adopt_lock) : Lock();
}

int Engine::add_peer() {
  Lock held = lock();
  const auto index = static_cast<int>(peers_.size());
  std::list<Event> ended{{.type = Event::kEnded, .peer = index}};
  ended.front().text.reserve(kMaxReasonBytes);
  for (auto* list : {&linked_, &with_output_}) list->reserve(std::bit_ceil(peers_.size() + 1));
  peers_.add().ended_event = std::move(ended);
  return index;
}

void Engine::attach(int index, std::unique_ptr<Link> link) {
  Lock held = lock();
  Peer& peer = peers_.at(index);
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
  if (peers_.at(peer).link) flush_output(peer);
  if (peers_.at(peer).link) poll_link(peer);
  end_link(peer, "closed");
}

bool Engine::delivered(int index) {
  Lock held = lock();
  const Peer& peer = peers_.at(index);
  return peer.gone || (peer.queued_bytes == 0 && (!peer.link || peer.link->delivered()));
}

void Engine::end_link(int index, std::string_view reason, std::string_view detail) {
  Peer& peer = peers_.at(index);
  if (std::exchange(peer.gone, true)) return;
  if (peer.link) {
    if (peer.link->socket() >= 0) watch(epoll_, EPOLL_CTL_DEL, peer.link->socket(), 0, index);
    tcp_links_ -= peer.link->carries_data_on_socket();
    backlogged_links_ -= peer.watching_output;
    FromPeer receiver(*this, index);
    peer.link->copy_out_of_slots(receiver);
    peer.link.reset();
    std::erase(linked_, index);
  }
  // The peer may have received these, and left.
  for (const auto& [send, written] : peer.unsent)
    if (send->channel) finish(send, Op::kSucceeded);
  peer.unsent.clear();
  // Its other sends and recvs stay pending: whether they fail, and with what, is for Python to say.
  peer.queued_headers.clear();
  peer.small_messages.clear();
  peer.large_messages.clear();
  peer.queued_bytes = 0;
  peer.incoming.reset();
  peer.ended_event.front().text.append(reason).append(detail.substr(0, kMaxReasonBytes - reason.size()));
  if (events_.empty()) ring_doorbell(events_fd_.get());
  events_.splice(events_.end(), peer.ended_event);
}

void Engine::report(Event event) {
  if (events_.empty()) ring_doorbell(events_fd_.get());
  events_.push_back(std::move(event));
}

std::list<Event> Engine::take_events() {
  Lock held = lock();
  eventfd_t count;
  eventfd_read(events_fd_.get(), &count);
  for (const Event& event : events_)
    if (event.type == Event::kEnded) peers_.free(event.peer);
  return std::exchange(events_, {});
}

// One round of non-blocking work, a few chunks at most for each op. False if nothing moved.
bool Engine::progress(const Op* awaited) {
  bool moved = poll_links(awaited);
  moved |= advance_collectives();
  for (size_t i = 0; i < with_output_.size(); ++i) moved |= flush_output(with_output_[i]);  // which may append
  std::erase_if(with_output_, [&](int index) {
    Peer& peer = peers_[index];
    peer.in_with_output = !peer.gone && peer.has_output();
    return !peer.in_with_output;
  });
  may_stall_ |= moved;
  return moved;
}

// A thread that spins for the only pending op polls the links that this op names, and the others now and then.
bool Engine::poll_links(const Op* awaited) {
  bool moved = false;
  const bool alone = awaited && awaited->channel && pending_.size() == 1 && !callers_.has_several();
  if (!alone || (!awaited->run && awaited->rank == Op::kAnyRank) || ++rounds_ % kRoundsPerFullPoll == 0) {
    for (size_t i = linked_.size(); i-- > 0;) moved |= poll_link(linked_[i]);
    return moved;
  }
  const std::vector<int>& peers = awaited->channel->peers;
  if (!awaited->run) return peers_[peers[awaited->rank]].link && poll_link(peers[awaited->rank]);
  // A poll that fails the op frees its run, and so perhaps its plan.
  for (size_t i = 0; awaited->run && i < awaited->run->plan->peers.size(); ++i)
    if (const int peer = peers[awaited->run->plan->peers[i]]; peers_[peer].link) moved |= poll_link(peer);
  return moved;
}

bool Engine::poll_link(int index) {
  Link& link = *peers_[index].link;
  try {
    FromPeer receiver(*this, index);
    const bool moved = link.poll(receiver);
    if (moved || peers_[index].watching_output) watch_output(index);
    if (moved || !link.ended()) return moved;
    end_link(index, "");
  } catch (const ProtocolError& error) {
    end_link(index, "sent ", error.what());
  } catch (const PeerOutOfMemory&) {
    end_link(index, "ran out of memory for a message, and closed the link");
  } catch (const std::bad_alloc&) {
    end_link_for_memory(index, kNoMemoryToReceive);
  }
  return true;
}

Destination Engine::FromPeer::destination(const Frame& frame) {
  if (frame.kind == Kind::kChunk) return engine.destination_of_chunk(peer, frame);
  if (frame.kind == Kind::kEager) return engine.destination_of_eager(peer, frame);
  return frame.kind == Kind::kStream ? engine.destination_of_piece(peer, frame) : Destination();
}

void Engine::FromPeer::on_frame(ReceivedPtr received) {
  const Frame frame = received->frame;
  received->from = peer;
  try {
    engine.dispatch(std::move(received));
  } catch (const std::bad_alloc&) {
    on_frame_lost(frame);
  }
}

void Engine::dispatch(ReceivedPtr received) {
  const Kind kind = received->frame.kind;
  if (kind <= Kind::kCheck) {
    on_collective_frame(std::move(received));
  } else if (kind <= Kind::kCredit) {
    on_transfer_frame(std::move(received));
  } else if (kind == Kind::kMessage) {
    on_message_frame(*received);
  } else if (kind == Kind::kOutOfMemory) {
    throw PeerOutOfMemory();
  }
}

// Has `progress` flush this peer's queues until they are empty.
void Engine::mark_output(int index) {
  Peer& peer = peers_[index];
  if (!peer.gone && peer.has_output() && !std::exchange(peer.in_with_output, true)) with_output_.push_back(index);
}

bool Engine::flush_output(int index) {
  Peer& peer = peers_[index];
  if (!peer.link) return false;
  bool moved = false;
  try {
    for (auto& queue = peer.queued_headers; !queue.empty() && write(index, queue.front(), nullptr); moved = true)
      queue.pop_front();
    moved |= flush_messages(index);
  } catch (const std::bad_alloc&) {
    end_link_for_memory(index, kNoMemoryToSend);
    return true;
  }
  moved |= flush_transfers(index);
  return moved;
}

// Asks epoll which sockets are ready. Given a lock, it releases it while it waits.
void Engine::check_sockets(int timeout_ms, Lock* released_meanwhile) {
  epoll_event events[64];
  if (released_meanwhile) released_meanwhile->unlock();
  const int count = epoll_wait(epoll_.get(), events, std::size(events), timeout_ms);
  if (released_meanwhile) *released_meanwhile = lock();
  for (int i = 0; i < count; ++i) {
    const auto index = static_cast<int>(events[i].data.u64);
    if (const auto& link = peers_[index].link) link->on_socket_ready();
    // The doorbell is edge-triggered, and this thread has consumed an edge that was meant for the sleeper.
    if (index == kSelf && !released_meanwhile && sleeper_) ring_doorbell(doorbell_.get());
  }
}

bool Engine::write(int index, const Frame& frame, const std::byte* payload, const Op* lender) {
  const auto& link = peers_[index].link;
  if (!link || !(lender ? link->lend(frame, payload, *lender) : link->write(frame, payload))) return false;
  watch_output(index);
  return true;
}

// For an op that fails, and whose buffers may be gone in a moment.
void Engine::take_buffers_from_links(const Op& op) {
  for (int index : linked_) peers_[index].link->forget(op);
}

// Whether the link's first `written` bytes no longer depend on this process. If they do, epoll reports their leaving.
bool Engine::has_sent(int index, uint64_t written) {
  const auto& link = peers_[index].link;
  if (!link || link->has_sent(written)) return true;
  watch_output(index);
  return false;
}

// Writes a frame that has no payload, or queues it if the link is full.
void Engine::write_header(int index, const Frame& frame) {
  Peer& peer = peers_[index];
  if (peer.gone || (peer.queued_headers.empty() && write(index, frame, nullptr))) return;
  peer.queued_headers.push_back(frame);
  mark_output(index);
}

// Has epoll report the link's socket as writable for as long as the link has a backlog.
void Engine::watch_output(int index) {
  Peer& peer = peers_[index];
  const bool backlog = peer.link->has_backlog();
  if (std::exchange(peer.watching_output, backlog) == backlog) return;
  backlogged_links_ += backlog ? 1 : -1;
  if (peer.link->socket() >= 0)
    watch(epoll_, EPOLL_CTL_MOD, peer.link->socket(), backlog ? EPOLLIN | EPOLLOUT : EPOLLIN, index);
}

}  // namespace shoal
