// Send and recv. A small send goes at once, within an allowance; any other is offered, and waits for its recv.
#include <algorithm>
#include <cstring>

#include "engine.h"

namespace shoal {
namespace {

constexpr uint64_t kMaxEagerBytes = 64 << 10;
constexpr uint64_t kEagerAllowanceBytes = 1 << 20;  // what a peer may have to hold of our unmatched sends
constexpr uint64_t kBookkeepingBytes = 256;         // what it needs for each of them, beside the payload

bool matches(const Op& recv, const Parcel& send) {
  const auto sender = recv.channel->ranks.find(send.from);
  return static_cast<int64_t>(send.frame.signature) == recv.tag && sender != recv.channel->ranks.end() &&
         (recv.rank == Op::kAnyRank || recv.rank == sender->second);
}

}  // namespace

void Engine::start_send(const OpPtr& op) {
  const int index = op->channel->peers[op->rank];
  Peer& peer = peers_[index];
  peer.sends.push_back(op);
  if (!peer.link) {
    if (!peer.gone) with_output_.insert(index);
    return;
  }
  flush_transfers(index);
  if (peer.has_output()) with_output_.insert(index);
}

void Engine::start_recv(const OpPtr& op) {
  auto& sends = op->channel->unmatched_sends;
  const auto send = std::ranges::find_if(sends, [&](const ParcelPtr& parcel) { return matches(*op, *parcel); });
  if (send == sends.end()) return op->channel->unmatched_recvs.push_back(op);
  ParcelPtr parcel = std::move(*send);
  sends.erase(send);
  match(op, std::move(parcel));
}

void Engine::match(const OpPtr& recv, ParcelPtr send) {
  const Frame& frame = send->frame;
  credit(*send);
  recv->rank = recv->channel->ranks[send->from];
  recv->total = frame.total;
  recv->moved = true;
  if (frame.total > recv->bytes || frame.label != recv->dtype) return halt(*recv, send->from, frame.number);
  if (frame.kind == Kind::kEager) {
    if (frame.bytes) std::memcpy(recv->data, send->data, frame.bytes);
    return finish(recv, Op::kSucceeded);
  }
  peers_[send->from].accepted[frame.number] = recv;
  note(send->from, {.kind = Kind::kAccept, .number = frame.number});
}

void Engine::credit(const Parcel& send) {
  if (send.frame.kind != Kind::kEager) return;
  uint64_t& owed = peers_[send.from].eager_received_bytes;
  owed += send.frame.bytes + kBookkeepingBytes;
  if (owed >= kEagerAllowanceBytes / 8) note(send.from, {.kind = Kind::kCredit, .total = std::exchange(owed, 0)});
}

void Engine::on_transfer_frame(ParcelPtr parcel) {
  const Frame& frame = parcel->frame;
  Peer& peer = peers_[parcel->from];
  if (frame.kind == Kind::kCredit) {
    peer.eager_sent_bytes -= std::min(frame.total, peer.eager_sent_bytes);
  } else if (frame.kind == Kind::kAccept) {
    if (auto send = peer.offered.extract(frame.number)) {
      peer.streams.push_back(std::move(send.mapped()));
      with_output_.insert(parcel->from);
    }
  } else if (frame.kind == Kind::kStream) {
    const auto found = peer.accepted.find(frame.number);
    if (found == peer.accepted.end()) return;  // the recv has failed
    Op& recv = *found->second;
    if (frame.total != recv.total || frame.offset != recv.moved_bytes) throw ProtocolError("a piece out of order");
    if (frame.bytes) std::memcpy(recv.data + frame.offset, parcel->data, frame.bytes);
    recv.moved = true;
    recv.moved_bytes += frame.bytes;
    if (recv.moved_bytes < recv.total) return;
    finish(found->second, Op::kSucceeded);
    peer.accepted.erase(found);
  } else {
    if (frame.kind == Kind::kEager && frame.bytes != frame.total) throw ProtocolError("a part of an eager send");
    Channel* channel = channel_for_frame(frame.channel);
    if (!channel) return credit(*parcel);
    auto& recvs = channel->unmatched_recvs;
    const auto found = std::ranges::find_if(recvs, [&](const OpPtr& recv) { return matches(*recv, *parcel); });
    if (found == recvs.end()) return channel->unmatched_sends.push_back(std::move(parcel));
    const OpPtr recv = *found;
    recvs.erase(found);
    match(recv, std::move(parcel));
  }
}

bool Engine::flush_transfers(int index) {
  Peer& peer = peers_[index];
  const uint64_t max_payload = peer.link->max_payload_bytes();
  bool moved = false;
  for (; !peer.sends.empty(); peer.sends.pop_front(), moved = true) {
    const OpPtr& send = peer.sends.front();
    const uint64_t cost = send->bytes + kBookkeepingBytes;
    const bool eager =
        send->bytes <= std::min(kMaxEagerBytes, max_payload) && peer.eager_sent_bytes + cost <= kEagerAllowanceBytes;
    const Frame frame{.kind = eager ? Kind::kEager : Kind::kOffer,
                      .bytes = eager ? static_cast<uint32_t>(send->bytes) : 0,
                      .channel = send->channel_id,
                      .number = send->id,
                      .signature = static_cast<uint64_t>(send->tag),
                      .label = send->dtype,
                      .total = send->bytes};
    if (!write(index, frame, send->data)) return moved;
    if (eager) {
      peer.eager_sent_bytes += cost;
      finish(send, Op::kSucceeded);
    } else {
      peer.offered[send->id] = send;
    }
  }
  if (peer.streams.empty()) return moved;

  // One piece, and then it is the next stream's turn.
  const OpPtr send = peer.streams.front();
  const Frame frame{.kind = Kind::kStream,
                    .bytes = static_cast<uint32_t>(std::min(max_payload, send->bytes - send->moved_bytes)),
                    .number = send->id,
                    .total = send->bytes,
                    .offset = send->moved_bytes};
  if (!write(index, frame, send->data + frame.offset)) return moved;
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
