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

void Service::resume(Lane& lane) {
  const RequestHeader& header = lane.blocked->header;
  std::optional<Reply> reply;
  int64_t threshold = kAnyValue;
  switch (header.op) {
    case Op::kHold:
      return;
    case Op::kEvents:
      if ((reply = try_events(lane))) finish(lane, std::move(*reply));
      return;
    case Op::kWaitCount:
      threshold = header.number;
      if (number_at(lane.blocked->parts[0]).value_or(kAnyValue) >= threshold) reply = Reply();
      break;
    case Op::kWaitItem:
      if (queues_.contains(lane.blocked->parts[0])) reply = Reply();
      break;
    default:
      reply = try_keys(lane);
  }
  if (reply) return finish(lane, std::move(*reply));
  lane.place = waiters_[lane.blocked->parts[lane.cursor]].emplace(threshold, &lane);
}

// Goes once round the keys from the one that was missing, so that keys which arrive in order cost one look each.
std::optional<Reply> Service::try_keys(Lane& lane) {
  const std::vector<std::string>& keys = lane.blocked->parts;
  Op op = lane.blocked->header.op;
  std::vector<const Value*> values(op == Op::kGet ? keys.size() : 0);
  for (size_t left = keys.size(); left; --left) {
    auto found = entries_.find(keys[lane.cursor]);
    if (found == entries_.end() && !has(keys[lane.cursor], op)) return {};
    if (op == Op::kGet) values[lane.cursor] = &found->second.value;
    if (++lane.cursor == keys.size()) lane.cursor = 0;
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

void Service::finish(Lane& lane, Reply reply) {
  unblock(lane);
  answers.push_back({lane.socket, std::move(reply)});
}

void Service::unblock(Lane& lane) {
  if (lane.place) {
    auto waiters = waiters_.find(lane.blocked->parts[lane.cursor]);
    waiters->second.erase(*lane.place);
    if (waiters->second.empty()) waiters_.erase(waiters);
    lane.place.reset();
  }
  lane.blocked.reset();
  set_deadline(lane, kNever);
}

void Service::wake(const std::string& key) {
  auto found = waiters_.find(key);
  if (found == waiters_.end()) return;
  Waiters& waiters = found->second;
  int64_t reached = number_at(key).value_or(kAnyValue);
  while (!waiters.empty() && waiters.begin()->first <= reached) {
    Lane* lane = waiters.begin()->second;
    woken_.push_back(lane);
    lane->place.reset();
    waiters.erase(waiters.begin());
  }
  if (waiters.empty()) waiters_.erase(found);
}

// Runs after a whole call, so that nobody sees half of a multi_set, and before the next, so that nobody misses
// a key that is soon deleted.
void Service::resume_woken() {
  while (!woken_.empty()) {
    Lane* lane = woken_.back();
    woken_.pop_back();
    if (lane->blocked && !lane->place) resume(*lane);
  }
}

void Service::start_watch(Lane& lane, const std::string& prefix) {
  end_watch(lane);
  Watch watch;
  watch.prefix = prefix;
  for (const auto& [key, entry] : entries_) {
    if (!key.starts_with(prefix) || is_hidden(key)) continue;
    watch.backlog_bytes += weight(watch.events.emplace_back(Watch::Event{key, entry.value}));
  }
  std::ranges::sort(watch.events, {}, &Watch::Event::key);
  watch.backlog_limit_bytes = watch.backlog_bytes + kWatchBacklogBytes;
  watchers_[prefix].insert(&lane);
  lane.watch = std::move(watch);
}

void Service::end_watch(Lane& lane) {
  if (!lane.watch) return;
  auto watchers = watchers_.find(lane.watch->prefix);
  watchers->second.erase(&lane);
  if (watchers->second.empty()) watchers_.erase(watchers);
  lane.watch.reset();
}

void Service::publish(const std::string& key, const Value& value) {
  if (is_hidden(key)) return;
  std::vector<Lane*> overrun;
  for (const auto& [prefix, lanes] : watchers_) {
    if (!key.starts_with(prefix)) continue;
    for (Lane* lane : lanes) {
      Watch& watch = *lane->watch;
      if (lane->blocked && watch.events.empty()) woken_.push_back(lane);
      watch.backlog_bytes += weight(watch.events.emplace_back(Watch::Event{key, value}));
      if (watch.backlog_bytes > watch.backlog_limit_bytes) overrun.push_back(lane);
    }
  }
  for (Lane* lane : overrun) end_watch(*lane);
}

// An event is two parts: its key after a byte that says whether the key exists, and its value. It is kept until
// the client's next request shows that it arrived.
std::optional<Reply> Service::try_events(Lane& lane) {
  if (!lane.watch) return Reply(Status::kWatchLost);
  Watch& watch = *lane.watch;
  for (; watch.delivered < lane.blocked->header.number && !watch.events.empty(); ++watch.delivered) {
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
