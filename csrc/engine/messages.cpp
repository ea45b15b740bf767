// Messages: parts of any size, sent to a port, and kept there until a thread takes them.
#include <algorithm>
#include <cstring>

#include "engine.h"

namespace shoal {
namespace {

constexpr uint64_t kControlPort = 0;
constexpr uint64_t kMaxSmallBytes = 32 << 10;  // fits one frame of any link
constexpr uint64_t kMaxParts = 1 << 22;
constexpr auto kPatience = std::chrono::milliseconds(3);  // with a stalled peer, before the rest is copied

// Copies the first `bytes` of the pieces.
Block gather(const std::deque<Bytes>& pieces, uint64_t bytes) {
  Block block(bytes);
  uint64_t filled = 0;
  for (auto piece = pieces.begin(); filled < bytes; ++piece) {
    const size_t size = std::min<uint64_t>(piece->size(), bytes - filled);
    std::memcpy(block.data() + filled, piece->data(), size);
    filled += size;
  }
  return block;
}

void own_the_rest(OutgoingMessage& message) {
  message.owned = gather(message.pieces, message.frame.total - message.frame.offset);
  message.pieces = {Bytes(message.owned.data(), message.owned.size())};
}

std::unique_ptr<IncomingMessage> begin_message(const Parcel& parcel) {
  const Frame& frame = parcel.frame;
  if (frame.label == 0 || frame.label > kMaxParts || frame.total > kMaxMessageBytes + kMaxParts * sizeof(uint64_t) ||
      frame.total < frame.label * sizeof(uint64_t))
    throw ProtocolError("a message of an impossible size");
  auto incoming = std::make_unique<IncomingMessage>();
  incoming->frame = frame;
  incoming->frame.offset = 0;
  incoming->sizes.resize(frame.label);
  incoming->message.from = parcel.from;
  return incoming;
}

void allocate_parts(IncomingMessage& incoming) {
  uint64_t left = incoming.frame.total - incoming.sizes.size() * sizeof(uint64_t);
  for (uint64_t size : incoming.sizes) {
    if (size > left) throw ProtocolError("a message whose parts exceed it");
    left -= size;
  }
  if (left) throw ProtocolError("a message whose parts fall short of it");
  for (uint64_t size : incoming.sizes) incoming.message.parts.emplace_back(size);
}

// Part 0 is the table of sizes.
void absorb(IncomingMessage& incoming, Bytes bytes) {
  incoming.frame.offset += bytes.size();
  while (!bytes.empty()) {
    std::span<std::byte> part = std::as_writable_bytes(std::span(incoming.sizes));
    if (incoming.part > 0) {
      const Block& block = incoming.message.parts[incoming.part - 1];
      part = {block.data(), block.size()};
    }
    const size_t size = std::min(bytes.size(), part.size() - incoming.filled);
    std::memcpy(part.data() + incoming.filled, bytes.data(), size);
    bytes = bytes.subspan(size);
    if ((incoming.filled += size) < part.size()) return;
    if (incoming.part++ == 0) allocate_parts(incoming);
    incoming.filled = 0;
  }
}

}  // namespace

uint64_t Engine::send_message(int index, uint64_t port, std::vector<Bytes> parts) {
  std::vector<uint64_t> sizes;
  uint64_t bytes = 0;
  for (Bytes part : parts) bytes += sizes.emplace_back(part.size());
  if (bytes > kMaxMessageBytes || parts.size() > kMaxParts) throw std::length_error("the message is too large");
  auto message = std::make_shared<OutgoingMessage>();
  Frame& frame = message->frame;
  frame = {
      .kind = Kind::kMessage, .channel = port, .label = parts.size(), .total = bytes + sizes.size() * sizeof(uint64_t)};
  message->pieces.push_back(std::as_bytes(std::span(sizes)));
  std::ranges::copy_if(parts, std::back_inserter(message->pieces), [](Bytes part) { return !part.empty(); });
  const bool small = frame.total <= kMaxSmallBytes;
  if (small) own_the_rest(*message);

  Lock held = lock();
  Peer& peer = peer_at(index);
  if (peer.gone || closed_) return 0;
  (small ? peer.small_messages : peer.large_messages).push_back(message);
  peer.queued_bytes += frame.total;
  flush_output(index);
  if (index == kSelf) poll_link(index);
  if (peer.has_output()) with_output_.insert(index);

  auto left_our_hands = [&] { return frame.offset == frame.total || peer.gone || closed_; };
  if (!small) {
    Waiter waiter;
    uint64_t before;
    do {
      before = frame.offset;
    } while (!wait_as_caller(held, waiter, Clock::now() + kPatience, left_our_hands) && frame.offset > before);
    if (!left_our_hands()) {
      message->paused = true;
      held.unlock();
      try {
        own_the_rest(*message);
      } catch (const std::bad_alloc&) {
        held.lock();
        end_link(index, "could not be sent a message, for lack of memory");
        throw;
      }
      held.lock();
      message->paused = false;
    }
  }
  hand_over();
  return peer.queued_bytes;
}

bool Engine::flush_messages(int index) {
  Peer& peer = peers_[index];
  bool moved = false;
  for (; !peer.small_messages.empty(); peer.small_messages.pop_front(), moved = true)
    if (!write_piece(index, *peer.small_messages.front())) return moved;
  if (peer.large_messages.empty() || !write_piece(index, *peer.large_messages.front())) return moved;
  if (peer.large_messages.front()->pieces.empty()) {
    peer.large_messages.pop_front();
    for (Waiter* caller : callers_)
      if (!caller->op && !caller->port) wake(*caller);  // its sender is among these
  }
  return true;
}

bool Engine::write_piece(int index, OutgoingMessage& message) {
  if (message.paused) return false;
  Frame& frame = message.frame;
  const uint64_t left = frame.total - frame.offset;
  const Bytes next = message.pieces.front();
  Block gathered;
  if (next.size() < std::min(left, kMaxSmallBytes)) gathered = gather(message.pieces, std::min(left, kMaxSmallBytes));
  const Bytes payload = gathered.data() ? Bytes(gathered.data(), gathered.size()) : next;
  frame.bytes = static_cast<uint32_t>(std::min<uint64_t>(payload.size(), peers_[index].link->max_payload_bytes()));
  if (!write(index, frame, payload.data())) return false;
  frame.offset += frame.bytes;
  peers_[index].queued_bytes -= frame.bytes;
  for (size_t sent = frame.bytes; sent > 0;) {
    Bytes& piece = message.pieces.front();
    const size_t size = std::min(sent, piece.size());
    sent -= size;
    piece = piece.subspan(size);
    if (piece.empty()) message.pieces.pop_front();
  }
  return true;
}

void Engine::on_message_frame(const Parcel& parcel) {
  const Frame& frame = parcel.frame;
  std::unique_ptr<IncomingMessage> whole;
  auto& incoming = frame.bytes == frame.total ? whole : peers_[parcel.from].incoming;
  if (!incoming) incoming = begin_message(parcel);
  if (frame.offset != incoming->frame.offset || frame.total != incoming->frame.total)
    throw ProtocolError("a piece out of order");
  absorb(*incoming, Bytes(parcel.data, frame.bytes));
  if (incoming->frame.offset < frame.total) return;
  deliver(frame.channel, std::move(incoming->message));
  incoming.reset();
}

void Engine::deliver(uint64_t port, Message message) {
  if (port == kControlPort) {
    const Block& head = message.parts[0];
    std::string text(reinterpret_cast<const char*>(head.data()), head.size());
    return report({.type = Event::kControl, .peer = message.from, .text = std::move(text)});
  }
  if (closed_ports_.contains(port)) return;
  auto& queue = ports_[port];
  queue.push_back(std::move(message));
  // Wakes a thread only if those that are awake will not do. The last to arrive has the warmest cache.
  size_t awake = 0;
  Waiter* sleeping = nullptr;
  for (Waiter* caller : callers_) {
    if (caller->port != port) continue;
    awake += !caller->asleep;
    if (caller->asleep) sleeping = caller;
  }
  if (sleeping && awake < queue.size()) wake(*sleeping);
}

std::optional<Message> Engine::receive_message(uint64_t port, Clock::time_point deadline, bool& closed) {
  Lock held = lock();
  auto is_closed = [&] { return closed_ || closed_ports_.contains(port); };
  Waiter waiter{.port = port};
  wait_as_caller(held, waiter, deadline, [&] { return ports_.contains(port) || is_closed(); });
  closed = is_closed();
  return pop_message(port);
}

std::optional<Message> Engine::take_message(uint64_t port) {
  Lock held = lock();
  return pop_message(port);
}

std::optional<Message> Engine::pop_message(uint64_t port) {
  const auto queue = ports_.find(port);
  if (queue == ports_.end()) return std::nullopt;
  Message message = std::move(queue->second.front());
  queue->second.pop_front();
  if (queue->second.empty()) ports_.erase(queue);
  return message;
}

void Engine::close_port(uint64_t port) {
  Lock held = lock();
  closed_ports_.add(port);
  ports_.erase(port);
  for (Waiter* caller : callers_)
    if (caller->port == port) wake(*caller);
}

uint64_t Engine::queued_bytes(int peer) {
  Lock held = lock();
  return peer_at(peer).queued_bytes;
}

}  // namespace shoal
