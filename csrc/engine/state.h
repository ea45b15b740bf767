// The engine's data. Its mutex guards all of it, except where a field says otherwise.
#pragma once

#include <array>
#include <chrono>
#include <deque>
#include <list>
#include <string>
#include <unordered_map>

#include "link.h"
#include "plan.h"
#include "totals.h"
#include "unmatched.h"
#include "waiter.h"

namespace shoal {

using Clock = std::chrono::steady_clock;

struct Channel;

// Who made a call, and where.
struct Caller {
  std::string site;
  std::string thread;
  uint32_t line = 0;  // a hash of 31 bits, or 0 if the line says nothing
  uint64_t site_hash = std::hash<std::string>{}(site);
};
using CallerPtr = std::shared_ptr<const Caller>;

// Runs every n-th pass of a plan, one after another.
struct Lane {
  uint64_t pass = 0;
  size_t stage = 0;
  // For each step of the stage: one of these two, or the `Link::written` of a send whose payload the link borrows.
  static constexpr uint64_t kOpen = 0, kDone = UINT64_MAX;
  std::vector<uint64_t> steps;
  std::vector<std::pair<int, Board::Posting>> postings;  // the stage's chunks on the board, by first twin
  bool begun = false;                                    // the pass has reserved its memory
};

// A collective in progress.
struct Run {
  std::shared_ptr<const Plan> plan;
  std::vector<std::byte*> buffers;
  std::vector<Lane> lanes;
  Block scratch;
  std::vector<ReceivedPtr> refilled;  // shared-memory slots already filled with chunks that later passes will send
  bool opened = false;              // the plan's opening is complete
  std::map<int, uint64_t> unsent;  // by peer: the `Link::written` after the op's last chunk
  // The line that all ranks heard from have called from. Frames pass it on, and each rank hears from all others
  // before it finishes. So if two ranks' lines differ, every rank ends with kLinesDiffer.
  static constexpr uint32_t kLinesDiffer = UINT32_MAX;
  uint32_t line = 0;
  // For flow_control.cpp.
  uint64_t reserved_bytes = 0;
  uint64_t ticket = 0;
  Clock::time_point moved_at;
};

// What the history keeps of an op.
struct OpFacts {
  enum Type { kCollective, kSend, kRecv };
  static constexpr int kAnyRank = -1;

  uint64_t id = 0;
  uint64_t channel_id = 0;
  std::shared_ptr<const std::string> description;  // of a send or recv: its dtype
  CallerPtr caller;
  int64_t start_ns = 0;
  int64_t end_ns = 0;
  uint64_t number = 0;  // of a collective: its place in the channel's order
  Type type = kCollective;
  int rank = kAnyRank;  // of a send or recv: the other side
  int64_t tag = 0;
  uint64_t bytes = 0;
};

// One call of the user's: a collective, a send or a recv.
struct Op : OpFacts {
  // Whether `take_finished` reports its end, if no thread waits for it then. Lazily means that a success may go
  // unreported until the next tick, and is not reported at all if a thread comes to wait for it first.
  enum Announce { kNever, kLazily, kAtOnce };
  static constexpr int kPending = -1;
  static constexpr int kSucceeded = 0;  // larger outcomes name errors; those above kClosed are Python's
  static constexpr int kInterrupted = 1;
  static constexpr int kOutOfMemory = 2;
  static constexpr int kClosed = 3;

  // Stored once under the mutex, with release; loaded anywhere, with acquire. Whoever sees an outcome sees the
  // op's buffers as the engine left them, and `rank`.
  std::atomic<int> outcome = kPending;

  Channel* channel = nullptr;  // while pending
  OpTimes times;

  std::unique_ptr<Run> run;  // of a collective

  // Of a send or recv.
  uint32_t dtype = 0;
  std::byte* data = nullptr;
  uint64_t total = 0;  // what the matching send holds
  uint64_t moved_bytes = 0;
  uint64_t send_id = 0;  // of a recv: the offer that it has accepted

  std::vector<int> waiters;  // the threads that wait for it
  Announce announce = kNever;
  int prompt_waits = 0;      // its line's, when it started
  bool mismatched = false;   // it disagrees with a peer, and waits to be failed
  bool moved = true;         // since the last tick
  bool stall_reported = false;
  double idle_since_s = 0;

