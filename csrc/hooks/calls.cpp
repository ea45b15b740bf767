// The hooks. They never raise an error of their own, and hold no Python object on the stack across torch's call: Python
// ends a daemon thread by unwinding it without the GIL.
#include "calls.h"

#include <algorithm>
#include <cstring>

#include "../common/clock.h"
#include "../common/hash.h"

namespace shoal::hooks {

Calls& calls = *new Calls;

namespace {

constexpr size_t kMaxOrdinals = 4096;
constexpr int kMonitoredBarrierNumbers = 2;  // gloo takes two tags for it

using Function = PyObject* (*)(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keywords);

struct Hook {
  PyObject* target;
  const Method* method;
};

const Hook& hook_in(PyObject* self) { return *static_cast<Hook*>(PyLong_AsVoidPtr(self)); }

PyObject* intern(const char* text) { return PyUnicode_InternFromString(text); }

// Takes over a result, which is invalid after an error.
nb::object attempt(PyObject* result) {
  if (!result) PyErr_Clear();
  return nb::steal(result);
}

int64_t as_int(nb::handle value) {
  const int64_t result = value.is_valid() ? PyLong_AsLongLong(value.ptr()) : -1;
  if (result == -1) PyErr_Clear();
  return result;
}

// The same in every process, unlike the address or Python's hash.
uint64_t hash_of_dtype(const nb::object& dtype) {
  static auto& known = *new std::unordered_map<PyObject*, uint64_t>;
  const auto [entry, is_new] = known.try_emplace(dtype.ptr());
  if (is_new) entry->second = std::hash<std::string_view>()(nb::str(dtype.inc_ref()).c_str());
  return entry->second;
}

PyObject* first_tensor(PyObject* value) {
  while (value && (PyList_Check(value) || PyTuple_Check(value)))
    value = PySequence_Fast_GET_SIZE(value) ? PySequence_Fast_GET_ITEM(value, 0) : nullptr;
  return value;
}

// Of a group with two backends. `subject` is a tensor, or a barrier's options.
bool is_on_cpu(PyObject* subject) {
  static PyObject *const device = intern("device"), *const type = intern("type"), *const is_cpu = intern("is_cpu");
  if (const nb::object answer = attempt(PyObject_GetAttr(subject, is_cpu))) return answer.is(Py_True);
  const nb::object place = attempt(PyObject_GetAttr(subject, device));
  const nb::object name = place ? attempt(PyObject_GetAttr(place.ptr(), type)) : place;
  return !name || (PyUnicode_Check(name.ptr()) && PyUnicode_CompareWithASCIIString(name.ptr(), "cpu") == 0);
}

void read_arguments(Call& call, PyObject* tensor, PyObject* const* args, int count) {
  static PyObject *const dtype = intern("dtype"), *const numel = intern("numel"), *const shape = intern("shape"),
                  *const root = intern("rootRank");
  const Method& method = *call.method;
  if (tensor) {
    call.dtype = attempt(PyObject_GetAttr(tensor, dtype));
    call.count = as_int(attempt(PyObject_CallMethodNoArgs(tensor, numel)));
    if (calls.checks_shapes && method.even) call.shape = attempt(PyObject_GetAttr(tensor, shape));
  }
  if (method.type == Method::kTransfer) {
    if (method.peer >= 0 && method.peer < count) call.peer = as_int(args[method.peer]);
    if (const int tag = std::max(method.peer, 0) + 1; tag < count) call.tag = as_int(args[tag]);
    return;
  }
  if (method.type == Method::kRooted && count > 0) {
    call.peer = as_int(attempt(PyObject_GetAttr(args[count - 1], root)));
    if (call.peer < 0) return;
  }
  if (method.tensor >= 0 && (!call.dtype || call.count < 0)) return;
  uint64_t hash = mix(mix(method.hash, call.peer), method.even ? call.count : 0);
  if (call.dtype) hash = mix(hash, hash_of_dtype(call.dtype));
  if (call.shape) hash = mix(hash, PyObject_Hash(call.shape.ptr()));
  call.hash = static_cast<uint32_t>(hash >> 32) | 1;
}

// Adds the call to `waits`, which owns it. Returns nothing if it is not watched.
Call* begin(const Method& method, PyObject* const* args, int count, PyObject* keywords) try {
  const auto group = calls.groups.find(args[0]);
  if (group == calls.groups.end()) return nullptr;
  auto [backend, for_others] = group->second;
  const int all = count + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
  const bool has_tensor = method.tensor >= 0 && method.tensor < count - 1;
  PyObject* tensor = has_tensor ? first_tensor(args[1 + method.tensor]) : nullptr;
  if (backend != for_others && all > 1 && !is_on_cpu(tensor ? tensor : args[all - 1])) backend = for_others;
  if (!backend) return nullptr;
  const auto call = std::make_shared<Call>(backend, &method, find_caller());
  read_arguments(*call, tensor, args + 1, count - 1);
  call->start_ns = wall_clock_ns();
  call->thread = PyThread_get_thread_ident();
  calls.waits.push_back({call, call->thread, method.type == Method::kMonitoredBarrier});
  return call.get();
} catch (const nb::python_error&) {
  throw;  // from a signal handler, which ran while Python was asked for the call's site
} catch (const std::exception&) {
  return nullptr;
}

CallPtr end_wait(const Call* call) {
  const auto own = std::find_if(calls.waits.rbegin(), calls.waits.rend(), [&](const Wait& wait) {
    return wait.call.get() == call && wait.thread == PyThread_get_thread_ident();
  });
  CallPtr held = std::move(own->call);
  calls.waits.erase(std::next(own).base());
  return held;
}

void record(const CallPtr& call, PyObject* work) try {
  if (auto& ordinals = call->backend->ordinals; !call->number && call->peer >= 0) {
    const std::tuple key(call->method, call->peer, call->tag);
    if (ordinals.size() < kMaxOrdinals || ordinals.contains(key)) call->ordinal = ++ordinals[key];
  }
  if (calls.ring.size() < Calls::kRing) calls.ring.emplace_back();
  calls.ring[calls.recorded++ % Calls::kRing] = call;
  if (calls.ring.size() == Calls::kRing) __builtin_prefetch(calls.at(calls.recorded).get());  // the next to be freed
  if (work == Py_None) return;
  if (nb::object weak = attempt(PyWeakref_NewRef(work, nullptr))) calls.unwaited[work] = {std::move(weak), call};
} catch (const std::bad_alloc&) {
  // The call goes unrecorded.
}

PyObject* forward(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  return PyObject_Vectorcall(hook_in(self).target, args, count, keywords);
}

PyObject* call_on_group(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  const Hook& hook = hook_in(self);
  Call* begun = nullptr;
  try {
    if (count) begun = begin(*hook.method, args, count, keywords);
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  }
  if (!begun) return forward(self, args, count, keywords);

  Backend& backend = *begun->backend;
  const bool is_transfer = hook.method->type == Method::kTransfer;
  const bool is_monitored = hook.method->type == Method::kMonitoredBarrier;
  const bool shifts = backend.counts_transfers && (is_transfer || is_monitored);
  const int64_t before = shifts ? backend.sequence() : 0;
  if (shifts && !backend.shifting++) backend.last = std::max(backend.last, before - backend.transfers);
  if (shifts && is_monitored) begun->number = backend.last += kMonitoredBarrierNumbers;
  const bool was_alone = !backend.in_flight++;
  const int64_t entered = ++backend.entered, last = backend.last;

  PyObject* work = forward(self, args, count, keywords);

  const CallPtr call = end_wait(begun);
  nb::error_scope torchs_error;
  --backend.in_flight;
  if (shifts) {
    --backend.shifting;
    const int numbers = is_monitored ? kMonitoredBarrierNumbers : 0;
    backend.transfers += work && is_transfer ? 1 : backend.sequence() - before - numbers;
    backend.hooked += numbers;
    if (is_monitored) call->end_ns = wall_clock_ns();
  } else if (work && !is_transfer && was_alone && backend.entered == entered) {
    // After calls that overlap, the sequence does not say which got which number.
    if (backend.started() > last) {
      call->number = backend.last;
      ++backend.hooked;
    }
  }
  if (work && (is_transfer || call->number)) record(call, work);
  if (!work && shifts) {  // gloo refuses at once to talk to a rank that has gone
    call->failed = true;
    call->end_ns = wall_clock_ns();
    calls.last_failed = call;
  }
  return work;
}

// Null unless it is the work of a hooked call. A work that has been freed may have left its address to another.
const CallPtr* find_unwaited(PyObject* work) {
  const auto found = calls.unwaited.find(work);
  if (found == calls.unwaited.end() || !attempt(PyObject_CallNoArgs(found->second.work.ptr())).is(work)) return nullptr;
  return &found->second.call;
}

void add_blocked(const CallPtr& call, int64_t ns) try {
  Blocked& blocked = calls.blocked[{call->caller.get(), call->backend.get(), call->method}];
  if (!blocked.first) blocked.first = call;
  blocked.ns += std::max<int64_t>(ns, 0);
} catch (const std::bad_alloc&) {
  // The wait goes uncounted.
}

PyObject* wait_on_work(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  Call* awaited = nullptr;
  try {
    if (const CallPtr* found = count ? find_unwaited(args[0]) : nullptr) {
      calls.waits.push_back({*found, PyThread_get_thread_ident(), count > 1 || keywords});
      awaited = found->get();
    }
  } catch (const std::bad_alloc&) {
    // The wait goes unseen.
  }
  const int64_t began_ns = awaited ? wall_clock_ns() : 0;
  PyObject* result = forward(self, args, count, keywords);
  if (awaited) {
    const CallPtr call = end_wait(awaited);
    call->end_ns = wall_clock_ns();
    if (call->backend->counts_transfers) add_blocked(call, call->end_ns - began_ns);  // NCCL's wait returns at once
    call->failed = !result;
    if (result) calls.unwaited.erase(args[0]);
    if (!result) calls.last_failed = call;
  }
  return result;
}

// A method as pybind makes them: a built-in function inside an `instancemethod`. pybind would take anything else for a
// subclass's override, and Dynamo would bind it wrongly.
nb::object as_method(nb::handle original, Function function, nb::handle target, const Method* method) {
  auto copy = [&](const char* name) { return strdup(nb::str(nb::object(original.attr(name))).c_str()); };
  const auto entry = reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function));
  auto* definition = new PyMethodDef{copy("__name__"), entry, METH_FASTCALL | METH_KEYWORDS, copy("__doc__")};
  // pybind reads a capsule in this place as one of its own, so the hook's address goes in an integer.
  const nb::int_ address(reinterpret_cast<uintptr_t>(new Hook{target.inc_ref().ptr(), method}));
  const nb::object module = original.attr("__module__");
  const nb::object built_in = nb::steal(PyCFunction_NewEx(definition, address.ptr(), module.ptr()));
  if (PyObject* made = built_in ? PyInstanceMethod_New(built_in.ptr()) : nullptr) return nb::steal(made);
  throw nb::python_error();
}

}  // namespace

int64_t Backend::sequence() { return as_int(attempt(PyObject_CallNoArgs(read_sequence.ptr()))); }

int64_t Backend::started() {
  if (!shifting && !read_sequence.is_none()) last = std::max(last, sequence() - transfers);
  return last;
}

nb::object hook_method(nb::handle original, const Method* method) {
  return as_method(original, call_on_group, original, method);
}

nb::object hook_wait(nb::handle original) { return as_method(original, wait_on_work, original, nullptr); }

nb::object replace_method(nb::handle original, nb::callable function) {
  return as_method(original, forward, function, nullptr);
}

}  // namespace shoal::hooks
