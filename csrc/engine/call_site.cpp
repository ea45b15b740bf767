#include "call_site.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include <unordered_map>
#include <utility>

#include "../common/hash.h"

namespace nb = nanobind;

namespace shoal {
namespace {

constexpr size_t kMaxEntries = 16384;

struct Code {
  nb::object code;  // so that its address is not reused
  bool is_users;
};

// The GIL guards this. It is never destroyed, as that would come after Python has ended.
struct Cache {
  nb::callable is_users, of_caller;
  std::unordered_map<PyObject*, Code> codes;
  std::unordered_map<uint64_t, CallerPtr> callers;  // by the hash of a thread and a stack
}& cache = *new Cache;

bool is_users(const nb::object& code) {
  if (const auto known = cache.codes.find(code.ptr()); known != cache.codes.end()) return known->second.is_users;
  const bool users = nb::cast<bool>(cache.is_users(code.attr("co_filename")));
  cache.codes.try_emplace(code.ptr(), Code{code, users});
  return users;
}

}  // namespace

void set_site_rules(nb::callable is_users, nb::callable of_caller) {
  cache.is_users = std::move(is_users);
  cache.of_caller = std::move(of_caller);
}

CallerPtr find_caller() {
  if (!cache.of_caller.is_valid()) return std::make_shared<const Caller>();
  if (cache.codes.size() + cache.callers.size() >= kMaxEntries) {
    cache.callers.clear();
    std::exchange(cache.codes, {});  // freeing a code object may run Python
  }
  uint64_t hash = mix(0, PyThreadState_GetID(PyThreadState_Get()));
  for (nb::object held = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame())); held.is_valid();) {
    auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    hash = mix(mix(hash, reinterpret_cast<uintptr_t>(code.ptr())), static_cast<uint64_t>(PyFrame_GetLasti(frame)));
    if (is_users(code)) break;
    held = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  }
  if (PyErr_Occurred()) throw nb::python_error();  // no memory for a frame object
  if (const auto known = cache.callers.find(hash); known != cache.callers.end()) return known->second;
  auto [site, thread, line] = nb::cast<std::tuple<std::string, std::string, uint32_t>>(cache.of_caller());
  CallerPtr caller = std::make_shared<const Caller>(Caller{std::move(site), std::move(thread), line});
  return cache.callers[hash] = caller;
}

}  // namespace shoal