  bool fits(const Frame& send) const { return send.total <= bytes && send.label == dtype; }  // of a recv
};
using OpPtr = std::shared_ptr<Op>;

// A group's share of the links: its members, ops and received frames. Frames may arrive for it before it is opened.
struct Channel {
  uint64_t id = 0;
  std::vector<int> peers;  // by rank
  std::unordered_map<int, int> ranks;  // by peer
  int error = 0;
  uint64_t started = 0;  // collectives
  uint64_t finished = 0;
  ChannelTimes times;
  std::deque<OpPtr> collectives;  // only the first one runs
  std::vector<Lane> spare_lanes;  // of the last one, so that the next allocates none
  bool checks_lines = false;      // differing lines are a mismatch
  std::array<OpPtr, 8> parted;    // the first collective whose lines differed, and those after it
  std::unordered_map<int, std::vector<ReceivedPtr>> inboxes;  // frames of collectives, by peer
  UnmatchedRecvs unmatched_recvs;
  UnmatchedSends unmatched_sends;  // these may outlast a failure: see `Engine::fail_channel`
};

// On the wire a message is a table of its parts' sizes, then the parts.
struct Message {
  int from = 0;
  std::vector<Block> parts;
};

struct OutgoingMessage {
  Frame frame;  // `offset` is what has been sent
  std::deque<Bytes> pieces;
  Block owned;
  bool paused = false;  // its sender is copying the rest, without the mutex
};

struct IncomingMessage {
  Frame frame;  // `offset` is what has been received
  std::vector<uint64_t> sizes;
  Message message;
  size_t part = 0;
  size_t filled = 0;
};

// Something for Python to act on.
struct Event {
  enum Type {
    kControl,    // `text` came from `peer` on port 0
    kEnded,      // `peer`'s link has closed; `text` says why, if it was not the peer that closed it
    kMismatch,   // `op` disagrees with `peer`; `number` is the peer's send, if `op` is a recv
    kAttention,  // an op has stalled, or a peer has gone silent
  };
  Type type;
  int peer = 0;
  uint64_t op = 0;
  uint64_t number = 0;
  std::string text = {};
};

struct Peer {
  std::unique_ptr<Link> link;  // null before it is connected, and after it is gone
  bool gone = false;
  std::list<Event> ended_event;  // made ahead of time, so that the link can end when memory has run out
  bool in_with_output = false;
  bool watching_output = false;
  double heard_at_s = 0;
  bool silence_reported = false;

  std::deque<Frame> queued_headers;  // frames without a payload that wait for room
  // A send that fails stays in these three queues, and is skipped when its turn comes.
  std::deque<OpPtr> sends;  // not yet written or offered
  std::deque<OpPtr> streams;  // sends that the peer has accepted
  std::deque<std::pair<OpPtr, uint64_t>> unsent;  // written up to that `Link::written`, and still on this host
  std::unordered_map<uint64_t, OpPtr> offered;   // sends that wait to be accepted, by id
  std::unordered_map<uint64_t, OpPtr> accepted;  // recvs that wait for data, by the id of the peer's send
  uint64_t eager_sent_bytes = 0;      // and not yet credited
  uint64_t eager_received_bytes = 0;  // likewise

  std::deque<std::shared_ptr<OutgoingMessage>> small_messages;
  std::deque<std::shared_ptr<OutgoingMessage>> large_messages;
  uint64_t queued_bytes = 0;
  std::unique_ptr<IncomingMessage> incoming;

  void take_credit(uint64_t bytes) { eager_sent_bytes -= std::min(bytes, eager_sent_bytes); }
  bool has_output() const {
    return !queued_headers.empty() || !sends.empty() || !streams.empty() || !unsent.empty() || queued_bytes > 0;
  }
};

// By index. No index is used twice, and all peers that have been freed share one entry, which is gone and stays empty.
class Peers {
 public:
  Peers() { freed_.gone = true; }
  size_t size() const { return entries_.size(); }
  Peer& add() { return *entries_.emplace_back(std::make_unique<Peer>()); }
  void free(int index) { entries_[index].reset(); }
  Peer& operator[](int index) { return entries_[index] ? *entries_[index] : freed_; }
  Peer& at(int index) { return entries_.at(static_cast<size_t>(index)) ? *entries_[index] : freed_; }

 private:
  std::vector<std::unique_ptr<Peer>> entries_;
  Peer freed_;
};

// A copy of an op's state.
struct Record {
  Op::Type type;
  uint64_t id;
  uint64_t channel;
  uint64_t number;
  std::string description;
  Caller caller;
  int rank;
  int64_t tag;
  uint64_t bytes;
  int64_t start_ns;
  int64_t end_ns;
  int outcome;
  double idle_s;
  std::vector<int> waiters;
  bool may_finish;
};

}  // namespace shoal
