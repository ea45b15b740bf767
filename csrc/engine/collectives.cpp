// Runs plans. The words pass, lane, stage and paced are defined in shoal/_collectives/plan.py.
#include <algorithm>
#include <cstring>

#include "engine.h"

namespace shoal {
namespace {

// What the passes of all groups together may keep waiting in memory.
constexpr uint64_t kMaxReservedBytes = 12 << 20;

std::byte* address(const Run& run, uint64_t pass, const Place& place) {
  const Plan& plan = *run.plan;
  if (place.where == Place::kBuffer) return run.buffers[place.index] + place.position + pass * plan.stride;
  return run.scratch.data() + pass % plan.lanes * plan.scratch_bytes + place.position;
}

Frame frame_of(const Op& op, Kind kind) {
  return {.kind = kind, .channel = op.channel_id, .number = op.number, .signature = op.run->plan->signature};
}

Frame frame_of(const Op& op, Kind kind, const Place& message, const Step& step, uint64_t offset) {
  Frame frame = frame_of(op, kind);
  frame.label = message.position;
  frame.total = step.bytes;
  frame.offset = offset;
  return frame;
}

}  // namespace

void Engine::start_collective(const OpPtr& op) {
  Channel& channel = *op->channel;
  op->number = channel.started++;
  channel.collectives.push_back(op);
  if (channel.collectives.size() > 1) return;
  running_.push_back(&channel);
  activate(channel);
  // The first sends go out at once. Bulk work is left to whoever waits.
  if (op->run->plan->passes == 1 || !op->run->opened) advance_collectives();
}

// Makes the first collective ready to run, and checks it against the frames that came before it.
void Engine::activate(Channel& channel) {
  Op& op = *channel.collectives.front();
  Run& run = *op.run;
  run.opened = run.plan->opening.empty();
  run.lanes.resize(std::min<uint64_t>(run.plan->lanes, run.plan->passes));
  for (size_t lane = 0; lane < run.lanes.size(); ++lane) run.lanes[lane].pass = lane;
  op.moved = true;
  for (auto& [peer, inbox] : channel.inboxes) {
    for (const ParcelPtr& parcel : inbox)
      if (parcel->frame.number == op.number && parcel->frame.signature != run.plan->signature) halt(op, peer);
    std::erase_if(inbox,
                  [&](const ParcelPtr& p) { return p->frame.kind == Kind::kCheck && p->frame.number <= op.number; });
  }
}

void Engine::on_collective_frame(ParcelPtr parcel) {
  const Frame& frame = parcel->frame;
  Channel* channel = channel_for_frame(frame.channel);
  if (!channel || frame.number < channel->finished) return;
  if (!channel->collectives.empty() && frame.number == channel->finished) {
    Op& op = *channel->collectives.front();
    if (frame.signature != op.run->plan->signature) return halt(op, parcel->from);
    if (frame.kind == Kind::kCheck) return;
  }
  channel->inboxes[parcel->from].push_back(std::move(parcel));
}

bool Engine::advance_collectives() {
  bool moved = false;
  for (size_t i = running_.size(); i-- > 0;) {
    Channel& channel = *running_[i];
    Op& op = *channel.collectives.front();
    if (op.halted || !advance(op)) continue;
    moved = op.moved = true;
    const Run& run = *op.run;
    if (!std::ranges::all_of(run.lanes, [&](const Lane& lane) { return lane.pass >= run.plan->passes; })) continue;
    finish(channel.collectives.front(), Op::kSucceeded);
    channel.collectives.pop_front();
    ++channel.finished;
    if (channel.collectives.empty()) {
      running_.erase(running_.begin() + static_cast<ptrdiff_t>(i));
    } else {
      activate(channel);
    }
  }
  // Groups take turns at being first in line for a full link.
  if (moved && running_.size() > 1) std::ranges::rotate(running_, running_.begin() + 1);
  return moved;
}

bool Engine::advance(Op& op) {
  Run& run = *op.run;
  const Plan& plan = *run.plan;
  if (!run.opened) {
    Lane& lane = run.lanes[0];
    const bool moved = advance_lane(op, lane, plan.opening);
    if (lane.stage < plan.opening.size()) return moved;
    lane.stage = 0;
    run.opened = true;
    return true;
  }
  // Oldest pass first: the others wait for it on some peer.
  const auto oldest = static_cast<size_t>(std::ranges::min_element(run.lanes, {}, &Lane::pass) - run.lanes.begin());
  bool moved = false;
  for (size_t i = 0; i < run.lanes.size(); ++i) {
    Lane& lane = run.lanes[(oldest + i) % run.lanes.size()];
    if (lane.pass >= plan.passes) continue;
    if (!lane.begun) {
      if (!begin_pass(op, lane)) continue;
      moved = true;
    }
    moved |= advance_lane(op, lane, plan.body);
    if (lane.stage < plan.body.size()) continue;
    run.reserved_bytes -= plan.held_bytes;
    reserved_bytes_ -= plan.held_bytes;
    lane.pass += plan.lanes;
    lane.stage = 0;
    lane.begun = false;
  }
  return moved;
}

bool Engine::begin_pass(Op& op, Lane& lane) {
  Run& run = *op.run;
  const Plan& plan = *run.plan;
  if (plan.held_bytes && reserved_bytes_ + plan.held_bytes > kMaxReservedBytes) {
    // Ranks that spent their allowance on different groups would wait for each other. So the lowest channel that
    // is past its opening may always go on: all its ranks have entered it, and make the same exception.
    auto goes_first = [&](const Channel* other) {
      const Op& first = *other->collectives.front();
      return other->id < op.channel_id && first.run->opened && first.run->plan->held_bytes && !first.flagged;
    };
    if (std::ranges::any_of(running_, goes_first)) return false;
  }
  run.reserved_bytes += plan.held_bytes;
  reserved_bytes_ += plan.held_bytes;
  if (plan.scratch_bytes && !run.scratch.data()) run.scratch = Block(run.lanes.size() * plan.scratch_bytes);
  lane.begun = true;
  if (!plan.paced) return true;
  const uint64_t offset = lane.pass * plan.stride;
  for (const Stage& stage : plan.body)
    for (const Step& step : stage)
      for (const Place& source : step.sources)
        if (source.where == Place::kPeer && step.width && step.takes_part(offset))
          note(op.channel->peers[source.index], frame_of(op, Kind::kReady, source, step, offset));
  return true;
}

bool Engine::advance_lane(Op& op, Lane& lane, const std::vector<Stage>& stages) {
  const uint64_t offset = lane.pass * op.run->plan->stride;
  bool moved = false;
  for (; lane.stage < stages.size(); ++lane.stage, lane.done.clear(), moved = true) {
    const Stage& stage = stages[lane.stage];
    lane.done.resize(stage.size());
    bool complete = true;
    for (size_t i = 0; i < stage.size(); ++i) {
      const Step& step = stage[i];
      if (lane.done[i] || !step.takes_part(offset)) continue;
      if (step.target.where == Place::kPeer ? try_send(op, lane, step) : try_combine(op, lane, step)) {
        lane.done[i] = moved = true;
      } else {
        complete = false;
      }
    }
    if (!complete) break;
  }
  return moved;
}

// The inbox's slot for a frame of this step. Null if it has not arrived, or if the peer's step has another size.
ParcelPtr* Engine::find(Op& op, Kind kind, const Place& message, const Step& step, uint64_t offset) {
  const int peer = op.channel->peers[message.index];
  for (ParcelPtr& parcel : op.channel->inboxes[peer]) {
    const Frame& frame = parcel->frame;
    if (frame.kind != kind || frame.number != op.number || frame.label != message.position || frame.offset != offset)
      continue;
    if (frame.total == step.bytes && (kind == Kind::kReady || frame.bytes == step.chunk_size(offset)))
      return &parcel;
    halt(op, peer);
    break;
  }
  return nullptr;
}

bool Engine::try_send(Op& op, const Lane& lane, const Step& step) {
  Run& run = *op.run;
  const uint64_t offset = lane.pass * run.plan->stride;
  const int peer = op.channel->peers[step.target.index];
  ParcelPtr* ready = nullptr;
  if (run.plan->paced && step.width && !(ready = find(op, Kind::kReady, step.target, step, offset))) return false;
  Frame frame = frame_of(op, Kind::kChunk, step.target, step, offset);
  frame.bytes = step.chunk_size(offset);
  const auto refilled = std::ranges::find_if(run.refilled, [&](const ParcelPtr& parcel) {
    return parcel->from == peer && parcel->frame.label == frame.label && parcel->frame.offset == offset;
  });
  if (refilled != run.refilled.end()) {
    if (!peers_[peer].link || !peers_[peer].link->write_back(**refilled)) return false;
    run.refilled.erase(refilled);
  } else if (!write(peer, frame, frame.bytes ? address(run, lane.pass, step.sources[0]) : nullptr)) {
    return false;
  }
  if (ready) {
    ready->reset();
    std::erase(op.channel->inboxes[peer], nullptr);
  }
  return true;
}

bool Engine::try_combine(Op& op, const Lane& lane, const Step& step) {
  const Run& run = *op.run;
  const uint64_t offset = lane.pass * run.plan->stride;
  const uint32_t bytes = step.chunk_size(offset);
  operands_.clear();
  sources_.clear();
  for (const Place& source : step.sources) {
    if (source.where != Place::kPeer) {
      if (bytes) sources_.push_back(address(run, lane.pass, source));
      continue;
    }
    ParcelPtr* parcel = find(op, Kind::kChunk, source, step, offset);
    if (!parcel) return false;
    operands_.push_back(parcel);
    sources_.push_back((*parcel)->data);
  }
  if (bytes) {
    std::byte* target = address(run, lane.pass, step.target);
    if (sources_.size() > 1) {
      Reduction reduction{target, sources_, bytes, step.divisor};
      if (step.refill >= 0) plan_refill(op, lane, step, *operands_[0], reduction);
      run.plan->kernel(reduction);
    } else if (target != sources_[0]) {
      std::memcpy(target, sources_[0], bytes);
    }
  }
  for (ParcelPtr* parcel : operands_) parcel->reset();
  for (const Place& source : step.sources)
    if (source.where == Place::kPeer) std::erase(op.channel->inboxes[op.channel->peers[source.index]], nullptr);
  return true;
}

// Has the reduction fill its operand's slot with the lane's next chunk for that peer, line by line as it reads them.
// Each line is then written while it is in the nearest cache, and the three streams hide each other's latency.
void Engine::plan_refill(Op& op, const Lane& lane, const Step& step, ParcelPtr& operand, Reduction& reduction) {
  Run& run = *op.run;
  const Step& send = run.plan->body.front()[static_cast<size_t>(step.refill)];
  const uint64_t pass = lane.pass + run.plan->lanes;
  const uint64_t offset = pass * run.plan->stride;
  // Beside other groups the next pass may have to wait, and would hold the slot meanwhile.
  if (!operand->lender || running_.size() > 1) return;
  if (!send.takes_part(offset) || send.chunk_size(offset) != reduction.bytes) return;
  reduction.spent = operand->data;
  reduction.refill = address(run, pass, send.sources[0]);
  operand->frame.label = send.target.position;
  operand->frame.total = send.bytes;
  operand->frame.offset = offset;
  run.refilled.push_back(std::move(operand));
}

// Ranks that run different plans may each wait for a frame that the other never sends. Some rank then waits for one
// that disagrees with it, and this makes them compare.
void Engine::show_signature(Op& op) {
  const Run& run = *op.run;
  const auto& stages = run.opened ? run.plan->body : run.plan->opening;
  std::set<uint32_t> ranks;
  for (const Lane& lane : run.lanes) {
    if (lane.stage >= stages.size()) continue;
    for (const Step& step : stages[lane.stage]) {
      if (step.target.where == Place::kPeer) ranks.insert(step.target.index);
      for (const Place& source : step.sources)
        if (source.where == Place::kPeer) ranks.insert(source.index);
    }
  }
  for (uint32_t rank : ranks) note(op.channel->peers[rank], frame_of(op, Kind::kCheck));
}

}  // namespace shoal
