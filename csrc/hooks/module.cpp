// What shoal/_watch reads of the hooked calls. shoal/_core/hooks.pyi describes each function.
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <map>
#include <utility>

#include "calls.h"
#include "last_words.h"

namespace shoal::hooks {
namespace {

using namespace nb::literals;

struct Digest {
  int64_t number;
  uint32_t call, line;
};

struct Total {
  CallPtr first;
  int64_t calls = 0, elements = 0;
};

uint64_t taken = 0;  // of the ring's calls

nb::tuple take_new() {
  std::map<BackendPtr, std::vector<Digest>> digests;
  std::map<std::tuple<const Caller*, const Backend*, const Method*, PyObject*>, Total> totals;
  for (taken = std::max(taken, calls.oldest()); taken < calls.recorded; ++taken) {
    const CallPtr& call = calls.at(taken);
    if (call->number) digests[call->backend].push_back({call->number, call->hash, call->caller->line});
    Total& total = totals[{call->caller.get(), call->backend.get(), call->method, call->dtype.ptr()}];
    if (!total.calls++) total.first = call;
    total.elements += std::max<int64_t>(call->count, 0);
  }
  nb::list packed, summed;
  for (const auto& [backend, each] : digests)
    packed.append(nb::make_tuple(backend, nb::bytes(each.data(), each.size() * sizeof(Digest))));
  for (const auto& [_, total] : totals) summed.append(nb::make_tuple(total.first, total.calls, total.elements));
  return nb::make_tuple(packed, summed);
}

nb::list take_blocked() {
  nb::list lines;
  for (const auto& [_, each] : std::exchange(calls.blocked, {})) lines.append(nb::make_tuple(each.first, each.ns / 1e9));
  return lines;
}

std::pair<int64_t, int64_t> compare(const Backend& backend, const nb::bytes& packed) {
  std::vector<Digest> theirs(packed.size() / sizeof(Digest));
  if (!theirs.empty()) std::memcpy(theirs.data(), packed.data(), theirs.size() * sizeof(Digest));
  int64_t call_differs = 0, line_differs = 0;
  for (uint64_t index = calls.recorded; index-- > calls.oldest() && !theirs.empty();) {
    const Call& own = *calls.at(index);
    if (own.backend.get() != &backend || !own.number) continue;
    while (!theirs.empty() && theirs.back().number > own.number) theirs.pop_back();
    if (theirs.empty() || theirs.back().number != own.number) continue;
    const Digest& other = theirs.back();
    if (own.hash && other.call && own.hash != other.call) call_differs = own.number;
    if (own.caller->line && other.line && own.caller->line != other.line) line_differs = own.number;
  }
  return {call_differs, line_differs};
}

std::vector<CallPtr> recent(const Backend& backend, uint64_t limit) {
  std::vector<CallPtr> found;
  for (uint64_t index = calls.recorded - std::min(limit, calls.ring.size()); index < calls.recorded; ++index)
    if (calls.at(index)->backend.get() == &backend) found.push_back(calls.at(index));
  return found;
}

CallPtr find(const Backend& backend, int64_t number) {
  for (uint64_t index = calls.recorded; index-- > calls.oldest();)
    if (const CallPtr& call = calls.at(index); call->backend.get() == &backend && call->number)
      if (call->number <= number) return call->number == number ? call : nullptr;
  return nullptr;
}

void forget_freed_works() {
  std::erase_if(calls.unwaited, [](const auto& entry) { return entry.second.work().is_none(); });
}

std::vector<CallPtr> unwaited_transfers(const Backend& backend) {
  forget_freed_works();
  std::vector<CallPtr> found;
  for (const auto& [_, each] : calls.unwaited)
    if (const Call& call = *each.call; call.backend.get() == &backend && !call.number && !call.failed)
      found.push_back(each.call);
  return found;
}

std::vector<std::tuple<CallPtr, unsigned long, bool>> waits(const Backend& backend) {
  std::vector<std::tuple<CallPtr, unsigned long, bool>> found;
  for (const Wait& wait : calls.waits)
    if (wait.call->backend.get() == &backend) found.emplace_back(wait.call, wait.thread, wait.timed);
  return found;
}

nb::object or_none(const nb::object& value) { return value ? value : nb::none(); }

}  // namespace

NB_MODULE(hooks, module) {
  nb::set_leak_warnings(false);
  nb::enum_<Method::Type>(module, "Type")
      .value("COLLECTIVE", Method::kCollective)
      .value("ROOTED", Method::kRooted)
      .value("TRANSFER", Method::kTransfer)
      .value("MONITORED_BARRIER", Method::kMonitoredBarrier);

  nb::class_<Backend>(module, "Backend")
      .def(nb::init<nb::object, bool>(), "read_sequence"_a.none(), "counts_transfers"_a)
      .def_ro("transfers", &Backend::transfers)
      .def_ro("hooked", &Backend::hooked)
      .def_ro("entered", &Backend::entered)
      .def_ro("in_flight", &Backend::in_flight)
      .def("sequence", &Backend::sequence)
      .def("started", &Backend::started)
      .def("close", [](Backend& backend) { backend.started(), backend.read_sequence = nb::none(); })
      .def("compare", compare)
      .def("recent", recent)
      .def("find", find)
      .def("unwaited_transfers", unwaited_transfers)
      .def("waits", waits);

  nb::class_<Call>(module, "Call")
      .def_ro("backend", &Call::backend)
      .def_prop_ro("kind", [](const Call& call) { return call.method->kind; })
      .def_prop_ro("even", [](const Call& call) { return call.method->even; })
      .def_prop_ro("site", [](const Call& call) { return call.caller->site; })
      .def_prop_ro("thread_name", [](const Call& call) { return call.caller->thread; })
      .def_prop_ro("dtype", [](const Call& call) { return or_none(call.dtype); })
      .def_prop_ro("shape", [](const Call& call) { return or_none(call.shape); })
      .def_prop_ro("is_readable", [](const Call& call) { return call.hash != 0; })
      .def_ro("count", &Call::count)
      .def_ro("number", &Call::number)
      .def_ro("ordinal", &Call::ordinal)
      .def_ro("start_ns", &Call::start_ns)
      .def_ro("end_ns", &Call::end_ns)
      .def_ro("peer", &Call::peer)
      .def_ro("tag", &Call::tag)
      .def_ro("thread", &Call::thread)
      .def_ro("failed", &Call::failed);

  module.def("set_site_rules", set_site_rules);
  module.def("hook_method", [](nb::handle method, std::string kind, Method::Type type, int tensor, int peer, bool even) {
    return hook_method(method, new Method{kind, type, tensor, peer, even, std::hash<std::string>()(kind)});
  });
  module.def("hook_wait", hook_wait);
  module.def("replace_method", replace_method);
  module.def(
      "watch",
      [](uintptr_t group, BackendPtr for_cpu, BackendPtr for_others, bool checks_shapes) {
        calls.groups[reinterpret_cast<PyObject*>(group)] = {for_cpu, for_others};
        calls.checks_shapes = checks_shapes;
      },
      "group"_a, "for_cpu"_a.none(), "for_others"_a.none(), "checks_shapes"_a);
  module.def("unwatch", [](uintptr_t group) { calls.groups.erase(reinterpret_cast<PyObject*>(group)); });
  module.def("take_new", take_new);
  module.def("take_blocked", take_blocked);
  module.def("forget_freed_works", forget_freed_works);
  module.def("last_failed", [] { return calls.last_failed; });
  module.def("listen_for_abort", last_words::listen);
  module.def("abort_message", [] { return nb::bytes(last_words::what); });
  module.def("allow_abort", [] { last_words::listener = 0; });
}

}  // namespace shoal::hooks
