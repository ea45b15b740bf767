// The store itself: its keys, and who waits for them. There is no I/O here.
//
// A *client* is one store object in some process. It has a *lane* for each call that it has under way at once.
// A lane outlives its connection and keeps the reply to its last change, so a call that is sent again over a
// new connection is answered again and not applied again.
#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "messages.h"

namespace shoal::store {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
constexpr Time kNever = Time::max();

struct Client {
  Id id;
  bool holds_host = false;
  size_t connections = 0;
  Time expiry = kNever;
  std::unordered_set<std::string> ephemeral_keys;
};

struct Watch {
  struct Event {
    std::string key;
    Value value;  // null for a deletion
  };
  std::string prefix;
  std::deque<Event> events;
  int64_t delivered = 0;  // how many events came before the first of `events`
  size_t backlog_bytes = 0;
  size_t backlog_limit_bytes = 0;
};

struct Lane;
using Waiters = std::multimap<int64_t, Lane*>;  // by the value that a key must reach to be of interest

struct Lane {
  Id id;
  Client* client = nullptr;  // null while there is no connection
  int socket = -1;
  uint64_t changed_at = 0;  // the sequence number of its last change
  Reply change_reply;
  Time deadline = kNever;  // of the blocked request or, with no connection, of the lane

  std::optional<Request> blocked;
  size_t cursor = 0;  // the index of the key that `blocked` waits for
  std::optional<Waiters::iterator> place;
  std::optional<Watch> watch;
};

class Service {
 public:
  struct Answer {
    int socket;
    Reply reply;
  };

  // The connection that the lane has now, or -1. It must be detached before another takes its place.
  int socket_of(const Id& lane) const;
  Lane& attach(const Hello& hello, int socket);
  // If this was the client's last connection, it counts as dead unless it is back within `grace`.
  void detach(Lane& lane, Clock::duration grace);
  void leave(Lane& lane, bool whole_client);

  void submit(Lane& lane, Request request);
  void expire(Time now);
  Time next_deadline() const;

  size_t holders() const { return holders_; }
  size_t holders_ever() const { return holders_ever_; }

  std::vector<Answer> answers;  // for the server to send and remove

 private:
  struct Entry {
    Value value;
    Client* owner = nullptr;
  };

  Reply change(Lane& lane, Request& request);
  Reply read(const Request& request) const;
  void put(const std::string& key, Value value, Client* owner);
  bool erase(const std::string& key);
  Client* owner_of(const std::string& key) const;
  std::optional<int64_t> number_at(const std::string& key) const;
  bool has(const std::string& key, Op op) const;
  void bury(Client& client);

  void resume(Lane& lane);
  std::optional<Reply> try_keys(Lane& lane);
  Reply timed_out(const Request& request) const;
  void finish(Lane& lane, Reply reply);
  void unblock(Lane& lane);
  void wake(const std::string& key);
  void resume_woken();
  void set_deadline(Lane& lane, Time deadline);

  void start_watch(Lane& lane, const std::string& prefix);
  void end_watch(Lane& lane);
  void publish(const std::string& key, const Value& value);
  std::optional<Reply> try_events(Lane& lane);

  std::unordered_map<std::string, Entry> entries_;
  std::unordered_map<std::string, std::deque<Value>> queues_;  // none is empty
  std::unordered_map<std::string, Waiters> waiters_;
  std::map<std::string, std::set<Lane*>> watchers_;  // by prefix
  std::vector<Lane*> woken_;

  std::map<Id, Lane> lanes_;
  std::map<Id, Client> clients_;
  std::set<std::pair<Time, Lane*>> lane_deadlines_;
  std::set<std::pair<Time, Client*>> client_expiries_;
  size_t holders_ = 0;
  size_t holders_ever_ = 0;
};

// Keys that start with a byte that UTF-8 never uses are shoal's own, and are neither listed nor watched.
inline bool is_hidden(const std::string& key) { return key.starts_with('\xff'); }

}  // namespace shoal::store
