// The Work that the native entry returns: a subclass of torch's, with a `Call` inside and a native `wait`.
//
// Making and freeing torch's part of it would cost as much as a small op. So one that loses its last reference is
// emptied and kept for a later call.
#include <Python.h>
#include <datetime.h>

#include <cmath>

#include "entry.h"
#include "method.h"

namespace shoal {
namespace {

// Set once, by `make_type`.
PyTypeObject* work_type;
PyTypeObject* torchs_type;
Py_ssize_t call_offset;

std::array<PyObject*, 64> spares;
size_t spare_count = 0;

template <typename Visit>
void for_each_object(Call& call, Visit visit) {
  for (nb::object* object : {&call.general, &call.id, &call.recipe, &call.entry}) visit(*object);
  for (nb::object& tensor : call.tensors) visit(tensor);
}

int traverse(PyObject* self, visitproc visit, void* context) {
  int result = visit(reinterpret_cast<PyObject*>(Py_TYPE(self)), context);
  for_each_object(call_of(self), [&](nb::object& object) {
    if (object && !result) result = visit(object.ptr(), context);
  });
  return result;
}

int clear(PyObject* self) {
  Call& call = call_of(self);
  for_each_object(call, [](nb::object& object) { Py_XDECREF(object.release().ptr()); });
  call.tensors.clear();
  call.op.reset();
  call.key.clear();
  call.extents.clear();
  return 0;
}

PyObject* allocate(PyTypeObject* type, Py_ssize_t items) {
  PyObject* self = PyType_GenericAlloc(type, items);
  if (self) new (&call_of(self)) Call;
  return self;
}

void deallocate(PyObject* self) {
  PyObject_GC_UnTrack(self);
  PyObject_ClearWeakRefs(self);
  clear(self);
  if (spare_count < spares.size()) {
    Py_SET_REFCNT(self, 1);
    spares[spare_count++] = self;
  } else {
    call_of(self).~Call();
    torchs_type->tp_dealloc(self);
  }
}

// Null for an object that Python has made by itself, which has no call.
Call* checked_call(nb::handle work) {
  return Py_TYPE(work.ptr()) == work_type && call_of(work).entry ? &call_of(work) : nullptr;
}

Call& expect_call(nb::handle work) {
  if (Call* call = checked_call(work)) return *call;
  throw nb::type_error("expected the work of a call");
}

// As in torch, zero means none.
bool is_no_timeout(PyObject* timeout) {
  return timeout == Py_None || (PyDelta_CheckExact(timeout) && !PyObject_IsTrue(timeout));
}

// Leaves timeouts and failures to Python.
struct WaitMethod final : Method {
  nb::object call(PyObject* self, Arguments arguments) const override {
    const auto given = arguments.positional;
    Call* const call = checked_call(self);
    if (!call || call->general || arguments.names || given.size() > 1 || !std::ranges::all_of(given, is_no_timeout))
      return {};
    if (call->id) {
      Entry& entry = *nb::inst_ptr<Entry>(call->entry);
      try {
        if (wait_for_op(entry.engine, *call->op, INFINITY) != Op::kSucceeded || call->general) return {};
      } catch (const nb::python_error&) {
        nb::handle(self).attr("settle")();  // the op may have ended meanwhile, and would not be announced
        throw;
      }
      if (const nb::object id = std::move(call->id); id && PyDict_DelItem(entry.unsettled.ptr(), id.ptr()))
        throw nb::python_error();
      call->release_inputs();
    }
    return nb::borrow(Py_True);
  }
};

// `base` derives from `torchs`, and adds only methods.
nb::object make_type(nb::type_object base, nb::type_object torchs) {
  PyDateTime_IMPORT;
  if (!PyDateTimeAPI) throw nb::python_error();
  torchs_type = reinterpret_cast<PyTypeObject*>(torchs.ptr());
  call_offset = reinterpret_cast<PyTypeObject*>(base.ptr())->tp_basicsize;
  PyType_Slot slots[] = {
      {Py_tp_alloc, reinterpret_cast<void*>(allocate)},
      {Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
      {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
      {Py_tp_clear, reinterpret_cast<void*>(clear)},
      {},
  };
  const auto size = static_cast<int>(call_offset + sizeof(Call));
  PyType_Spec spec{"shoal._backend.native_work.NativeWork", size, 0, Py_TPFLAGS_HAVE_GC, slots};
  nb::object type = nb::steal(PyType_FromSpecWithBases(&spec, base.ptr()));
  if (!type) throw nb::python_error();
  type.attr("wait") = bind_method(new WaitMethod, nb::borrow<nb::callable>(base.attr("wait")));
  work_type = reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr());
  return type;
}

// The first work that is offered takes over, and keeps the inputs alive from then on.
nb::object hand_to(nb::handle work, nb::object general) {
  Call& call = expect_call(work);
  if (!call.general) {
    call.general = std::move(general);
    call.release_inputs();
  }
  return call.general;
}

nb::tuple describe(nb::handle work) {
  const Call& call = expect_call(work);
  const Recipe& recipe = *nb::inst_ptr<Recipe>(call.recipe);
  nb::list tensors, outputs;
  for (const nb::object& tensor : call.tensors)
    if (tensor) tensors.append(tensor);
  for (uint32_t index : recipe.outputs) outputs.append(call.tensors[index]);
  return nb::make_tuple(nb::inst_ptr<Entry>(call.entry)->owner, call.op ? nb::cast(OpHandle{call.op}) : nb::none(),
                        tensors, outputs);
}

}  // namespace

Call& call_of(nb::handle work) {
  return *reinterpret_cast<Call*>(reinterpret_cast<std::byte*>(work.ptr()) + call_offset);
}

void Call::release_inputs() {
  const auto& outputs = nb::inst_ptr<Recipe>(recipe)->outputs;
  for (uint32_t index = 0; index < tensors.size(); ++index)
    if (!std::ranges::binary_search(outputs, index)) Py_XDECREF(tensors[index].release().ptr());
}

nb::object new_work() {
  if (!spare_count) return nb::handle(reinterpret_cast<PyObject*>(work_type))();
  PyObject* work = spares[--spare_count];
  PyObject_GC_Track(work);
  return nb::steal(work);
}

void bind_work(nb::module_& m) {
  m.def("make_work_type", make_type);
  m.def("describe_work", describe);
  m.def("general_work", [](nb::handle work) { return expect_call(work).general ? call_of(work).general : nb::none(); });
  m.def("hand_work_to", hand_to);
}

}  // namespace shoal
