// Runs plans. The words opening, pass, lane, stage and paced are defined in shoal/_collectives/plan.py.
#include <algorithm>

#include "copy.h"
#include "engine.h"

namespace shoal {
namespace {

std::byte* address(const Run& run, uint64_t pass, const Place& place) {
  const Plan& plan = *run.plan;
  if (place.where == Place::kBuffer) return run.buffers[place.index] + place.position + pass * plan.stride;
  return run.scratch.data() + pass % plan.lanes * plan.scratch_bytes + place.position;
}

Frame frame_of(const Op& op, Kind kind) {
  const Run& run = *op.run;
  return {
      .kind = kind, .channel = op.channel_id, .number = op.number, .signature = run.plan->signature, .line = run.line};
}

Frame frame_of(const Op& op, Kind kind, const Place& message, const Step& step, uint64_t offset) {
  Frame frame = frame_of(op, kind);
  frame.label = static_cast<uint32_t>(message.position);
  frame.total = step.bytes;
  frame.offset = offset;
  return frame;
}

void keep_if_parted(Channel& channel, const OpPtr& op) {
  if (!channel.parted[0]) return;
  const uint64_t distance = op->number - channel.parted[0]->number;
  if (distance < channel.parted.size()) channel.parted[distance] = op;
}

// Whether a peer's frame fits the channel's running collective. It also takes in the frame's line.
bool agrees(Channel& channel, const Frame& frame) {
  Run& run = *channel.collectives.front()->run;
  if (frame.signature != run.plan->signature) return false;
  if (!frame.line || frame.line == run.line) return true;
  run.line = run.line ? Run::kLinesDiffer : frame.line;
  if (run.line != Run::kLinesDiffer) return true;
  if (!channel.parted[0]) {
    channel.parted[0] = channel.collectives.front();
    for (const OpPtr& op : channel.collectives) keep_if_parted(channel, op);
  }
  return !channel.checks_lines;
}

bool is_part(const Frame& frame, Kind kind, const Op& op, const Place& message, uint64_t offset) {
  return frame.kind == kind && frame.number == op.number && frame.label == message.position && frame.offset == offset;
}

}  // namespace

void Engine::start_collective(const OpPtr& op) {
  Channel& channel = *op->channel;
  op->number = channel.started++;
  op->run->line = op->caller->line;
  keep_if_parted(channel, op);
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
  run.ticket = ++last_ticket_;
  run.lanes = std::move(channel.spare_lanes);
  run.lanes.resize(std::min<uint64_t>(run.plan->lanes, run.plan->passes));
  for (size_t lane = 0; lane < run.lanes.size(); ++lane) run.lanes[lane].pass = lane;
  op.moved = true;
  for (auto& [peer, inbox] : channel.inboxes) {
    for (const ReceivedPtr& received : inbox)
      if (received->frame.number == op.number && !agrees(channel, received->frame)) report_mismatch(op, peer);
    std::erase_if(inbox,
                  [&](const ReceivedPtr& p) { return p->frame.kind == Kind::kCheck && p->frame.number <= op.number; });
  }
}

void Engine::on_collective_frame(ReceivedPtr received) {
  const Frame& frame = received->frame;
  Channel* channel = channel_for_frame(frame.channel);
  if (!channel || frame.number < channel->finished) return;
  if (!channel->collectives.empty() && frame.number == channel->finished) {
    Op& op = *channel->collectives.front();
    if (!agrees(*channel, frame)) return report_mismatch(op, received->from);
    if (frame.kind == Kind::kCheck) return;
    Totals::on_heard(op);
  }
  channel->inboxes[received->from].push_back(std::move(received));
}

bool Engine::advance_collectives() {
  bool moved = false;
  for (size_t i = running_.size(); i-- > 0;) {
    Channel& channel = *running_[i];
    try {
      moved |= advance_channel(channel);
    } catch (const std::bad_alloc&) {
      fail_for_memory(channel);
      moved = true;
    }
  }
  // Round robin, so that no channel is always the last to get room on a full link.
  if (moved && running_.size() > 1) std::ranges::rotate(running_, running_.begin() + 1);
  return moved;
}

// Advances the channel's first collective, and activates the next one if it finishes.
bool Engine::advance_channel(Channel& channel) {
  Op& op = *channel.collectives.front();
  if (op.mismatched) return false;
  Run& run = *op.run;
  const bool moved = advance(op);
  if (!moved && run.unsent.empty()) return false;
  op.moved |= moved;
  if (moved && run.reserved_bytes) run.moved_at = Clock::now();
  if (!std::ranges::all_of(run.lanes, [&](const Lane& lane) { return lane.pass >= run.plan->passes; })) return moved;
  for (; !run.unsent.empty(); run.unsent.erase(run.unsent.begin()))
    if (!has_sent(run.unsent.begin()->first, run.unsent.begin()->second)) return moved;
  channel.spare_lanes = std::move(run.lanes);
  finish(channel.collectives.front(), Op::kSucceeded);
  channel.collectives.pop_front();
  ++channel.finished;
  if (channel.collectives.empty()) {
    std::erase(running_, &channel);
  } else {
    activate(channel);
  }
  return true;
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
    last_ticket_ = std::max(last_ticket_, run.ticket);
    return true;
  }
  // Oldest pass first, since a peer's lane may be blocked on it.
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

// Reserves the pass's memory and, in a paced plan, asks the senders for its chunks. False if it has to wait.
bool Engine::begin_pass(Op& op, Lane& lane) {
  Run& run = *op.run;
  const Plan& plan = *run.plan;
  if (!reserve_pass(op)) return false;
  if (plan.scratch_bytes && !run.scratch.data()) run.scratch = Block(run.lanes.size() * plan.scratch_bytes);
  lane.begun = true;
  if (!plan.paced) return true;
  const uint64_t offset = lane.pass * plan.stride;
  for (const Stage& stage : plan.body)
    for (const Step& step : stage)
      for (const Place& source : step.sources)
        if (source.where == Place::kPeer && step.width && step.takes_part(offset))
          write_header(op.channel->peers[source.index], frame_of(op, Kind::kReady, source, step, offset));
  return true;
}

bool Engine::advance_lane(Op& op, Lane& lane, const std::vector<Stage>& stages) {
  bool moved = false;
  for (; lane.stage < stages.size(); ++lane.stage, moved = true) {
    const Stage& stage = stages[lane.stage];
    lane.steps.resize(stage.size(), Lane::kOpen);
    bool complete = true;
    for (size_t i = 0; i < stage.size(); ++i) {
      if (lane.steps[i] != Lane::kDone) moved |= advance_step(op, lane, stage, i);
      complete &= lane.steps[i] == Lane::kDone;
    }
    if (!complete) break;
    lane.steps.clear();
    lane.postings.clear();
  }
  return moved;
}

// A send is done only when the link has let go of its source, which a later stage may overwrite.
bool Engine::advance_step(Op& op, Lane& lane, const Stage& stage, size_t index) {
  const Step& step = stage[index];
  uint64_t& state = lane.steps[index];
  if (!step.takes_part(lane.pass * op.run->plan->stride)) {
    state = Lane::kDone;
    return false;
  }
  if (step.target.where != Place::kPeer) {
    if (!try_combine(op, lane, step)) return false;
    state = Lane::kDone;
    return true;
  }
  const auto& link = peers_[op.channel->peers[step.target.index]].link;
  const bool was_open = state == Lane::kOpen;
  if (was_open) {
    if (!try_send(op, lane, stage, step)) return false;
    state = link->written();
  }
  if (link && link->borrows(state)) return was_open;
  state = Lane::kDone;
  return true;
}

// A chunk may go straight to its target if its step only receives it, and belongs to the stage that its lane is in.
Destination Engine::destination_of_chunk(int peer, const Frame& frame) {
  const auto found = channels_.find(frame.channel);
  if (found == channels_.end() || found->second.collectives.empty()) return {};
  const Channel& channel = found->second;
  const Op& op = *channel.collectives.front();
  const Run& run = *op.run;
  const Plan& plan = *run.plan;
  if (frame.number != op.number || frame.signature != plan.signature || op.mismatched || !run.opened) return {};
  if (channel.checks_lines && frame.line != run.line) return {};
  const auto lane = std::ranges::find(run.lanes, frame.offset / plan.stride, &Lane::pass);
  if (lane == run.lanes.end() || frame.offset % plan.stride || !lane->begun) return {};
  for (size_t i = 0; i < lane->steps.size(); ++i) {
    const Step& step = plan.body[lane->stage][i];
    const Place& source = step.sources[0];
    if (source.where != Place::kPeer || channel.peers[source.index] != peer || source.position != frame.label) continue;
    if (step.sources.size() > 1 || lane->steps[i] != Lane::kOpen) break;
    if (frame.total != step.bytes || frame.bytes != step.chunk_size(frame.offset)) break;
    return {&op, address(run, lane->pass, step.target)};
  }
  return {};
}

// The inbox entry that holds a frame of this step. Null if it has not arrived, or if the peer's step has another size.
ReceivedPtr* Engine::find(Op& op, Kind kind, const Place& message, const Step& step, uint64_t offset) {
  const int peer = op.channel->peers[message.index];
  for (ReceivedPtr& received : op.channel->inboxes[peer]) {
    const Frame& frame = received->frame;
    if (!is_part(frame, kind, op, message, offset)) continue;
    if (frame.total == step.bytes && (kind == Kind::kReady || frame.bytes == step.chunk_size(offset)))
      return &received;
    report_mismatch(op, peer);
    break;
  }
  return nullptr;
}

bool Engine::try_send(Op& op, Lane& lane, const Stage& stage, const Step& step) {
  Run& run = *op.run;
  const uint64_t offset = lane.pass * run.plan->stride;
  const int peer = op.channel->peers[step.target.index];
  Link* link = peers_[peer].link.get();
  if (!link) return false;
  ReceivedPtr* ready = nullptr;
  if (run.plan->paced && step.width && !(ready = find(op, Kind::kReady, step.target, step, offset))) return false;
  Frame frame = frame_of(op, Kind::kChunk, step.target, step, offset);
  frame.bytes = step.chunk_size(offset);
  if (!run.opened) frame.slot_or_ticket = run.ticket;
  const auto refilled = std::ranges::find_if(run.refilled, [&](const ReceivedPtr& received) {
    return received->from == peer && received->frame.label == frame.label && received->frame.offset == offset;
  });
  if (refilled != run.refilled.end()) {
    if (!link->write_in_place(**refilled)) return false;
    run.refilled.erase(refilled);
  } else if (const Board::Posting* posting = post(op, lane, stage, step, frame.bytes)) {
    if (!link->write_posted(frame, *posting)) return false;
  } else if (!write(peer, frame, frame.bytes ? address(run, lane.pass, step.sources[0]) : nullptr, &op)) {
    return false;
  }
  if (const uint64_t written = link->written()) run.unsent[peer] = written;
  if (ready) {
    ready->reset();
    std::erase(op.channel->inboxes[peer], nullptr);
  }
  return true;
}

// The send's chunk on the board, if it is there or if another peer on this host is still to get it too. Else null.
const Board::Posting* Engine::post(Op& op, Lane& lane, const Stage& stage, const Step& step, uint32_t bytes) {
  auto can_read = [&](const Step& send) {
    const auto& link = peers_[op.channel->peers[send.target.index]].link;
    return link && link->takes_postings(bytes);
  };
  if (step.first_twin < 0 || !can_read(step)) return nullptr;
  for (const auto& [first_twin, posting] : lane.postings)
    if (first_twin == step.first_twin) return &posting;
  int readers = 0;
  for (int twin = step.first_twin; twin >= 0 && readers < 2; twin = stage[twin].next_twin)
    readers += lane.steps[twin] == Lane::kOpen && can_read(stage[twin]);
  if (readers < 2) return nullptr;
  Board::Posting posting = board_.post(Bytes(address(*op.run, lane.pass, step.sources[0]), bytes));
  return posting ? &lane.postings.emplace_back(step.first_twin, std::move(posting)).second : nullptr;
}

// Runs a step with a local target (a copy, a receive or a reduction), if all its chunks have arrived.
bool Engine::try_combine(Op& op, const Lane& lane, const Step& step) {
  Run& run = *op.run;
  const uint64_t offset = lane.pass * run.plan->stride;
  const uint32_t bytes = step.chunk_size(offset);
  operands_.clear();
  sources_.clear();
  for (const Place& source : step.sources) {
    if (source.where != Place::kPeer) {
      if (bytes) sources_.push_back(address(run, lane.pass, source));
      continue;
    }
    ReceivedPtr* received = find(op, Kind::kChunk, source, step, offset);
    if (!received) return false;
    if (!run.opened) run.ticket = std::max(run.ticket, (*received)->frame.slot_or_ticket);
    operands_.push_back(received);
    sources_.push_back((*received)->data);
  }
  if (bytes) {
    std::byte* target = address(run, lane.pass, step.target);
    if (sources_.size() > 1) {
      Reduction reduction{target, sources_, bytes, step.divisor};
      if (step.refill >= 0) plan_refill(op, lane, step, *operands_[0], reduction);
      run.plan->kernel(reduction);
    } else {
      copy_part(target, sources_[0], bytes, step.bytes);
    }
  }
  for (ReceivedPtr* received : operands_) received->reset();
  for (const Place& source : step.sources)
    if (source.where == Place::kPeer) std::erase(op.channel->inboxes[op.channel->peers[source.index]], nullptr);
  return true;
}

// Has the reduction overwrite its operand's slot, as it reads it, with the lane's next chunk for the same peer. Each
// cache line is then written while it is still in L1, and the three memory streams hide each other's latency.
void Engine::plan_refill(Op& op, const Lane& lane, const Step& step, ReceivedPtr& operand, Reduction& reduction) {
  Run& run = *op.run;
  const Step& send = run.plan->body.front()[static_cast<size_t>(step.refill)];
  const uint64_t pass = lane.pass + run.plan->lanes;
  const uint64_t offset = pass * run.plan->stride;
  // While other channels run, flow control may delay the next pass, which would hold the slot meanwhile.
  if (!operand->reusable || running_.size() > 1) return;
  if (!send.takes_part(offset) || send.chunk_size(offset) != reduction.bytes) return;
  reduction.refill_target = operand->data;
  reduction.refill_source = address(run, pass, send.sources[0]);
  operand->frame.label = static_cast<uint32_t>(send.target.position);
  operand->frame.total = send.bytes;
  operand->frame.offset = offset;
  run.refilled.push_back(std::move(operand));
}

// Whether this is a running collective whose present steps need nothing more from a peer that is gone. That stays true
// to its end if such a peer had finished the collective.
bool Engine::may_finish(const Op& op) {
  if (!op.run || op.mismatched || op.number != op.channel->finished) return false;
  const Run& run = *op.run;
  const auto& stages = run.opened ? run.plan->body : run.plan->opening;
  for (const Lane& lane : run.lanes) {
    if (lane.pass >= run.plan->passes || lane.stage >= stages.size()) continue;
    const uint64_t offset = lane.pass * run.plan->stride;
    auto is_gone = [&](const Place& place) {
      return place.where == Place::kPeer && peers_[op.channel->peers[place.index]].gone;
    };
    auto is_lost = [&](const Place& source) {
      if (!is_gone(source)) return false;
      const auto inbox = op.channel->inboxes.find(op.channel->peers[source.index]);
      return inbox == op.channel->inboxes.end() || std::ranges::none_of(inbox->second, [&](const ReceivedPtr& chunk) {
               return is_part(chunk->frame, Kind::kChunk, op, source, offset);
             });
    };
    for (size_t i = 0; i < stages[lane.stage].size(); ++i) {
      const Step& step = stages[lane.stage][i];
      if ((i < lane.steps.size() && lane.steps[i] != Lane::kOpen) || !step.takes_part(offset)) continue;
      if (is_gone(step.target) || std::ranges::any_of(step.sources, is_lost)) return false;
    }
  }
  return true;
}

// Ranks that run different plans may each wait for a frame that the other never sends, and so never see the mismatch.
// A stalled rank therefore sends its signature to the peers that it waits for.
void Engine::send_signature(Op& op) {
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
  for (uint32_t rank : ranks) write_header(op.channel->peers[rank], frame_of(op, Kind::kCheck));
}

}  // namespace shoal
