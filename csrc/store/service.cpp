// Clients, slots, and the calls that are answered at once. Those that block are in waits.cpp.
#include "service.h"

#include <charconv>

namespace shoal::store {
namespace {

// Twice as long as a client keeps resending a write (RESEND_S in session.py).
constexpr auto kSlotMemory = std::chrono::minutes(10);

Value share(std::string text) { return std::make_shared<std::string>(std::move(text)); }

}  // namespace

int Service::socket_of(const Id& slot) const {
  auto found = slots_.find(slot);
  return found == slots_.end() ? -1 : found->second.socket;
}

Slot& Service::attach(const Hello& hello, int socket) {
  auto [place, is_new] = clients_.try_emplace(hello.client);
  Client& client = place->second;
  if (is_new) {
    client.id = hello.client;
    client.is_member = hello.is_member;
    members_ += client.is_member;
    members_ever_ += client.is_member;
  }
  client_expiries_.erase({client.expiry, &client});
  ++client.connections;

  Slot& slot = slots_[hello.slot];
  slot.id = hello.slot;
  slot.client = &client;
  slot.socket = socket;
  set_deadline(slot, kNever);
  return slot;
}

void Service::detach(Slot& slot, Clock::duration grace) {
  unblock(slot);
  Client& client = *slot.client;
  slot.client = nullptr;
  slot.socket = -1;
  Time now = Clock::now();
  set_deadline(slot, now + kSlotMemory);
  if (--client.connections == 0) {
    client.expiry = now + grace;
    client_expiries_.emplace(client.expiry, &client);
  }
}

void Service::leave(Slot& slot, bool whole_client) {
  Client& client = *slot.client;
  detach(slot, {});
  set_deadline(slot, Clock::now());
  if (whole_client) end_client(client);
  resume_woken();
}

void Service::end_client(Client& client) {
  while (!client.ephemeral_keys.empty()) erase(std::string(*client.ephemeral_keys.begin()));
  members_ -= client.is_member;
  client.is_member = false;
}

void Service::expire(Time now) {
  while (!slot_deadlines_.empty() && slot_deadlines_.begin()->first <= now) {
    Slot& slot = *slot_deadlines_.begin()->second;
    if (slot.blocked) {
      finish(slot, timed_out(*slot.blocked));
    } else {
      set_deadline(slot, kNever);
      end_watch(slot);
      slots_.erase(Id(slot.id));
    }
  }
  while (!client_expiries_.empty() && client_expiries_.begin()->first <= now) {
    Client& client = *client_expiries_.extract(client_expiries_.begin()).value().second;
    end_client(client);
    clients_.erase(Id(client.id));
  }
  resume_woken();
}

Time Service::next_deadline() const {
  return std::min(slot_deadlines_.empty() ? kNever : slot_deadlines_.begin()->first,
                  client_expiries_.empty() ? kNever : client_expiries_.begin()->first);
}

void Service::set_deadline(Slot& slot, Time deadline) {
  if (slot.deadline != kNever) slot_deadlines_.erase({slot.deadline, &slot});
  slot.deadline = deadline;
  if (deadline != kNever) slot_deadlines_.emplace(deadline, &slot);
}

void Service::submit(Slot& slot, Request request) {
  constexpr int64_t kCenturyMs = int64_t{100} * 365 * 24 * 3600 * 1000;  // much more would overflow a Time
  const RequestHeader header = request.header;
  switch (header.op) {
    case Op::kGet:
    case Op::kWait:
    case Op::kWaitCount:
    case Op::kWaitItem:
    case Op::kEvents:
    case Op::kHold:
      slot.blocked = std::move(request);
      slot.cursor = 0;
      resume(slot);
      if (slot.blocked && header.timeout_ms >= 0 && header.timeout_ms < kCenturyMs) {
        set_deadline(slot, Clock::now() + std::chrono::milliseconds(header.timeout_ms));
      }
      break;
    case Op::kCheck:
    case Op::kCount:
    case Op::kList:
    case Op::kLength:
      answers.push_back({slot.socket, read(request)});
      break;
    default:
      if (header.sequence > slot.changed_at) {
        slot.change_reply = change(slot, request);
        slot.changed_at = header.sequence;
      }
      answers.push_back({slot.socket, slot.change_reply});
      resume_woken();
  }
}

Reply Service::read(const Request& request) const {
  switch (request.header.op) {
    case Op::kCheck:
      for (const std::string& key : request.parts) {
        if (!has(key, Op::kCheck)) return Reply(Status::kOk, false);
      }
      return Reply(Status::kOk, true);
    case Op::kCount:
      return Reply(Status::kOk, entries_.size());
    case Op::kLength: {
      auto queue = queues_.find(request.parts[0]);
      return Reply(Status::kOk, queue == queues_.end() ? 0 : queue->second.size());
    }
    default: {
      Reply keys;
      for (const auto& [key, entry] : entries_) {
        if (!is_hidden(key)) keys.add(key);
      }
      return keys;
    }
  }
}

Reply Service::change(Slot& slot, Request& request) {
  std::vector<std::string>& parts = request.parts;
  Reply reply;
  switch (request.header.op) {
    case Op::kSet:
      for (size_t i = 0; i < parts.size(); i += 2) {
        put(parts[i], share(std::move(parts[i + 1])), request.header.number ? slot.client : nullptr);
      }
      return reply;
    case Op::kAdd: {
      std::optional<int64_t> old = entries_.contains(parts[0]) ? number_at(parts[0]) : 0;
      if (!old) return Reply(Status::kNotANumber);
      int64_t sum;
      if (__builtin_add_overflow(*old, request.header.number, &sum)) return Reply(Status::kTooLarge);
      put(parts[0], share(std::to_string(sum)), owner_of(parts[0]));
      return Reply(Status::kOk, sum);
    }
    case Op::kCompareSet: {
      auto found = entries_.find(parts[0]);
      bool exists = found != entries_.end();
      if (exists ? *found->second.value == parts[1] : parts[1].empty()) {
        put(parts[0], share(std::move(parts[2])), request.header.number ? slot.client : owner_of(parts[0]));
        return Reply(Status::kOk, true);
      }
      if (exists) reply.add(found->second.value);
      return reply;
    }
    case Op::kAppend: {
      auto found = entries_.find(parts[0]);
      if (found == entries_.end()) {
        put(parts[0], share(std::move(parts[1])), nullptr);
        return reply;
      }
      Value& value = found->second.value;
      if (value->size() + parts[1].size() > kMaxValueBytes) return Reply(Status::kTooLarge);
      if (value.use_count() > 1) value = share(*value);  // a reply or a watch still needs the old bytes
      *value += parts[1];
      put(parts[0], value, found->second.owner);
      return reply;
    }
    case Op::kDelete:
      return Reply(Status::kOk, erase(parts[0]));
    case Op::kPush:
      queues_[parts[0]].push_back(share(std::move(parts[1])));
      wake(parts[0]);
      return reply;
    case Op::kPop: {
      auto queue = queues_.find(parts[0]);
      if (queue == queues_.end()) return Reply(Status::kMissing);
      reply.add(queue->second.front());
      queue->second.pop_front();
      if (queue->second.empty()) queues_.erase(queue);
      return reply;
    }
    default:
      start_watch(slot, parts[0]);
      return reply;
  }
}

void Service::put(const std::string& key, Value value, Client* owner) {
  Entry& entry = entries_[key];
  entry.value = std::move(value);
  if (entry.owner != owner) {
    if (entry.owner) entry.owner->ephemeral_keys.erase(key);
    entry.owner = nullptr;  // stays so if the insertion runs out of memory
    if (owner) owner->ephemeral_keys.insert(key);
    entry.owner = owner;
  }
  publish(key, entry.value);
  wake(key);
}

bool Service::erase(const std::string& key) {
  auto found = entries_.find(key);
  if (found == entries_.end()) return false;
  if (found->second.owner) found->second.owner->ephemeral_keys.erase(key);
  entries_.erase(found);
  publish(key, nullptr);
  return true;
}

Client* Service::owner_of(const std::string& key) const {
  auto found = entries_.find(key);
  return found == entries_.end() ? nullptr : found->second.owner;
}

std::optional<int64_t> Service::number_at(const std::string& key) const {
  constexpr size_t kLongestNumber = 20;
  auto found = entries_.find(key);
  if (found == entries_.end() || found->second.value->size() > kLongestNumber) return {};
  const std::string& text = *found->second.value;
  int64_t number;
  auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return {};
  return number;
}

// As in torch, `check` and `wait` take a queue with items for a key, and `get` does not.
bool Service::has(const std::string& key, Op op) const {
  return entries_.contains(key) || (op != Op::kGet && queues_.contains(key));
}

}  // namespace shoal::store
