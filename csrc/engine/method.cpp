#include "method.h"

#include <structmember.h>

namespace nb = nanobind;

namespace shoal {
namespace {

struct MethodObject {
  PyObject ob_base;
  vectorcallfunc vectorcall;
  const Method* method;
  PyObject* general;
};

PyObject* call(PyObject* callable, PyObject* const* args, size_t flagged_count, PyObject* names) {
  const auto& self = *reinterpret_cast<MethodObject*>(callable);
  try {
    if (const auto count = static_cast<size_t>(PyVectorcall_NARGS(flagged_count)))
      if (nb::object result = self.method->call(args[0], {{args + 1, count - 1}, names})) return result.release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
  }
  return PyObject_Vectorcall(self.general, args, flagged_count, names);
}

PyObject* get(PyObject* method, PyObject* instance, PyObject*) {
  return instance && instance != Py_None ? PyMethod_New(method, instance) : Py_NewRef(method);
}

// Its name and the like are those of the Python function.
PyObject* get_attribute(PyObject* method, PyObject* name) {
  if (PyObject* found = PyObject_GenericGetAttr(method, name)) return found;
  PyErr_Clear();
  return PyObject_GetAttr(reinterpret_cast<MethodObject*>(method)->general, name);
}

PyMemberDef members[] = {
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(MethodObject, vectorcall), READONLY, nullptr},
    {"__wrapped__", T_OBJECT, offsetof(MethodObject, general), READONLY, nullptr},
    {},
};
PyType_Slot slots[] = {
    {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
    {Py_tp_descr_get, reinterpret_cast<void*>(get)},
    {Py_tp_getattro, reinterpret_cast<void*>(get_attribute)},
    {Py_tp_members, members},
    {},
};
PyType_Spec spec{"shoal._core.engine.Method", sizeof(MethodObject), 0,
                 Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR | Py_TPFLAGS_IMMUTABLETYPE |
                     Py_TPFLAGS_DISALLOW_INSTANTIATION,
                 slots};

}  // namespace

nb::object bind_method(const Method* method, nb::callable general) {
  static auto* const type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  MethodObject* object = type ? PyObject_New(MethodObject, type) : nullptr;
  if (!object) throw nb::python_error();
  object->vectorcall = call;
  object->method = method;
  object->general = general.release().ptr();
  return nb::steal(&object->ob_base);
}

}  // namespace shoal
