// What the engine does when an allocation fails.
//
// - Work for a channel (starting or advancing an op, keeping one of its frames) fails that channel with
//   kOutOfMemory. The links stay up, so that Python can tell the other ranks, and other channels go on.
// - A message belongs to no op that could fail in its place, and must not vanish unnoticed. If one cannot be sent on
//   or received, its link is closed, and both ends report why.
// - Waiting, finishing an op, failing a channel and closing a link need no memory.
//
// So std::bad_alloc never leaves `progress` or `tick`, and no failed allocation is retried in a loop.
#include "engine.h"

namespace shoal {

void Engine::fail_for_memory(Channel& channel) {
  fail(channel, Op::kOutOfMemory);
  Block::release_pool();  // Python needs memory to raise the error and to tell the peers
}

void Engine::end_link_for_memory(int index, std::string_view reason) {
  for (auto& [id, channel] : channels_)
    if (channel.ranks.contains(index)) fail(channel, Op::kOutOfMemory);
  peers_[index].incoming.reset();
  Block::release_pool();
  try {
    write(index, {.kind = Kind::kOutOfMemory}, nullptr);
  } catch (const std::bad_alloc&) {
    // Without this notice, as on a link that is full, the peer takes the link's end for a crash.
  }
  end_link(index, reason);
}

void Engine::lose_message(int index) {
  if (index == kSelf) throw std::bad_alloc();  // the link to this process never ends
  Lock held = lock();
  end_link_for_memory(index, kNoMemoryToReceive);
}

// Fails the channel that needed the frame. Throws std::bad_alloc if the link has to end instead.
void Engine::on_frame_lost(int index, const Frame& frame) {
  Peer& peer = peers_[index];
  switch (frame.kind) {
    case Kind::kChunk:
    case Kind::kReady:
    case Kind::kCheck:
    case Kind::kEager:
    case Kind::kOffer:
      channel_for_frame(frame.channel);  // makes it, if need be. One that has failed may still hold the frame.
      if (const auto found = channels_.find(frame.channel); found != channels_.end()) fail_for_memory(found->second);
      return credit(index, frame);
    case Kind::kAccept:
    case Kind::kStream: {
      const auto& ops = frame.kind == Kind::kAccept ? peer.offered : peer.accepted;
      if (const auto op = ops.find(frame.number); op != ops.end()) fail_for_memory(*op->second->channel);
      return;
    }
    case Kind::kCredit:
      return peer.take_credit(frame.total);
    case Kind::kHeartbeat:
      return;
    case Kind::kMessage:
    case Kind::kOutOfMemory:
      throw std::bad_alloc();
  }
}

}  // namespace shoal
