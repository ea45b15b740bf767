// The engine moves frames over links: it runs plans, matches sends with recvs, carries messages and heartbeats.
//
// It has one mutex and no dedicated progress thread. Whichever thread waits makes progress for all groups, and a
// background thread does so while none waits. The engine knows nothing of Python and diagnoses nothing: it reports
// events, and is told which channels to fail. It fails one by itself only when memory runs out.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <unordered_set>

#include "history.h"
#include "mutex.h"
#include "state.h"

namespace shoal {

// A control message as it travels on a link, for a peer that has attached its end when this process cannot.
std::string last_words(std::string_view message);

class Engine {
 public:
  using Lock = std::unique_lock<Mutex>;
  static constexpr int kSelf = 0;

  Engine();
  ~Engine() { close(); }
  // Fails what is pending, closes the links and ends the thread.
  void close();
  // A forked child has neither the thread nor the descriptors, and must leave the engine alone.
  bool inherited() const { return generation_ != fork_generation(); }
  // Methods take the mutex themselves, except those that are given it.
  Lock lock();
  Lock try_lock();  // gives up after a few microseconds

  // Peers and links: engine.cpp.
  int presence_fd() const { return presence_fd_.get(); }
  int doorbell_fd() const { return doorbell_.get(); }
  int events_fd() const { return events_fd_.get(); }
  int add_peer();
  void attach(int peer, std::unique_ptr<Link> link);
  void disconnect(int peer);
  bool delivered(int peer);
  std::list<Event> take_events();  // and frees the peers whose links they report as ended

  // Channels and ops: ops.cpp.
  void open_channel(uint64_t id, std::vector<int> peers, bool checks_lines);
  void close_channel(uint64_t id);
  // Fails the channel's pending and later ops, unless it has failed before. Their buffers are not touched again.
  // With `keep_sends`, a later recv still succeeds if its send has arrived whole by now.
  void fail_channel(uint64_t id, int error, bool keep_sends = false);
  void fail_op(uint64_t id, int error);
  // Starts an op. With kNever, the caller has thereby entered it, and must wait for it.
  void start(Lock& held, const OpPtr& op, Op::Announce announce);
  void announce(Lock& held, Op& op);  // from now on, at once
  // Blocks until an async op has ended with no thread waiting for it, and returns all such ids. Empty once closed.
  std::vector<uint64_t> take_finished();
  void interrupt_take_finished();  // makes it return the id 0, which no op has

  // Waiting: waiting.cpp. A thread counts as blocked from `enter` until the op ends or the thread leaves it.
  void enter(Lock& held, Op& op);
  bool wait_briefly(Lock& held, Op& op);  // for a few microseconds at most, and with no system call
  bool wait(Op& op, Clock::time_point deadline);
  void leave(Op& op);
  void poll(Lock& held);
  // Crowded means more ranks than cores. A waiting thread then yields its core at once.
  void set_crowded(bool crowded);

  // Messages: messages.cpp.
  uint64_t send_message(int peer, uint64_t port, std::vector<Bytes> parts);
  // Sets `closed` if no message will ever come.
  std::optional<Message> receive_message(uint64_t port, Clock::time_point deadline, bool& closed);
  std::optional<Message> take_message(uint64_t port);  // does not wait
  // The caller had no memory for a message that it took from this peer. See out_of_memory.cpp.
  void lose_message(int peer);
  void close_port(uint64_t port);
  uint64_t queued_bytes(int peer);

  // What diagnosis reads: watch.cpp.
  std::vector<Record> pending(std::optional<uint64_t> channel);
  std::vector<Record> history(size_t limit, std::optional<uint64_t> channel);
  std::vector<Record> parted(uint64_t channel);
  std::pair<uint64_t, uint64_t> counts(uint64_t channel);  // collectives started and finished
  std::map<int, double> silences();
  std::vector<int> threads();  // the live ones that have started or awaited an op
  uint64_t ops_started();
  std::vector<LineTotals> totals();  // totals.cpp

