// The calls of Service that block: for keys, for a count, and for a watch's events.
#include <algorithm>
#include <limits>

#include "service.h"

namespace shoal::store {
namespace {

constexpr int64_t kAnyValue = std::numeric_limits<int64_t>::min();
constexpr size_t kWatchBacklogBytes = 256 << 20;
constexpr size_t kEventBatchBytes = 1 << 20;
constexpr size_t kMissingKeysNamed = 64;

size_t weight(const Watch::Event& event) {
  constexpr size_t kOverheadBytes = 256;  // so that the backlog also bounds the number of tiny events
  return kOverheadBytes + event.key.size() + (event.value ? event.value->size() : 0);
}

}  // namespace

void Service::resume(Slot& slot) {
  const RequestHeader& header = slot.blocked->header;
  std::optional<Reply> reply;
  int64_t threshold = kAnyValue;
  switch (header.op) {
    case Op::kHold:
      return;
    case Op::kEvents:
      if ((reply = try_events(slot))) finish(slot, std::move(*reply));
      return;
    case Op::kWaitCount:
      threshold = header.number;
      if (number_at(slot.blocked->parts[0]).value_or(kAnyValue) >= threshold) reply = Reply();
      break;
    case Op::kWaitItem:
      if (queues_.contains(slot.blocked->parts[0])) reply = Reply();
      break;
    default:
      reply = try_keys(slot);
  }
  if (reply) return finish(slot, std::move(*reply));
  slot.place = waiters_[slot.blocked->parts[slot.cursor]].emplace(threshold, &slot);
}

// Goes once round the keys from the one that was missing, so that keys which arrive in order cost one look each.
std::optional<Reply> Service::try_keys(Slot& slot) {
  const std::vector<std::string>& keys = slot.blocked->parts;
  Op op = slot.blocked->header.op;
  std::vector<const Value*> values(op == Op::kGet ? keys.size() : 0);
  for (size_t left = keys.size(); left; --left) {
    auto found = entries_.find(keys[slot.cursor]);
    if (found == entries_.end() && !has(keys[slot.cursor], op)) return {};
    if (op == Op::kGet) values[slot.cursor] = &found->second.value;
    if (++slot.cursor == keys.size()) slot.cursor = 0;
  }
  Reply reply;
  size_t bytes = 0;
  for (const Value* value : values) {
    if ((bytes += (*value)->size()) > kMaxCallBytes) return Reply(Status::kTooLarge);
    reply.add(*value);
  }
  return reply;
}

Reply Service::timed_out(const Request& request) const {
  std::vector<std::string_view> missing;
  for (const std::string& key : request.parts) {
    if (!has(key, request.header.op)) missing.push_back(key);
  }
  Reply reply(Status::kMissing, missing.size());
  for (size_t i = 0; i < std::min(missing.size(), kMissingKeysNamed); ++i) reply.add(missing[i]);
  return reply;
}

void Service::finish(Slot& slot, Reply reply) {
  unblock(slot);
  answers.push_back({slot.socket, std::move(reply)});
}

void Service::unblock(Slot& slot) {
  if (slot.place) {
    auto waiters = waiters_.find(slot.blocked->parts[slot.cursor]);
    waiters->second.erase(*slot.place);
    if (waiters->second.empty()) waiters_.erase(waiters);
    slot.place.reset();
  }
  slot.blocked.reset();
  set_deadline(slot, kNever);
}

void Service::wake(const std::string& key) {
  auto found = waiters_.find(key);
  if (found == waiters_.end()) return;
  Waiters& waiters = found->second;
  int64_t reached = number_at(key).value_or(kAnyValue);
  while (!waiters.empty() && waiters.begin()->first <= reached) {
    Slot* slot = waiters.begin()->second;
    woken_.push_back(slot);
    slot->place.reset();
    waiters.erase(waiters.begin());
  }
  if (waiters.empty()) waiters_.erase(found);
}

// Runs after a whole call, so that nobody sees half of a multi_set, and before the next, so that nobody misses
// a key that is soon deleted.
void Service::resume_woken() {
  while (!woken_.empty()) {
    Slot* slot = woken_.back();
    woken_.pop_back();
    if (slot->blocked && !slot->place) resume(*slot);
  }
}

void Service::start_watch(Slot& slot, const std::string& prefix) {
  end_watch(slot);
  Watch watch;
  watch.prefix = prefix;
  for (const auto& [key, entry] : entries_) {
    if (!key.starts_with(prefix) || is_hidden(key)) continue;
    watch.backlog_bytes += weight(watch.events.emplace_back(Watch::Event{key, entry.value}));
  }
  std::ranges::sort(watch.events, {}, &Watch::Event::key);
  watch.backlog_limit_bytes = watch.backlog_bytes + kWatchBacklogBytes;
  watchers_[prefix].insert(&slot);
  slot.watch = std::move(watch);
}

void Service::end_watch(Slot& slot) {
  if (!slot.watch) return;
  auto watchers = watchers_.find(slot.watch->prefix);
  watchers->second.erase(&slot);
  if (watchers->second.empty()) watchers_.erase(watchers);
  slot.watch.reset();
}

void Service::publish(const std::string& key, const Value& value) {
  if (is_hidden(key)) return;
  std::vector<Slot*> overrun;
  for (const auto& [prefix, slots] : watchers_) {
    if (!key.starts_with(prefix)) continue;
    for (Slot* slot : slots) {
      Watch& watch = *slot->watch;
      if (slot->blocked && watch.events.empty()) woken_.push_back(slot);
      watch.backlog_bytes += weight(watch.events.emplace_back(Watch::Event{key, value}));
      if (watch.backlog_bytes > watch.backlog_limit_bytes) overrun.push_back(slot);
    }
  }
  for (Slot* slot : overrun) end_watch(*slot);
}

// An event is two parts: its key after a byte that says whether the key exists, and its value. It is kept until
// the client's next request shows that it arrived.
std::optional<Reply> Service::try_events(Slot& slot) {
  if (!slot.watch) return Reply(Status::kWatchLost);
  Watch& watch = *slot.watch;
  for (; watch.delivered < slot.blocked->header.number && !watch.events.empty(); ++watch.delivered) {
    watch.backlog_bytes -= weight(watch.events.front());
    watch.events.pop_front();
  }
  if (watch.events.empty()) return {};
  Reply reply;
  size_t bytes = 0;
  for (const Watch::Event& event : watch.events) {
    reply.add((event.value ? "+" : "-") + event.key);
    event.value ? reply.add(event.value) : reply.add("");
    if ((bytes += weight(event)) > kEventBatchBytes) break;
  }
  return reply;
}

}  // namespace shoal::store
