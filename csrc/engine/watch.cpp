// Heartbeats, stall detection, and the op records that diagnosis reads.
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "engine.h"

namespace shoal {
namespace {

constexpr auto kBusyTick = std::chrono::milliseconds(50);
constexpr auto kIdleTick = std::chrono::milliseconds(250);
constexpr double kLongestTickS = 0.5;  // a longer gap means that this process did not run
constexpr double kHeartbeatS = 0.2;
constexpr double kStalledAfterS = 0.09;
constexpr double kSilentAfterS = 0.9;

Record record_of(const OpFacts& op, int outcome, double idle_s = 0, std::vector<int> waiters = {},
                 bool may_finish = false) {
  return {op.type,  op.id,       op.channel_id, op.number, *op.description, *op.caller,         op.rank,   op.tag,
          op.bytes, op.start_ns, op.end_ns,     outcome,   idle_s,          std::move(waiters), may_finish};
}

}  // namespace

Clock::time_point Engine::next_tick() const {
  return last_tick_ + (may_stall_ && !pending_.empty() ? kBusyTick : kIdleTick);
}

void Engine::tick() {
  const auto now = Clock::now();
  if (now - last_tick_ < kBusyTick) return;
  awake_s_ += std::min(std::chrono::duration<double>(now - std::exchange(last_tick_, now)).count(), kLongestTickS);
  check_sockets(0);  // a thread that spins on shared memory alone would not notice a closed socket
  if (!finished_.empty()) finished_changed_.notify_one();

  if (awake_s_ - last_heartbeat_s_ >= kHeartbeatS) {
    last_heartbeat_s_ = awake_s_;
    presence_.heartbeats.fetch_add(1, std::memory_order_relaxed);
    for (int index : linked_) {
      Peer& peer = peers_[index];
      if (peer.link->exchange_heartbeats()) {
        peer.heard_at_s = awake_s_;
        peer.silence_reported = false;
      } else if (awake_s_ - peer.heard_at_s >= kSilentAfterS && !peer.silence_reported) {
        attention_due_ = peer.silence_reported = true;
      }
      watch_output(index);
    }
  }

  may_stall_ = false;
  for (const auto& [id, op] : pending_) {
    const bool queued = op->type == Op::kCollective && op->number != op->channel->finished;
    if (std::exchange(op->moved, false) || queued) {
      op->idle_since_s = awake_s_;
      op->stall_reported = queued;
    } else if (awake_s_ - op->idle_since_s >= kStalledAfterS && !op->stall_reported) {
      attention_due_ = op->stall_reported = true;
      try {
        if (op->type == Op::kCollective) send_signature(*op);
      } catch (const std::bad_alloc&) {
        fail_for_memory(*op->channel);
        break;  // that changed `pending_`; the next tick sees the rest
      }
    }
    may_stall_ |= !op->stall_reported;
  }
  try {
    if (attention_due_) report({.type = Event::kAttention});
    attention_due_ = false;
  } catch (const std::bad_alloc&) {
    // The next tick tries again.
  }
}

Record Engine::record(const Op& op) {
  const int outcome = op.outcome.load(std::memory_order_relaxed);
  const double idle_s = outcome == Op::kPending && !op.moved ? awake_s_ - op.idle_since_s : 0;
  return record_of(op, outcome, idle_s, op.waiters, may_finish(op));
}

std::vector<Record> Engine::pending(std::optional<uint64_t> channel) {
  Lock held = lock();
  std::vector<Record> records;
  for (const auto& [id, op] : pending_)
    if (!channel || op->channel_id == *channel) records.push_back(record(*op));
  return records;
}

std::vector<Record> Engine::history(size_t limit, std::optional<uint64_t> channel) {
  Lock held = lock();
  std::vector<Record> records;
  for (uint64_t id = ops_started_ - std::min({limit, History::kOps, ops_started_}) + 1; id <= ops_started_; ++id) {
    const auto pending = pending_.find(id);
    const History::Ended& ended = history_.at(id);
    if (channel && (pending == pending_.end() ? ended.channel_id : pending->second->channel_id) != *channel) continue;
    records.push_back(pending == pending_.end() ? record_of(ended, ended.outcome) : record(*pending->second));
  }
  return records;
}

std::vector<Record> Engine::parted(uint64_t channel) {
  Lock held = lock();
  std::vector<Record> records;
  if (const auto found = channels_.find(channel); found != channels_.end())
    for (const OpPtr& op : found->second.parted)
      if (op) records.push_back(record(*op));
  return records;
}

std::pair<uint64_t, uint64_t> Engine::counts(uint64_t channel) {
  Lock held = lock();
  const auto found = channels_.find(channel);
  if (found == channels_.end()) return {0, 0};
  return {found->second.started, found->second.finished};
}

std::map<int, double> Engine::silences() {
  Lock held = lock();
  std::map<int, double> seconds;
  for (int index : linked_)
    if (peers_[index].silence_reported) seconds[index] = awake_s_ - peers_[index].heard_at_s;
  return seconds;
}

uint64_t Engine::ops_started() {
  Lock held = lock();
  return ops_started_;
}

int Engine::thread_id() const {
  thread_local int id = 0;
  thread_local uint64_t generation = 0;
  if (!id || generation != generation_) {
    id = static_cast<int>(syscall(SYS_gettid));
    generation = generation_;
  }
  return id;
}

// Adds the calling thread to `threads_`, and returns its id.
int Engine::register_thread() {
  const int id = thread_id();
  if (std::exchange(last_registered_, 0) != id && threads_.insert(id).second) forget_dead_threads();
  return last_registered_ = id;
}

void Engine::forget_dead_threads() {
  last_registered_ = 0;
  std::erase_if(threads_, [](int id) { return syscall(SYS_tgkill, getpid(), id, 0) != 0; });
}

std::vector<int> Engine::threads() {
  Lock held = lock();
  forget_dead_threads();
  return {threads_.begin(), threads_.end()};
}

}  // namespace shoal