 private:
  // Why a link ended. Python puts the peer's name in front.
  static constexpr std::string_view kNoMemoryToReceive = "sent more than this process has memory for";
  static constexpr std::string_view kNoMemoryToSend = "could not be sent a message, for lack of memory";

  // The last few thousand channels or ports that were closed, so that late frames for them can be dropped.
  class ClosedIds {
   public:
    void add(uint64_t id);
    bool contains(uint64_t id) const { return ids_.contains(id); }

   private:
    std::unordered_set<uint64_t> ids_;
    std::deque<uint64_t> order_;
  };

  // Takes the frames of one peer's link.
  struct FromPeer final : Receiver {
    FromPeer(Engine& owner, int index) : engine(owner), peer(index) {}
    Destination destination(const Frame& frame) override;
    void on_frame(ReceivedPtr received) override;
    void on_frame_lost(Frame frame) override { engine.on_frame_lost(peer, frame); }
    Engine& engine;
    int peer;
  };

  // engine.cpp
  bool progress(const Op* awaited = nullptr);
  bool poll_links(const Op* awaited);
  bool poll_link(int peer);
  void dispatch(ReceivedPtr received);
  void mark_output(int peer);
  bool flush_output(int peer);
  void check_sockets(int timeout_ms, Lock* released_meanwhile = nullptr);
  bool write(int peer, const Frame& frame, const std::byte* payload, const Op* lender = nullptr);
  void take_buffers_from_links(const Op& op);
  bool has_sent(int peer, uint64_t written);
  void write_header(int peer, const Frame& frame);
  void watch_output(int peer);
  void end_link(int peer, std::string_view reason, std::string_view detail = {});
  void report(Event event);

  // ops.cpp
  Channel* channel_for_frame(uint64_t id);
  void finish(OpPtr op, int outcome);
  void fail(Channel& channel, int error, bool keep_sends = false);
  void reserve_finished();
  void withdraw_announcement(const Op& op);
  void report_mismatch(Op& op, int peer, uint64_t number = 0);

  // collectives.cpp
  void start_collective(const OpPtr& op);
  void on_collective_frame(ReceivedPtr received);
  void activate(Channel& channel);
  bool advance_collectives();
  bool advance_channel(Channel& channel);
  bool advance(Op& op);
  bool advance_lane(Op& op, Lane& lane, const std::vector<Stage>& stages);
  bool begin_pass(Op& op, Lane& lane);
  bool advance_step(Op& op, Lane& lane, const Stage& stage, size_t index);
  bool try_send(Op& op, Lane& lane, const Stage& stage, const Step& step);
  const Board::Posting* post(Op& op, Lane& lane, const Stage& stage, const Step& step, uint32_t bytes);
  Destination destination_of_chunk(int peer, const Frame& frame);
  bool try_combine(Op& op, const Lane& lane, const Step& step);
  void plan_refill(Op& op, const Lane& lane, const Step& step, ReceivedPtr& operand, Reduction& reduction);
  ReceivedPtr* find(Op& op, Kind kind, const Place& message, const Step& step, uint64_t offset);
  void send_signature(Op& op);
  bool may_finish(const Op& op);

  // flow_control.cpp
  bool reserve_pass(Op& op);

  // out_of_memory.cpp
  void fail_for_memory(Channel& channel);
  void end_link_for_memory(int peer, std::string_view reason);
  void on_frame_lost(int peer, const Frame& frame);

  // transfers.cpp
  void start_send(const OpPtr& op);
  void start_recv(const OpPtr& op, ReceivedPtr send);
  ReceivedPtr take_send(Channel& channel, const Op& recv);
  void on_transfer_frame(ReceivedPtr received);
  Destination destination_of_eager(int peer, const Frame& frame);
  Destination destination_of_piece(int peer, const Frame& frame);
  void match(const OpPtr& recv, ReceivedPtr send);
  void credit(int peer, const Frame& send);
  bool flush_transfers(int peer);
  bool write_send(int peer, const OpPtr& send);
  bool write_stream_piece(int peer, const OpPtr& send);
  void finish_once_sent(int peer, const OpPtr& send);
  void withdraw(const OpPtr& op);

