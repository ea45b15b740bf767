// Channels, and the life of an op: it is started once and finished once.
#include <algorithm>

#include "engine.h"

namespace shoal {
namespace {

// A work that was dropped keeps its tensors until its op is announced. This bounds those that wait for a tick.
constexpr uint64_t kMaxLazyBytes = 32 << 20;
constexpr uint64_t kWorkBytes = 4 << 10;  // what each counts for, beside its data

}  // namespace

void Engine::open_channel(uint64_t id, std::vector<int> peers, bool checks_lines) {
  Lock held = lock();
  for (int peer : peers) peers_.at(peer);
  channel_for_frame(id);  // makes it, unless a frame has. It may even have failed, if one of those was lost.
  const auto found = channels_.find(id);
  if (found == channels_.end() || !found->second.peers.empty())
    throw std::invalid_argument("this channel has been opened before");
  Channel& channel = found->second;
  for (size_t rank = 0; rank < peers.size(); ++rank) channel.ranks[peers[rank]] = static_cast<int>(rank);
  channel.peers = std::move(peers);
  channel.checks_lines = checks_lines;
}

void Engine::close_channel(uint64_t id) {
  Lock held = lock();
  if (auto found = channels_.find(id); found != channels_.end()) {
    fail(found->second, Op::kClosed);
    channels_.erase(found);
  }
  closed_channels_.add(id);
}

// Null if the frame should be dropped.
Channel* Engine::channel_for_frame(uint64_t id) {
  auto found = channels_.find(id);
  if (found == channels_.end()) {
    if (closed_channels_.contains(id)) return nullptr;
    found = channels_.try_emplace(id).first;
    found->second.id = id;
  }
  return found->second.error ? nullptr : &found->second;
}

void Engine::fail_channel(uint64_t id, int error, bool keep_sends) {
  Lock held = lock();
  if (auto found = channels_.find(id); found != channels_.end()) fail(found->second, error, keep_sends);
}

void Engine::fail(Channel& channel, int error, bool keep_sends) {
  if (!keep_sends)
    while (const ReceivedPtr send = channel.unmatched_sends.take_any()) credit(send->from, send->frame);
  if (channel.error) return;
  channel.error = error;
  std::erase(running_, &channel);
  channel.collectives.clear();
  for (auto next = pending_.begin(); next != pending_.end();) {
    const OpPtr op = next++->second;
    if (op->channel != &channel) continue;
    if (op->type != Op::kCollective) withdraw(op);
    finish(op, error);
  }
  channel.inboxes.clear();
}

void Engine::fail_op(uint64_t id, int error) {
  Lock held = lock();
  auto found = pending_.find(id);
  if (found == pending_.end()) return;
  const OpPtr op = found->second;
  if (op->type == Op::kCollective) return fail(*op->channel, error);  // the later ones could not run without it
  withdraw(op);
  finish(op, error);
}

void Engine::start(Lock&, const OpPtr& op, Op::Announce announce) {
  const bool blocking = announce == Op::kNever;
  const auto found = channels_.find(op->channel_id);
  Channel* channel = found == channels_.end() || closed_ ? nullptr : &found->second;
  if (!channel) return op->outcome.store(Op::kClosed, std::memory_order_release);
  const auto ranks = static_cast<int>(channel->peers.size());
  if (op->run ? op->run->plan->ranks > channel->peers.size() : op->rank >= ranks || op->rank < -(op->type == Op::kRecv))
    throw std::invalid_argument("the op names a rank outside its channel");
  ReceivedPtr send = op->type == Op::kRecv ? take_send(*channel, *op) : nullptr;
  if (channel->error && !(send && send->frame.kind == Kind::kEager && op->fits(send->frame)))
    return op->outcome.store(channel->error, std::memory_order_release);

  try {
    const int thread = register_thread();
    if (blocking) op->waiters.push_back(thread);
    reserve_finished();
    totals_.on_start(*op);
    if (spare_pending_) {
      spare_pending_.key() = ops_started_ + 1;
      pending_.insert(pending_.end(), std::move(spare_pending_))->second = op;
    } else {
      pending_.emplace_hint(pending_.end(), ops_started_ + 1, op);
    }
  } catch (const std::bad_alloc&) {
    fail_for_memory(*channel);  // or its next op would be paired with the peers' part in this one
    op->outcome.store(Op::kOutOfMemory, std::memory_order_release);
    return;
  }
  op->channel = channel;
  op->id = ++ops_started_;
  op->start_ns = wall_clock_ns();
  may_stall_ = true;
  history_.on_start(op->id);

  try {
    if (op->type == Op::kCollective) {
      start_collective(op);
    } else if (op->type == Op::kSend) {
      start_send(op);
    } else {
      start_recv(op, std::move(send));
    }
  } catch (const std::bad_alloc&) {
    fail_for_memory(*channel);
  }
  if (blocking) return;
  if (op->channel) op->announce = announce;
  hand_over_async(*op);
}

void Engine::announce(Lock&, Op& op) {
  if (!op.channel) return withdraw_announcement(op);
  op.announce = Op::kAtOnce;
  hand_over();
}

// The caller has seen that the op has ended.
void Engine::withdraw_announcement(const Op& op) {
  if (op.announce != Op::kLazily) return;
  if (const auto id = std::ranges::find(finished_, op.id); id != finished_.end()) finished_.erase(id);
  if (finished_.empty()) lazy_bytes_ = 0;
}

// Takes its own reference, as the caller's may be the one in `pending_`.
void Engine::finish(OpPtr op, int outcome) {
  if (outcome != Op::kSucceeded) take_buffers_from_links(*op);
  if (op->run) reserved_bytes_ -= op->run->reserved_bytes;
  op->end_ns = wall_clock_ns();
  Totals::on_finish(*op, outcome == Op::kSucceeded);
  const uint64_t bytes = op->run ? op->run->plan->bytes : op->bytes;
  op->run.reset();
  op->channel = nullptr;
  op->outcome.store(outcome, std::memory_order_release);
  history_.on_finish(*op, outcome, ops_started_);
  if ((spare_pending_ = pending_.extract(op->id))) spare_pending_.mapped().reset();
  for (Waiter* caller = callers_.first(); caller; caller = caller->next)
    if (caller->op == op.get()) wake(*caller);
  if (op->announce != Op::kNever && op->waiters.empty()) {
    finished_.push_back(op->id);
    const bool lazily = op->announce == Op::kLazily && outcome == Op::kSucceeded;
    if (!lazily || (lazy_bytes_ += bytes + kWorkBytes) > kMaxLazyBytes) finished_changed_.notify_one();
  }
  op->waiters.clear();
}

// Makes room in `finished_` for every pending op, and for one more id.
void Engine::reserve_finished() { finished_.reserve(std::bit_ceil(finished_.size() + pending_.size() + 1)); }

// Stops an op that disagrees with a peer's. Python finds out why, and fails it.
void Engine::report_mismatch(Op& op, int peer, uint64_t number) {
  if (!std::exchange(op.mismatched, true))
    report({.type = Event::kMismatch, .peer = peer, .op = op.id, .number = number});
}

void Engine::interrupt_take_finished() {
  Lock held = lock();
  reserve_finished();
  finished_.push_back(0);
  finished_changed_.notify_one();
}

std::vector<uint64_t> Engine::take_finished() {
  Lock held = lock();
  while (true) {
    finished_changed_.wait(held, [&] { return closed_ || !finished_.empty(); });
    try {
      std::vector<uint64_t> ids = finished_;  // a copy, so that `finished_` keeps its room
      finished_.clear();
      lazy_bytes_ = 0;
      return ids;
    } catch (const std::bad_alloc&) {
      // An error would end the only thread that completes works, and leave their futures pending.
      finished_changed_.wait_for(held, std::chrono::milliseconds(50));
    }
  }
}

}  // namespace shoal
