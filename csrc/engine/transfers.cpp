// Send and recv. A small send is eager: it goes at once, within a per-peer allowance. Any other is a rendezvous:
// it is offered, and its data stays at the sender until the matching recv accepts it.
#include <algorithm>

#include "copy.h"
#include "engine.h"

namespace shoal {
namespace {

constexpr uint64_t kMaxEagerBytes = 64 << 10;
constexpr uint64_t kEagerAllowanceBytes = 1 << 20;  // what a peer may have to hold of our unmatched sends
constexpr uint64_t kBookkeepingBytes = 256;         // what it needs for each of them, beside the payload

int peer_of(const Channel& channel, const Op& op) {
  return op.rank == Op::kAnyRank ? kAnyPeer : channel.peers[op.rank];
}

UnmatchedRecvs::Key key_of(const Op& recv) { return {recv.tag, peer_of(*recv.channel, recv), recv.id}; }

}  // namespace

void Engine::start_send(const OpPtr& op) {
  const int index = op->channel->peers[op->rank];
  Peer& peer = peers_[index];
  if (peer.gone) return;
  peer.sends.push_back(op);
  if (peer.link) flush_transfers(index);
  mark_output(index);
}

// The send that waits for this recv, if one does.
ReceivedPtr Engine::take_send(Channel& channel, const Op& recv) {
  while (ReceivedPtr send = channel.unmatched_sends.take(recv.tag, peer_of(channel, recv))) {
    credit(send->from, send->frame);
    if (channel.ranks.contains(send->from)) return send;
  }
  return nullptr;
}

void Engine::start_recv(const OpPtr& op, ReceivedPtr send) {
  if (send) return match(op, std::move(send));
  op->channel->unmatched_recvs.add(key_of(*op), op);
}

void Engine::match(const OpPtr& recv, ReceivedPtr send) {
  const Frame& frame = send->frame;
  recv->rank = recv->channel->ranks[send->from];
  recv->total = frame.total;
  recv->moved = true;
  Totals::on_heard(*recv);
  if (!recv->fits(frame)) return report_mismatch(*recv, send->from, frame.number);
  if (frame.kind == Kind::kEager) {
    copy_part(recv->data, send->data, frame.bytes, frame.total);
    return finish(recv, Op::kSucceeded);
  }
  if (peers_[send->from].gone) return;
  peers_[send->from].accepted[recv->send_id = frame.number] = recv;
  write_header(send->from, {.kind = Kind::kAccept, .number = frame.number});
}

// Another peer's send could take a recv from any rank while this one is still arriving.
Destination Engine::destination_of_eager(int index, const Frame& frame) {
  const auto channel = channels_.find(frame.channel);
  if (channel == channels_.end()) return {};
  const Op* recv = channel->second.unmatched_recvs.peek(static_cast<int64_t>(frame.signature), index);
  return recv && recv->rank != Op::kAnyRank && recv->fits(frame) ? Destination{recv, recv->data} : Destination();
}

Destination Engine::destination_of_piece(int index, const Frame& frame) {
  const auto found = peers_[index].accepted.find(frame.number);
  if (found == peers_[index].accepted.end()) return {};
  const Op& recv = *found->second;
  if (frame.total != recv.total || frame.offset != recv.moved_bytes) return {};
  return {&recv, recv.data + frame.offset};
}

// Tells the sender, now and then, how much of its eager allowance is free again. Never throws.
void Engine::credit(int index, const Frame& send) {
  if (send.kind != Kind::kEager) return;
  uint64_t& owed = peers_[index].eager_received_bytes;
  owed += send.bytes + kBookkeepingBytes;
  if (owed < kEagerAllowanceBytes / 8) return;
  try {
    write_header(index, {.kind = Kind::kCredit, .total = owed});
    owed = 0;
  } catch (const std::bad_alloc&) {
    // It stays owed, and goes with the next credit.
  }
}

void Engine::on_transfer_frame(ReceivedPtr received) {
  const Frame& frame = received->frame;
  Peer& peer = peers_[received->from];
  if (frame.kind == Kind::kCredit) {
    peer.take_credit(frame.total);
  } else if (frame.kind == Kind::kAccept) {
    if (const auto send = peer.offered.find(frame.number); send != peer.offered.end()) {
      Totals::on_heard(*send->second);
      peer.streams.push_back(send->second);
      peer.offered.erase(send);
      mark_output(received->from);
    }
  } else if (frame.kind == Kind::kStream) {
    const auto found = peer.accepted.find(frame.number);
    if (found == peer.accepted.end()) return;  // the recv has failed
    Op& recv = *found->second;
    if (frame.total != recv.total || frame.offset != recv.moved_bytes) throw ProtocolError("a piece out of order");
    copy_part(recv.data + frame.offset, received->data, frame.bytes, frame.total);
    recv.moved = true;
    recv.moved_bytes += frame.bytes;
    if (recv.moved_bytes < recv.total) return;
    finish(found->second, Op::kSucceeded);
    peer.accepted.erase(found);
  } else {
    if (frame.kind == Kind::kEager && frame.bytes != frame.total) throw ProtocolError("a part of an eager send");
    Channel* channel = channel_for_frame(frame.channel);
    if (!channel) return credit(received->from, frame);
    const auto tag = static_cast<int64_t>(frame.signature);
    const bool is_member = channel->ranks.contains(received->from);
    const OpPtr recv = is_member ? channel->unmatched_recvs.take(tag, received->from) : nullptr;
    if (!recv) return channel->unmatched_sends.add(std::move(received));
    credit(received->from, frame);
    match(recv, std::move(received));
  }
}

// Writes the queued sends and one piece of one accepted send, and finishes the sends that have left this host.
bool Engine::flush_transfers(int index) {
  Peer& peer = peers_[index];
  bool moved = false;
  OpPtr send;
  try {
    for (; !peer.sends.empty(); peer.sends.pop_front(), moved = true)
      if ((send = peer.sends.front())->channel && !write_send(index, send)) break;
    while (!peer.streams.empty() && !peer.streams.front()->channel) peer.streams.pop_front();
    if (peer.sends.empty() && !peer.streams.empty()) moved |= write_stream_piece(index, send = peer.streams.front());
  } catch (const std::bad_alloc&) {
    fail_for_memory(*send->channel);
    return true;
  }
  for (; !peer.unsent.empty() && has_sent(index, peer.unsent.front().second); peer.unsent.pop_front(), moved = true)
    if ((send = peer.unsent.front().first)->channel) finish(send, Op::kSucceeded);
  return moved;
}

// Writes a small send whole, and offers any other.
bool Engine::write_send(int index, const OpPtr& send) {
  Peer& peer = peers_[index];
  const uint64_t cost = send->bytes + kBookkeepingBytes;
  const bool eager = send->bytes <= std::min<uint64_t>(kMaxEagerBytes, peer.link->max_payload_bytes()) &&
                     peer.eager_sent_bytes + cost <= kEagerAllowanceBytes;
  const Frame frame{.kind = eager ? Kind::kEager : Kind::kOffer,
                    .bytes = eager ? static_cast<uint32_t>(send->bytes) : 0,
                    .channel = send->channel_id,
                    .number = send->id,
                    .signature = static_cast<uint64_t>(send->tag),
                    .label = send->dtype,
                    .total = send->bytes};
  if (!write(index, frame, send->data, send.get())) return false;
  if (eager) {
    peer.eager_sent_bytes += cost;
    finish_once_sent(index, send);
  } else {
    peer.offered[send->id] = send;
  }
  return true;
}

// Writes one piece of the first stream, which then goes to the back of the queue.
bool Engine::write_stream_piece(int index, const OpPtr& send) {
  Peer& peer = peers_[index];
  const uint64_t max_payload = peer.link->max_payload_bytes();
  const Frame frame{.kind = Kind::kStream,
                    .bytes = static_cast<uint32_t>(std::min(max_payload, send->bytes - send->moved_bytes)),
                    .number = send->id,
                    .total = send->bytes,
                    .offset = send->moved_bytes};
  if (!write(index, frame, send->data + frame.offset, send.get())) return false;
  peer.streams.pop_front();
  send->moved = true;
  send->moved_bytes += frame.bytes;
  if (send->moved_bytes < send->bytes) {
    peer.streams.push_back(send);
  } else {
    finish_once_sent(index, send);
  }
  return true;
}

void Engine::finish_once_sent(int index, const OpPtr& send) {
  Peer& peer = peers_[index];
  if (const uint64_t written = peer.link->written()) {
    peer.unsent.emplace_back(send, written);
  } else {
    finish(send, Op::kSucceeded);
  }
}

// Makes sure that no frame finds this pending send or recv.
void Engine::withdraw(const OpPtr& op) {
  op->channel->unmatched_recvs.remove(key_of(*op));
  if (op->rank == Op::kAnyRank) return;
  Peer& peer = peers_[op->channel->peers[op->rank]];
  peer.offered.erase(op->id);
  peer.accepted.erase(op->send_id);
}

}  // namespace shoal
