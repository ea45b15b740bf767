#include "totals.h"

#include <algorithm>

#include "engine.h"

namespace shoal {
namespace {

// A rank has heard from all others at the end of the plan's opening, or else of its first pass.
bool has_heard_all(const Run& run) {
  return run.plan->opening.empty() ? !run.lanes.empty() && run.lanes[0].pass > 0 : run.opened;
}

int64_t& blocked_ns(Op& op) { return op.run ? op.channel->times.blocked_ns : op.times.blocked_ns; }

int64_t begin_ns(const Op& op) { return std::max(op.start_ns, op.run ? op.channel->times.last_end_ns : 0); }

int64_t waiting_ns(Op& op, int64_t until_ns) {
  if (!blocked_ns(op) && op.waiters.empty()) return 0;
  return std::max<int64_t>(0, until_ns - std::max(begin_ns(op), blocked_ns(op)));
}

}  // namespace

void Totals::on_start(Op& op) {
  const uint64_t key = op.caller->site_hash ^ (op.run ? op.run->plan->kind_hash : uint64_t{op.type});
  auto found = lines_.find(key);
  if (found == lines_.end() && lines_.size() < kMaxLines) {
    std::string kind = op.run ? op.run->plan->kind : op.type == Op::kSend ? "send" : "recv";
    found = lines_.emplace(key, LineTotals{op.caller->site, std::move(kind)}).first;
  }
  op.times.line = found == lines_.end() ? &others_ : &found->second;
}

void Totals::on_blocked(Op& op, int64_t now_ns) {
  if (!blocked_ns(op)) blocked_ns(op) = now_ns;
}

void Totals::on_heard(Op& op) {
  if (!op.run || !has_heard_all(*op.run)) op.times.heard_ns = wall_clock_ns();
}

void Totals::on_finish(Op& op, bool succeeded) {
  LineTotals& line = *op.times.line;
  // The wall clock may step back, hence the bounds.
  const int64_t heard_ns = succeeded ? std::min(std::max(op.times.heard_ns, begin_ns(op)), op.end_ns) : op.end_ns;
  ++line.calls;
  if (succeeded) line.bytes += op.run ? op.run->plan->bytes : op.type == Op::kRecv ? op.total : op.bytes;
  line.transfer_ns += op.end_ns - heard_ns;
  line.waiting_ns += waiting_ns(op, heard_ns);
  if (!op.waiters.empty()) blocked_ns(op) = 0;
  if (op.run) op.channel->times.last_end_ns = op.end_ns;
}

std::vector<LineTotals> Totals::lines() const {
  std::vector<LineTotals> lines;
  for (const auto& [key, line] : lines_)
    if (line.calls) lines.push_back(line);
  if (others_.calls) lines.push_back(others_);
  return lines;
}

std::vector<LineTotals> Engine::totals() {
  Lock held = lock();
  std::vector<LineTotals> lines = totals_.lines();
  // A stuck job's wait counts before it has ended.
  for (const auto& [id, op] : pending_) {
    const bool waits = op->run ? op->number == op->channel->finished && !has_heard_all(*op->run) : !op->times.heard_ns;
    if (const int64_t so_far_ns = waits && op->stall_reported ? waiting_ns(*op, wall_clock_ns()) : 0)
      lines.push_back({.site = op->times.line->site, .kind = op->times.line->kind, .waiting_ns = so_far_ns});
  }
  return lines;
}

}  // namespace shoal