  // messages.cpp
  void send_to_self(uint64_t port, const std::vector<Bytes>& parts);
  bool flush_messages(int peer);
  bool write_piece(int peer, OutgoingMessage& message);
  void on_message_frame(const Received& received);
  void deliver(uint64_t port, Message message);
  std::optional<Message> pop_message(uint64_t port);

  // waiting.cpp
  bool wait_as_caller(Lock& held, Waiter& waiter, Clock::time_point deadline, const std::function<bool()>& done);
  bool drive(Lock& held, Waiter& waiter, Clock::time_point deadline, const std::function<bool()>& done);
  void spin(Waiter& waiter, Clock::time_point deadline, const std::function<bool()>& done);
  void sleep(Lock& held, Waiter& waiter, Clock::time_point deadline, const std::function<bool()>& done);
  void wake(Waiter& waiter);
  void hand_over();
  void hand_over_async(Op& op);
  bool has_urgent_work() const;
  void run_thread();

  // watch.cpp
  void tick();
  Clock::time_point next_tick() const;
  Record record(const Op& op);
  int thread_id() const;
  int register_thread();
  void check_thread() const;
  void forget_dead_threads();

  const uint64_t generation_ = fork_generation();
  Fd epoll_;
  Fd doorbell_;
  Fd events_fd_;
  Fd presence_fd_;
  Mapping presence_page_;
  Presence& presence_;
  Board board_{presence_.board};

  Mutex mutex_;
  bool closed_ = false;

  Peers peers_;
  // These two have room for every peer, so adding to them never allocates.
  std::vector<int> linked_;
  std::vector<int> with_output_;
  uint32_t rounds_ = 0;
  int tcp_links_ = 0;
  int backlogged_links_ = 0;
  std::list<Event> events_;

  std::unordered_map<uint64_t, Channel> channels_;
  ClosedIds closed_channels_;
  std::vector<Channel*> running_;  // the channels that have a pending collective
  uint64_t reserved_bytes_ = 0;
  uint64_t last_ticket_ = 0;
  // Reused by `try_combine`, to spare it allocations.
  std::vector<ReceivedPtr*> operands_;
  std::vector<const std::byte*> sources_;

  uint64_t ops_started_ = 0;
  std::map<uint64_t, OpPtr> pending_;
  decltype(pending_)::node_type spare_pending_;  // so that one op after another allocates no node
  History history_;
  Totals totals_;
  std::vector<uint64_t> finished_;  // has room for every pending op, so finishing one never allocates
  uint64_t lazy_bytes_ = 0;         // of the lazily announced ops since `finished_` was last empty
  std::condition_variable_any finished_changed_;

  std::unordered_map<uint64_t, std::list<Message>> ports_;
  ClosedIds closed_ports_;

  WaiterList callers_;  // the waiting threads, but for the background thread
  Waiter background_waiter_;
  Waiter* spinner_ = nullptr;  // polls in a loop
  Waiter* sleeper_ = nullptr;  // sleeps in epoll; all other waiters sleep on their own condition
  bool crowded_ = false;
  Clock::time_point no_yields_until_;  // until then, sleep instead of yielding
  bool recent_call_ = false;  // since the background thread last parked
  enum class Parked { kNo, kBriefly, kUntilTick } parked_ = Parked::kNo;
  std::condition_variable_any unpark_;

  Clock::time_point last_tick_ = Clock::now();
  double awake_s_ = 0;  // a clock that stands still while this process is suspended
  double last_heartbeat_s_ = 0;
  bool attention_due_ = false;
  bool may_stall_ = false;  // some op may have moved since it was last reported as stalled
  std::unordered_set<int> threads_;
  int last_registered_ = 0;

  std::thread thread_;
};

}  // namespace shoal
