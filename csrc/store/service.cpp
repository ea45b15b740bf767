// Clients, lanes, and the calls that are answered at once. Those that block are in waits.cpp.
#include "service.h"

#include <charconv>

namespace shoal::store {
namespace {

// Twice as long as a client goes on sending one change (RESEND_S in session.py).
constexpr auto kLaneMemory = std::chrono::minutes(10);

Value share(std::string text) { return std::make_shared<std::string>(std::move(text)); }

}  // namespace

int Service::socket_of(const Id& lane) const {
  auto found = lanes_.find(lane);
  return found == lanes_.end() ? -1 : found->second.socket;
}

Lane& Service::attach(const Hello& hello, int socket) {
  auto [place, is_new] = clients_.try_emplace(hello.client);
  Client& client = place->second;
  if (is_new) {
    client.id = hello.client;
    client.holds_host = hello.holds_host;
    holders_ += client.holds_host;
    holders_ever_ += client.holds_host;
  }
  client_expiries_.erase({client.expiry, &client});
  ++client.connections;

  Lane& lane = lanes_[hello.lane];
  lane.id = hello.lane;
  lane.client = &client;
  lane.socket = socket;
  set_deadline(lane, kNever);
  return lane;
}

void Service::detach(Lane& lane, Clock::duration grace) {
  unblock(lane);
  Client& client = *lane.client;
  lane.client = nullptr;
  lane.socket = -1;
  Time now = Clock::now();
  set_deadline(lane, now + kLaneMemory);
  if (--client.connections == 0) {
    client.expiry = now + grace;
    client_expiries_.emplace(client.expiry, &client);
  }
}

void Service::leave(Lane& lane, bool whole_client) {
  Client& client = *lane.client;
  detach(lane, {});
  set_deadline(lane, Clock::now());
  if (whole_client) bury(client);
  resume_woken();
}

void Service::bury(Client& client) {
  while (!client.ephemeral_keys.empty()) erase(std::string(*client.ephemeral_keys.begin()));
  holders_ -= client.holds_host;
  client.holds_host = false;
}

void Service::expire(Time now) {
  while (!lane_deadlines_.empty() && lane_deadlines_.begin()->first <= now) {
    Lane& lane = *lane_deadlines_.begin()->second;
    if (lane.blocked) {
      finish(lane, timed_out(*lane.blocked));
    } else {
      set_deadline(lane, kNever);
      end_watch(lane);
      lanes_.erase(Id(lane.id));
    }
  }
  while (!client_expiries_.empty() && client_expiries_.begin()->first <= now) {
    Client& client = *client_expiries_.extract(client_expiries_.begin()).value().second;
    bury(client);
    clients_.erase(Id(client.id));
  }
  resume_woken();
}

Time Service::next_deadline() const {
  return std::min(lane_deadlines_.empty() ? kNever : lane_deadlines_.begin()->first,
                  client_expiries_.empty() ? kNever : client_expiries_.begin()->first);
}

void Service::set_deadline(Lane& lane, Time deadline) {
  if (lane.deadline != kNever) lane_deadlines_.erase({lane.deadline, &lane});
  lane.deadline = deadline;
  if (deadline != kNever) lane_deadlines_.emplace(deadline, &lane);
}

void Service::submit(Lane& lane, Request request) {
  constexpr int64_t kCenturyMs = int64_t{100} * 365 * 24 * 3600 * 1000;  // much more would overflow a Time
  const RequestHeader header = request.header;
  switch (header.op) {
    case Op::kGet:
    case Op::kWait:
    case Op::kWaitCount:
    case Op::kWaitItem:
    case Op::kEvents:
    case Op::kHold:
      lane.blocked = std::move(request);
      lane.cursor = 0;
      resume(lane);
      if (lane.blocked && header.timeout_ms >= 0 && header.timeout_ms < kCenturyMs) {
        set_deadline(lane, Clock::now() + std::chrono::milliseconds(header.timeout_ms));
      }
      break;
    case Op::kCheck:
    case Op::kCount:
    case Op::kList:
    case Op::kLength:
      answers.push_back({lane.socket, read(request)});
      break;
    default:
      if (header.sequence > lane.changed_at) {
        lane.change_reply = change(lane, request);
        lane.changed_at = header.sequence;
      }
      answers.push_back({lane.socket, lane.change_reply});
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

Reply Service::change(Lane& lane, Request& request) {
  std::vector<std::string>& parts = request.parts;
  Reply reply;
  switch (request.header.op) {
    case Op::kSet:
      for (size_t i = 0; i < parts.size(); i += 2) {
        put(parts[i], share(std::move(parts[i + 1])), request.header.number ? lane.client : nullptr);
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
        put(parts[0], share(std::move(parts[2])), request.header.number ? lane.client : owner_of(parts[0]));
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
      start_watch(lane, parts[0]);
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
