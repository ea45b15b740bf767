// One rank's part in a collective, as shoal/_collectives/plan.py defines it. Sizes and offsets are in bytes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "kernels.h"

namespace shoal {

struct Place {
  enum Where { kBuffer, kScratch, kPeer };
  Where where;
  uint32_t index;     // of the buffer, or the peer's rank
  uint64_t position;  // the offset in a buffer or the scratch, or the label of a message
};

struct Step {
  Place target;
  std::vector<Place> sources;
  uint64_t bytes;
  uint32_t width;
  int divisor;
  // Derived.
  int refill = -1;  // the index in the first stage of the send that may reuse this reduction's slot
  // Twins are the sends of a stage that carry the same data. These are indexes in the stage, or -1.
  int first_twin = -1;
  int next_twin = -1;

  // A step takes part in the first pass even if it is empty, so that its signature travels.
  bool takes_part(uint64_t offset) const { return offset == 0 || offset < bytes; }
  uint32_t chunk_size(uint64_t offset) const {
    return static_cast<uint32_t>(std::min<uint64_t>(width, bytes - offset));
  }
};

using Stage = std::vector<Step>;

struct Plan {
  std::shared_ptr<const std::string> description;
  uint64_t signature;
  std::vector<Stage> opening;
  std::vector<Stage> body;
  Kernel kernel;
  uint64_t stride;
  uint32_t lanes;
  bool paced;
  uint64_t held_bytes;  // the most received data that one pass may have to hold

  // What the totals count it as.
  std::string kind;
  uint64_t bytes;
  uint64_t kind_hash = std::hash<std::string>{}(kind);

  // Derived from the steps by `complete`.
  uint64_t passes = 1;
  uint32_t buffers = 0;
  uint64_t scratch_bytes = 0;  // for each lane
  std::vector<uint32_t> peers = {};  // the ranks that it names, in order
  uint32_t ranks = 0;

  // Throws std::invalid_argument if the engine could not run the plan.
  void complete();
};

}  // namespace shoal
