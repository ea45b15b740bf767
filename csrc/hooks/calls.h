// The calls that Python makes on watched groups. The GIL guards everything here.
#pragma once

#include <nanobind/nanobind.h>

#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "../engine/call_site.h"

namespace shoal::hooks {

namespace nb = nanobind;

// How to read the arguments of one method of ProcessGroup.
struct Method {
  enum Type { kCollective, kRooted, kTransfer, kMonitoredBarrier };
  std::string kind;
  Type type;
  int tensor;  // the argument whose first tensor describes the call, or -1
  int peer;    // of a transfer: the argument with the other rank, or -1. Its tag comes next
  bool even;   // all ranks must give the same size
  uint64_t hash;
};

// One backend of one group. It numbers collectives as that backend does.
struct Backend {
  nb::object read_sequence;  // None once it is closed
  bool counts_transfers;     // gloo's sequence also counts sends and recvs
  int64_t transfers = 0;     // which is by how much it is ahead
  int64_t last = 0;          // the highest number known
  int64_t hooked = 0;        // how many numbers belong to calls that passed a hook
  int64_t entered = 0;       // calls of any type
  int in_flight = 0;
  std::map<std::tuple<const Method*, int, int>, int64_t> ordinals;  // transfers so far, by method, peer and tag
  int shifting = 0;  // calls in flight that will change `transfers`

  int64_t sequence();  // -1 if the backend cannot be asked
  int64_t started();
};
using BackendPtr = std::shared_ptr<Backend>;

struct Call {
  BackendPtr backend;
  const Method* method;
  CallerPtr caller;
  nb::object dtype, shape;  // each may be invalid
  int64_t count = -1;
  int64_t number = 0;  // 0 for a transfer, or if it is not known
  int64_t ordinal = 0;  // a transfer's place among those with its peer and tag, from 1; 0 if it is not known
  int64_t start_ns = 0, end_ns = 0;
  int peer = -1, tag = 0;  // a collective's peer is its root
  unsigned long thread = 0;
  uint32_t hash = 0;  // of what must be equal on all ranks; 0 if the arguments could not be read
  bool failed = false;
};
using CallPtr = std::shared_ptr<Call>;

// A thread that is inside a call, or inside `wait` for one.
struct Wait {
  CallPtr call;
  unsigned long thread;
  bool timed;
};

struct Unwaited {
  nb::object work;  // a weak reference: a work keeps its tensors alive
  CallPtr call;
};

// The time that threads have spent in `wait` for one line's calls.
struct Blocked {
  CallPtr first;
  int64_t ns = 0;
};

struct Calls {
  static constexpr size_t kRing = 32768;

  std::unordered_map<PyObject*, std::pair<BackendPtr, BackendPtr>> groups;  // for CPU tensors, and for others
  std::unordered_map<PyObject*, Unwaited> unwaited;                         // by work
  std::vector<Wait> waits;
  std::map<std::tuple<const Caller*, const Backend*, const Method*>, Blocked> blocked;  // since it was last taken
  std::vector<CallPtr> ring;
  uint64_t recorded = 0;
  CallPtr last_failed;
  bool checks_shapes = false;

  const CallPtr& at(uint64_t index) const { return ring[index % kRing]; }
  uint64_t oldest() const { return recorded - ring.size(); }
};
extern Calls& calls;  // never destroyed, as that would come after Python has ended

// Each returns what to put in the original's place in its class. Calls on objects that are not watched pass through.
nb::object hook_method(nb::handle original, const Method* method);
nb::object hook_wait(nb::handle original);
nb::object replace_method(nb::handle original, nb::callable function);

}  // namespace shoal::hooks
