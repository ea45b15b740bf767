// The engine moves frames over links: it runs plans, matches sends with recvs, carries messages and heartbeats.
//
// It has one mutex and no fixed worker. Whichever thread waits does the work, for all groups; the engine's own
// thread does it while none waits. It knows nothing of Python, and takes no decision about failures: it reports
// events, and is told which channels to fail.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <unordered_set>

#include "mutex.h"
#include "state.h"

namespace shoal {

using Clock = std::chrono::steady_clock;

class Engine {
 public:
  static constexpr int kSelf = 0;

  Engine();
  ~Engine() { close(); }
  // Fails what is pending, closes the links and ends the thread.
  void close();
  // A forked child has neither the thread nor the descriptors, and must leave the engine alone.
  bool inherited() const { return generation_ != fork_generation(); }

  // Peers and links: engine.cpp.
  int presence_fd() const { return presence_fd_.get(); }
  int doorbell_fd() const { return doorbell_.get(); }
  int events_fd() const { return events_fd_.get(); }
  int add_peer();
  void attach(int peer, std::unique_ptr<Link> link);
  void disconnect(int peer);
  bool delivered(int peer);
  std::vector<Event> take_events();

  // Channels and ops: ops.cpp.
  void open_channel(uint64_t id, std::vector<int> peers);
  void close_channel(uint64_t id);
  // Fails the channel's pending and later ops, unless it has failed before. Their buffers are not touched again.
  void fail_channel(uint64_t id, int error);
  void fail_op(uint64_t id, int error);
  // Starts an op. With `blocking`, the caller is its waiter already, and must call `wait` and then `leave`.
  void start(const OpPtr& op, bool blocking);
  // Blocks until an announced op has ended, and returns the ids of all that have. Empty once the engine is closed.
  std::vector<uint64_t> take_finished();
  void interrupt_take_finished();  // makes it return the id 0, which no op has

  // Waiting: waiting.cpp. A thread counts as blocked from `enter` to `leave`, across calls of `wait`.
  void enter(Op& op);
  bool wait(Op& op, Clock::time_point deadline);
  void leave(Op& op);
  void poll();
  // With more ranks than cores, a waiting thread gives its core away at once.
  void set_crowded(bool crowded);

  // Messages: messages.cpp.
  uint64_t send_message(int peer, uint64_t port, std::vector<Bytes> parts);
  // Sets `closed` if no message will ever come.
  std::optional<Message> receive_message(uint64_t port, Clock::time_point deadline, bool& closed);
  std::optional<Message> take_message(uint64_t port);  // one that is there already
  void close_port(uint64_t port);
  uint64_t queued_bytes(int peer);

  // What diagnosis reads: watch.cpp.
  std::vector<Record> pending();
  std::vector<Record> history(size_t limit);
  std::pair<uint64_t, uint64_t> counts(uint64_t channel);  // collectives started and finished
  std::map<int, double> silences();
  std::vector<int> threads();  // the live ones that have started or awaited an op
  uint64_t ops_started();

 private:
  using Lock = std::unique_lock<Mutex>;

  // Remembers the last few thousand names, so that late frames for them can be dropped.
  class Retired {
   public:
    void add(uint64_t name);
    bool contains(uint64_t name) const { return names_.contains(name); }

   private:
    std::unordered_set<uint64_t> names_;
    std::deque<uint64_t> order_;
  };

  // engine.cpp
  Lock lock();
  Peer& peer_at(int peer);
  bool progress();
  bool poll_link(int peer);
  void dispatch(ParcelPtr parcel);
  bool flush_output(int peer);
  void check_sockets(int timeout_ms, Lock* released_meanwhile = nullptr);
  bool write(int peer, const Frame& frame, const std::byte* payload);
  void note(int peer, const Frame& frame);
  void watch_output(int peer);
  void end_link(int peer, std::string reason);
  void report(Event event);

  // ops.cpp
  Channel* channel_for_frame(uint64_t id);
  void finish(OpPtr op, int outcome);
  void fail(Channel& channel, int error);
  void halt(Op& op, int peer, uint64_t number = 0);

