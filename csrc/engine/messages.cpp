// Messages: parts of any size, sent to a port, and kept there until a thread takes them.
#include <algorithm>
#include <cstring>

#include "engine.h"

namespace shoal {
namespace {

constexpr uint64_t kControlPort = 0;
constexpr uint64_t kMaxSmallBytes = 32 << 10;  // fits one frame of any link
constexpr uint64_t kMaxParts = 1 << 22;
constexpr auto kCopyAfter = std::chrono::milliseconds(3);  // without progress: the sender copies the rest and returns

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

void copy_unsent(OutgoingMessage& message) {
  message.owned = gather(message.pieces, message.frame.total - message.frame.offset);
  message.pieces = {Bytes(message.owned.data(), message.owned.size())};
}

std::unique_ptr<IncomingMessage> begin_message(const Received& received) {
  const Frame& frame = received.frame;
  if (frame.label == 0 || frame.label > kMaxParts || frame.total > kMaxMessageBytes + kMaxParts * sizeof(uint64_t) ||
      frame.total < frame.label * sizeof(uint64_t))
    throw ProtocolError("a message of an impossible size");
  auto incoming = std::make_unique<IncomingMessage>();
  incoming->frame = frame;
  incoming->frame.offset = 0;
  incoming->sizes.resize(frame.label);
  incoming->message.from = received.from;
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
void append_piece(IncomingMessage& incoming, Bytes bytes) {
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

std::string last_words(std::string_view message) {
  const uint64_t size = message.size(), total = sizeof size + size;
  const Frame frame{.kind = Kind::kMessage,
                    .bytes = static_cast<uint32_t>(total),
                    .channel = kControlPort,
                    .label = 1,
                    .total = total};
  std::string words(reinterpret_cast<const char*>(&frame), sizeof frame);
  return words.append(reinterpret_cast<const char*>(&size), sizeof size).append(message);
}

uint64_t Engine::send_message(int index, uint64_t port, std::vector<Bytes> parts) {
  std::vector<uint64_t> sizes;
  uint64_t bytes = 0;
  for (Bytes part : parts) bytes += sizes.emplace_back(part.size());
  if (bytes > kMaxMessageBytes || parts.size() > kMaxParts) throw std::length_error("the message is too large");
  if (index == kSelf) {
    send_to_self(port, parts);
    return 0;
  }
  auto message = std::make_shared<OutgoingMessage>();
  Frame& frame = message->frame;
  frame = {
      .kind = Kind::kMessage,
      .channel = port,
      .label = static_cast<uint32_t>(parts.size()),
      .total = bytes + sizes.size() * sizeof(uint64_t)};
  message->pieces.push_back(std::as_bytes(std::span(sizes)));
  std::ranges::copy_if(parts, std::back_inserter(message->pieces), [](Bytes part) { return !part.empty(); });
  const bool small = frame.total <= kMaxSmallBytes;
  if (small) copy_unsent(*message);

  Lock held = lock();
  if (peers_.at(index).gone || closed_) return 0;
  (small ? peers_[index].small_messages : peers_[index].large_messages).push_back(message);
  peers_[index].queued_bytes += frame.total;
  flush_output(index);
  mark_output(index);

  // The peer may be freed whenever the mutex is released.
  auto sent_or_dropped = [&] { return frame.offset == frame.total || peers_[index].gone || closed_; };
  if (!small) {
    Waiter waiter;
    uint64_t before;
    do {
      before = frame.offset;
    } while (!wait_as_caller(held, waiter, Clock::now() + kCopyAfter, std::ref(sent_or_dropped)) &&
             frame.offset > before);
    if (!sent_or_dropped()) {
      message->paused = true;
      held.unlock();
      try {
        copy_unsent(*message);
      } catch (const std::bad_alloc&) {
        held.lock();
        end_link_for_memory(index, kNoMemoryToSend);
        throw;
      }
      held.lock();
      message->paused = false;
    }
  }
  hand_over();
  return peers_[index].queued_bytes;
}

// Bypasses the link, so that a lack of memory is the sender's error.
void Engine::send_to_self(uint64_t port, const std::vector<Bytes>& parts) {
  Message message{.from = kSelf, .parts = {}};
  for (Bytes part : parts) message.parts.emplace_back(part);
  Lock held = lock();
  if (closed_) return;
  deliver(port, std::move(message));
  hand_over();
}

bool Engine::flush_messages(int index) {
  Peer& peer = peers_[index];
  bool moved = false;
  for (; !peer.small_messages.empty(); peer.small_messages.pop_front(), moved = true)
    if (!write_piece(index, *peer.small_messages.front())) return moved;
  if (peer.large_messages.empty() || !write_piece(index, *peer.large_messages.front())) return moved;
  if (peer.large_messages.front()->pieces.empty()) {
    peer.large_messages.pop_front();
    for (Waiter* caller = callers_.first(); caller; caller = caller->next)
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

void Engine::on_message_frame(const Received& received) {
  const Frame& frame = received.frame;
  std::unique_ptr<IncomingMessage> whole;
  auto& incoming = frame.bytes == frame.total ? whole : peers_[received.from].incoming;
  if (!incoming) incoming = begin_message(received);
  if (frame.offset != incoming->frame.offset || frame.total != incoming->frame.total)
    throw ProtocolError("a piece out of order");
  append_piece(*incoming, Bytes(received.data, frame.bytes));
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
  std::list<Message> node;  // made first, so that a failure leaves no empty queue behind
  node.push_back(std::move(message));
  auto& queue = ports_[port];
  queue.splice(queue.end(), node);
  // Wakes a thread only if messages outnumber the threads that are awake. The newest waiter has the warmest cache.
  size_t awake = 0;
  Waiter* sleeping = nullptr;
  for (Waiter* caller = callers_.first(); caller; caller = caller->next) {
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
  auto done = [&] { return ports_.contains(port) || is_closed(); };
  wait_as_caller(held, waiter, deadline, std::ref(done));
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
  for (Waiter* caller = callers_.first(); caller; caller = caller->next)
    if (caller->port == port) wake(*caller);
}

uint64_t Engine::queued_bytes(int peer) {
  Lock held = lock();
  return peers_.at(peer).queued_bytes;
}

}  // namespace shoal
