// The native entry: it runs a call from torch with no Python frame of shoal's. See shoal/_backend/entry.py.
//
// It knows no collective. It reduces a call's arguments to a key, asks Python once for each key what to run, and
// keeps the answer as a recipe. The GIL guards everything here.
#pragma once

#include "handles.h"
#include "torch_objects.h"

namespace shoal {

// What to run for calls with one key. Tensors are numbered in the order of the arguments.
struct Recipe {
  struct Buffer {
    uint32_t tensor;
    uint64_t offset;
  };
  struct Collective {
    std::shared_ptr<const Plan> plan;
    std::vector<Buffer> buffers;
  };
  std::vector<Collective> collectives;
  Op::Type type = Op::kCollective;
  Dtype dtype{};  // of a send or recv
  int rank = 0;   // likewise
  std::vector<uint32_t> outputs;
};

// For one group.
struct Entry {
  struct Known {
    std::vector<uint64_t> key;
    nb::object recipe;  // None if such calls take the general path
  };
  // What sends a call to the general path.
  struct Obstacles {
    std::vector<nb::object> containers;                  // one that is not empty
    std::vector<std::pair<nb::dict, nb::str>> switches;  // a global variable that is true
    std::vector<nb::callable> tests;                     // a function that returns something true
    bool any() const;
  };

  nb::object engine_handle;
  Engine& engine;
  uint64_t channel;
  nb::dict unsettled;
  nb::object owner;
  TensorLayout tensors;
  Obstacles for_all, for_async;
  std::unordered_map<uint64_t, Known> known = {};  // by the key's hash
};

// The state of the Work that the native entry returns.
struct Call {
  struct Extent {
    std::byte* data;
    uint64_t bytes;
  };

  nb::object entry;
  nb::object recipe;
  std::vector<nb::object> tensors;  // those that it only reads become invalid once it has no need of them
  OpPtr op;                         // null if the call was blocking
  nb::object id;                    // the op's, while the work is in `unsettled`
  nb::object general;               // the Python work that has taken over, if one has

  // Used while the arguments are read. They are here because a work is reused, and they keep their room.
  std::vector<uint64_t> key;
  std::vector<Extent> extents;  // by tensor
  std::vector<uint32_t> by_address;

  void release_inputs();
};

// call_work.cpp
nb::object new_work();
Call& call_of(nb::handle work);
void bind_work(nb::module_& m);

// entry.cpp
void bind_entry(nb::module_& m);

}  // namespace shoal
