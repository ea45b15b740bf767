// The latest ops that have ended. The engine's mutex guards it.
//
// It keeps copies and not the ops, so that an op's memory is still in cache when the next one reuses it.
#pragma once

#include <vector>

#include "state.h"

namespace shoal {

class History {
 public:
  static constexpr uint64_t kOps = 2048;

  struct Ended : OpFacts {
    int outcome = 0;
  };

  void on_start(uint64_t id) const {
    __builtin_prefetch(&at(id), 1);
    __builtin_prefetch(&at(id).outcome, 1);
  }
  void on_finish(const OpFacts& op, int outcome, uint64_t latest_id) {
    if (latest_id - op.id >= kOps) return;  // its place is a later op's
    Ended& ended = ring_[op.id % kOps];
    static_cast<OpFacts&>(ended) = op;
    ended.outcome = outcome;
  }
  // For one of the last kOps ids, if its op has ended.
  const Ended& at(uint64_t id) const { return ring_[id % kOps]; }

 private:
  std::vector<Ended> ring_{kOps};
};

}  // namespace shoal
