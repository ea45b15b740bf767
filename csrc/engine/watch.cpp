// Heartbeats, stalls, and the record of what happened.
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

}  // namespace

Clock::time_point Engine::next_tick() const {
  auto unreported = [](const auto& entry) { return entry.second->moved || !entry.second->flagged; };
  return last_tick_ + (std::ranges::any_of(pending_, unreported) ? kBusyTick : kIdleTick);
}

void Engine::tick() {
  const auto now = Clock::now();
  if (now - last_tick_ < kBusyTick) return;
  awake_s_ += std::min(std::chrono::duration<double>(now - std::exchange(last_tick_, now)).count(), kLongestTickS);
  check_sockets(0);  // a spinner on shared memory never asks
  bool attention = false;

  if (awake_s_ - last_heartbeat_s_ >= kHeartbeatS) {
    last_heartbeat_s_ = awake_s_;
    presence_.heartbeats.fetch_add(1, std::memory_order_relaxed);
    for (int index : linked_) {
      Peer& peer = peers_[index];
      if (peer.link->exchange_heartbeats()) {
        peer.heard_at_s = awake_s_;
        peer.flagged = false;
      } else if (awake_s_ - peer.heard_at_s >= kSilentAfterS && !peer.flagged) {
        attention = peer.flagged = true;
      }
      watch_output(index);
    }
  }

  for (const auto& [id, op] : pending_) {
    const bool queued = op->type == Op::kCollective && op->number != op->channel->finished;
    if (std::exchange(op->moved, false) || queued) {
      op->idle_since_s = awake_s_;
      op->flagged = queued;
    } else if (awake_s_ - op->idle_since_s >= kStalledAfterS && !op->flagged) {
      attention = op->flagged = true;
      if (op->type == Op::kCollective) show_signature(*op);
    }
  }
  if (attention) report({.type = Event::kAttention});
}

Record Engine::record(const Op& op) const {
  const int outcome = op.outcome.load(std::memory_order_relaxed);
  const double idle_s = outcome == Op::kPending && !op.moved ? awake_s_ - op.idle_since_s : 0;
  return {op.type, op.id,    op.channel_id, op.number, *op.description, *op.site, op.rank,
          op.tag,  op.bytes, op.start_ns,   op.end_ns, outcome,         idle_s,   op.waiters};
}

std::vector<Record> Engine::pending() {
  Lock held = lock();
  std::vector<Record> records;
  for (const auto& [id, op] : pending_) records.push_back(record(*op));
  return records;
}

std::vector<Record> Engine::history(size_t limit) {
  Lock held = lock();
  std::vector<Record> records;
  for (uint64_t n = ops_started_ - std::min(limit, history_.size()); n < ops_started_; ++n)
    records.push_back(record(*history_[n % history_.size()]));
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
    if (peers_[index].flagged) seconds[index] = awake_s_ - peers_[index].heard_at_s;
  return seconds;
}

uint64_t Engine::ops_started() {
  Lock held = lock();
  return ops_started_;
}

int Engine::note_thread() {
  thread_local int id = 0;
  thread_local uint64_t generation = 0;
  if (!id || generation != generation_) {
    id = static_cast<int>(syscall(SYS_gettid));
    generation = generation_;
  }
  if (threads_.insert(id).second) forget_dead_threads();
  return id;
}

void Engine::forget_dead_threads() {
  std::erase_if(threads_, [](int id) { return syscall(SYS_tgkill, getpid(), id, 0) != 0; });
}

std::vector<int> Engine::threads() {
  Lock held = lock();
  forget_dead_threads();
  return {threads_.begin(), threads_.end()};
}

}  // namespace shoal
