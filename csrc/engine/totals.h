// Calls, bytes and time for each of the user's lines. The engine's mutex guards it.
//
// An op has two phases. Until it has heard from all its peers it waits, which counts only while a thread is blocked
// on it. From then to its end it is in transfer. A collective's time begins when the one before it has ended.
#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "../common/clock.h"

namespace shoal {

struct Op;

struct LineTotals {
  std::string site;
  std::string kind;
  uint64_t calls = 0;
  uint64_t bytes = 0;
  int64_t waiting_ns = 0;
  int64_t transfer_ns = 0;
  int prompt_waits = 0;  // how many of its latest async ops in a row were waited for at once
};

// An op's part in the totals.
struct OpTimes {
  LineTotals* line = nullptr;
  int64_t blocked_ns = 0;  // since when a thread has waited for this send or recv; 0 if none has
  int64_t heard_ns = 0;    // when its peers had all arrived, as far as is known yet
};

// A channel runs its collectives one by one, so a thread that waits for any of them waits for the running one.
struct ChannelTimes {
  int64_t blocked_ns = 0;
  int64_t last_end_ns = 0;
};

class Totals {
 public:
  static constexpr size_t kMaxLines = 256;  // later ones share an entry with an empty site

  void on_start(Op& op);  // only this one allocates
  static void on_blocked(Op& op, int64_t now_ns);  // a thread waits for an op that it has started earlier
  static void on_heard(Op& op);    // a peer's frame has come for it
  static void on_finish(Op& op, bool succeeded);
  std::vector<LineTotals> lines() const;

 private:
  std::unordered_map<uint64_t, LineTotals> lines_;  // by a hash of the site and the kind
  LineTotals others_;
};

}  // namespace shoal
