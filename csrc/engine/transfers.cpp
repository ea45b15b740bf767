// Send and recv. A small send is eager: it goes at once, within a per-peer allowance. Any other is a rendezvous:
// it is offered, and its data stays at the sender until the matching recv accepts it.
#include <algorithm>
#include <cstring>

#include "engine.h"

namespace shoal {
namespace {

constexpr uint64_t kMaxEagerBytes = 64 << 10;
constexpr uint64_t kEagerAllowanceBytes = 1 << 20;  // what a peer may have to hold of our unmatched sends
constexpr uint64_t kBookkeepingBytes = 256;         // what it needs for each of them, beside the payload

bool matches(const Op& recv, const Received& send) {
  const auto sender = recv.channel->ranks.find(send.from);
  return static_cast<int64_t>(send.frame.signature) == recv.tag && sender != recv.channel->ranks.end() &&
         (recv.rank == Op::kAnyRank || recv.rank == sender->second);
}

}  // namespace

void Engine::start_send(const OpPtr& op) {
  const int index = op->channel->peers[op->rank];
  Peer& peer = peers_[index];
  peer.sends.push_back(op);
  if (peer.link) flush_transfers(index);
  mark_output(index);
}

void Engine::start_recv(const OpPtr& op) {
  auto& sends = op->channel->unmatched_sends;
  const auto send = std::ranges::find_if(sends, [&](const ReceivedPtr& received) { return matches(*op, *received); });
  if (send == sends.end()) return op->channel->unmatched_recvs.push_back(op);
  ReceivedPtr received = std::move(*send);
  sends.erase(send);
  match(op, std::move(received));
}

void Engine::match(const OpPtr& recv, ReceivedPtr send) {
  const Frame& frame = send->frame;
  credit(send->from, frame);
  recv->rank = recv->channel->ranks[send->from];
  recv->total = frame.total;
  recv->moved = true;
  if (frame.total > recv->bytes || frame.label != recv->dtype) return report_mismatch(*recv, send->from, frame.number);
  if (frame.kind == Kind::kEager) {
    if (frame.bytes) std::memcpy(recv->data, send->data, frame.bytes);
    return finish(recv, Op::kSucceeded);
  }
  peers_[send->from].accepted[frame.number] = recv;
  write_header(send->from, {.kind = Kind::kAccept, .number = frame.number});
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
      peer.streams.push_back(send->second);
      peer.offered.erase(send);
      mark_output(received->from);
    }
  } else if (frame.kind == Kind::kStream) {
    const auto found = peer.accepted.find(frame.number);
    if (found == peer.accepted.end()) return;  // the recv has failed
    Op& recv = *found->second;
    if (frame.total != recv.total || frame.offset != recv.moved_bytes) throw ProtocolError("a piece out of order");
    if (frame.bytes) std::memcpy(recv.data + frame.offset, received->data, frame.bytes);
    recv.moved = true;
    recv.moved_bytes += frame.bytes;
    if (recv.moved_bytes < recv.total) return;
    finish(found->second, Op::kSucceeded);
    peer.accepted.erase(found);
  } else {
    if (frame.kind == Kind::kEager && frame.bytes != frame.total) throw ProtocolError("a part of an eager send");
    Channel* channel = channel_for_frame(frame.channel);
    if (!channel) return credit(received->from, frame);
    auto& recvs = channel->unmatched_recvs;
    const auto found = std::ranges::find_if(recvs, [&](const OpPtr& recv) { return matches(*recv, *received); });
    if (found == recvs.end()) return channel->unmatched_sends.push_back(std::move(received));
    const OpPtr recv = *found;
    recvs.erase(found);
    match(recv, std::move(received));
  }
}

// Writes the queued sends, and one piece of one accepted send.
bool Engine::flush_transfers(int index) {
  Peer& peer = peers_[index];
  bool moved = false;
  OpPtr send;
  try {
    for (; !peer.sends.empty(); peer.sends.pop_front(), moved = true)
      if (!write_send(index, send = peer.sends.front())) return moved;
    return (!peer.streams.empty() && write_stream_piece(index, send = peer.streams.front())) || moved;
  } catch (const std::bad_alloc&) {
    fail_for_memory(*send->channel);
    return true;
  }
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
  if (!write(index, frame, send->data)) return false;
  if (eager) {
    peer.eager_sent_bytes += cost;
    finish(send, Op::kSucceeded);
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
  if (!write(index, frame, send->data + frame.offset)) return false;
  peer.streams.pop_front();
  send->moved = true;
  send->moved_bytes += frame.bytes;
  if (send->moved_bytes < send->bytes) {
    peer.streams.push_back(send);
  } else {
    finish(send, Op::kSucceeded);
  }
  return true;
}

// Takes a pending send or recv out of every queue.
void Engine::withdraw(const OpPtr& op) {
  std::erase(op->channel->unmatched_recvs, op);
  if (op->rank == Op::kAnyRank) return;
  Peer& peer = peers_[op->channel->peers[op->rank]];
  std::erase(peer.sends, op);
  std::erase(peer.streams, op);
  peer.offered.erase(op->id);
  std::erase_if(peer.accepted, [&](const auto& entry) { return entry.second == op; });
}

}  // namespace shoal