  // collectives.cpp
  void start_collective(const OpPtr& op);
  void on_collective_frame(ParcelPtr parcel);
  void activate(Channel& channel);
  bool advance_collectives();
  bool advance(Op& op);
  bool advance_lane(Op& op, Lane& lane, const std::vector<Stage>& stages);
  bool begin_pass(Op& op, Lane& lane);
  bool try_send(Op& op, const Lane& lane, const Step& step);
  bool try_combine(Op& op, const Lane& lane, const Step& step);
  void plan_refill(Op& op, const Lane& lane, const Step& step, ParcelPtr& operand, Reduction& reduction);
  ParcelPtr* find(Op& op, Kind kind, const Place& message, const Step& step, uint64_t offset);
  void show_signature(Op& op);

  // transfers.cpp
  void start_send(const OpPtr& op);
  void start_recv(const OpPtr& op);
  void on_transfer_frame(ParcelPtr parcel);
  void match(const OpPtr& recv, ParcelPtr send);
  void credit(const Parcel& send);
  bool flush_transfers(int peer);
  void withdraw(const OpPtr& op);

  // messages.cpp
  bool flush_messages(int peer);
  bool write_piece(int peer, OutgoingMessage& message);
  void on_message_frame(const Parcel& parcel);
  void deliver(uint64_t port, Message message);
  std::optional<Message> pop_message(uint64_t port);

  // waiting.cpp
  bool wait_as_caller(Lock& held, Waiter& waiter, Clock::time_point deadline, const std::function<bool()>& done);
  bool drive(Lock& held, Waiter& waiter, Clock::time_point deadline, const std::function<bool()>& done);
  void spin(Waiter& waiter, Clock::time_point deadline, const std::function<bool()>& done);
  void sleep(Lock& held, Waiter& waiter, Clock::time_point deadline, const std::function<bool()>& done);
  void wake(Waiter& waiter);
  void hand_over();
  bool has_urgent_work() const;
  void run_thread();

  // watch.cpp
  void tick();
  Clock::time_point next_tick() const;
  Record record(const Op& op) const;
  int note_thread();
  void forget_dead_threads();

  const uint64_t generation_ = fork_generation();
  Fd epoll_;
  Fd doorbell_;
  Fd events_fd_;
  Fd presence_fd_;
  Mapping presence_page_;
  Presence& presence_;

  Mutex mutex_;
  bool closed_ = false;

  std::deque<Peer> peers_;
  std::vector<int> linked_;
  std::set<int> with_output_;
  int tcp_links_ = 0;
  int backlogged_links_ = 0;
  std::vector<ParcelPtr> arrived_;
  std::vector<Event> events_;

  std::unordered_map<uint64_t, Channel> channels_;
  Retired closed_channels_;
  std::vector<Channel*> running_;  // those with a collective
  uint64_t reserved_bytes_ = 0;
  std::vector<ParcelPtr*> operands_;
  std::vector<const std::byte*> sources_;

  uint64_t ops_started_ = 0;
  std::map<uint64_t, OpPtr> pending_;
  std::vector<OpPtr> history_;
  std::vector<uint64_t> finished_;
  std::condition_variable_any finished_changed_;

  std::unordered_map<uint64_t, std::deque<Message>> ports_;
  Retired closed_ports_;

  std::vector<Waiter*> callers_;
  Waiter own_waiter_;
  Waiter* spinner_ = nullptr;  // polls in a loop
  Waiter* sleeper_ = nullptr;  // sleeps in epoll; all other waiters sleep on their own condition
  bool crowded_ = false;
  Clock::time_point no_yields_until_;
  bool caller_was_here_ = false;
  enum class Parked { kNo, kBriefly, kUntilTick } parked_ = Parked::kNo;
  std::condition_variable_any unpark_;

  Clock::time_point last_tick_ = Clock::now();
  double awake_s_ = 0;  // a clock that stands still while this process is suspended
  double last_heartbeat_s_ = 0;
  std::unordered_set<int> threads_;

  std::thread thread_;
};

}  // namespace shoal
