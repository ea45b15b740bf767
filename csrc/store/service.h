// The store's state machine: its keys, and who waits for them. There is no I/O here.
//
// A *client* is one store object in some process. It has a *slot*, with a connection of its own, for each call in
// flight. A slot outlives its connection and caches the reply to its last write, so a write that is resent after a
// reconnect gets the same reply and is applied only once.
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
  bool is_member = false;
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

struct Slot;
using Waiters = std::multimap<int64_t, Slot*>;  // by the count that the key must reach to wake the slot

struct Slot {
  Id id;
  Client* client = nullptr;  // null while there is no connection
  int socket = -1;
  uint64_t changed_at = 0;  // the sequence number of its last change
  Reply change_reply;
  Time deadline = kNever;  // of the blocked request or, with no connection, of the slot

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

  // The connection that the slot has now, or -1. It must be detached before another takes its place.
  int socket_of(const Id& slot) const;
  Slot& attach(const Hello& hello, int socket);
  // If this was the client's last connection, it counts as dead unless it is back within `grace`.
  void detach(Slot& slot, Clock::duration grace);
  void leave(Slot& slot, bool whole_client);

  void submit(Slot& slot, Request request);
  void expire(Time now);
  Time next_deadline() const;

  size_t members() const { return members_; }
  size_t members_ever() const { return members_ever_; }

  std::vector<Answer> answers;  // for the server to send and remove

 private:
  struct Entry {
    Value value;
    Client* owner = nullptr;
  };

  Reply change(Slot& slot, Request& request);
  Reply read(const Request& request) const;
  void put(const std::string& key, Value value, Client* owner);
  bool erase(const std::string& key);
  Client* owner_of(const std::string& key) const;
  std::optional<int64_t> number_at(const std::string& key) const;
  bool has(const std::string& key, Op op) const;
  void end_client(Client& client);

  void resume(Slot& slot);
  std::optional<Reply> try_keys(Slot& slot);
  Reply timed_out(const Request& request) const;
  void finish(Slot& slot, Reply reply);
  void unblock(Slot& slot);
  void wake(const std::string& key);
  void resume_woken();
  void set_deadline(Slot& slot, Time deadline);

  void start_watch(Slot& slot, const std::string& prefix);
  void end_watch(Slot& slot);
  void publish(const std::string& key, const Value& value);
  std::optional<Reply> try_events(Slot& slot);

  std::unordered_map<std::string, Entry> entries_;
  std::unordered_map<std::string, std::deque<Value>> queues_;  // none is empty
  std::unordered_map<std::string, Waiters> waiters_;
  std::map<std::string, std::set<Slot*>> watchers_;  // by prefix
  std::vector<Slot*> woken_;

  std::map<Id, Slot> slots_;
  std::map<Id, Client> clients_;
  std::set<std::pair<Time, Slot*>> slot_deadlines_;
  std::set<std::pair<Time, Client*>> client_expiries_;
  size_t members_ = 0;
  size_t members_ever_ = 0;
};

// Keys that start with a byte that UTF-8 never uses are shoal's own, and are neither listed nor watched.
inline bool is_hidden(const std::string& key) { return key.starts_with('\xff'); }

}  // namespace shoal::store
