// Bounds the memory in which the received chunks of all channels wait to be used.
//
// A pass reserves its plan's `held_bytes` before it begins. Within the budget, any collective may begin a pass. Beyond
// it only the oldest may: ranks that had spent their budgets on different collectives would otherwise deadlock.
//
// All ranks must agree on which is the oldest, so each collective gets a ticket, as in Skeen's total-order multicast.
// Every rank proposes a number above all tickets that it knows, the opening (a barrier) spreads the largest proposal,
// and the channel's id breaks ties.
// - No deadlock: every rank has entered the oldest opened collective of the job, and none holds it back.
// - No starvation: a collective that begins after another has opened gets a larger ticket.
//
// The oldest collective may be stuck on a frozen peer, which must not stop other groups. So one that has passes in
// flight and has not moved for kPriorityTimeout loses its priority until it moves again. The bound is therefore the
// budget, plus one pass per lane for the oldest collective and for each one that began passes as the oldest and has
// since been stuck or overtaken.
#include <algorithm>
#include <tuple>

#include "engine.h"

namespace shoal {
namespace {

constexpr uint64_t kBudgetBytes = 12 << 20;
constexpr auto kPriorityTimeout = std::chrono::milliseconds(50);

bool has_priority(const Op& other, const Op& op, Clock::time_point now) {
  const Run& run = *other.run;
  if (!run.opened || !run.plan->held_bytes || other.mismatched) return false;
  if (run.reserved_bytes && now - run.moved_at > kPriorityTimeout) return false;
  return std::tie(run.ticket, other.channel_id) < std::tie(op.run->ticket, op.channel_id);
}

}  // namespace

// False if the pass has to wait.
bool Engine::reserve_pass(Op& op) {
  const uint64_t bytes = op.run->plan->held_bytes;
  if (bytes && reserved_bytes_ + bytes > kBudgetBytes) {
    const auto now = Clock::now();
    for (const Channel* channel : running_)
      if (has_priority(*channel->collectives.front(), op, now)) return false;
  }
  op.run->reserved_bytes += bytes;
  reserved_bytes_ += bytes;
  return true;
}

}  // namespace shoal
