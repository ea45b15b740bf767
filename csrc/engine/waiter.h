// Threads that wait inside the engine. Nothing here allocates, so a wait cannot fail for lack of memory.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <utility>

namespace shoal {

struct Op;

// What a thread sleeps on while another one watches the links.
struct Wakeup {
  std::mutex mutex;  // guards `signalled`
  std::condition_variable changed;
  bool signalled = false;
};

// Lives on its thread's stack. It waits for an op, for a message on a port, or (with neither) for a message to leave.
struct Waiter {
  const Op* op = nullptr;
  uint64_t port = 0;
  bool asleep = false;
  Wakeup* wakeup = nullptr;  // while it sleeps on one
  Waiter* next = nullptr;
};

// An intrusive list, in order of arrival.
class WaiterList {
 public:
  // Keeps a waiter in the list for as long as it lives.
  class Entry {
   public:
    Entry(WaiterList& list, Waiter& waiter) : list_(list), waiter_(waiter) { list.link_to(nullptr) = &waiter; }
    Entry(const Entry&) = delete;
    ~Entry() { list_.link_to(&waiter_) = std::exchange(waiter_.next, nullptr); }

   private:
    WaiterList& list_;
    Waiter& waiter_;
  };

  Waiter* first() const { return first_; }
  bool empty() const { return !first_; }
  bool has_several() const { return first_ && first_->next; }

 private:
  Waiter*& link_to(const Waiter* waiter) {
    Waiter** link = &first_;
    while (*link != waiter) link = &(*link)->next;
    return *link;
  }

  Waiter* first_ = nullptr;
};

}  // namespace shoal
