// A method in C++ that serves the usual calls, and passes every other to a Python function.
//
// It is an object of a type of its own. pybind11 would not take a built-in function for an override, so torch's C++
// would not call it.
#pragma once

#include <nanobind/nanobind.h>

#include <span>

namespace shoal {

struct Arguments {
  std::span<PyObject* const> positional;  // after `self`
  PyObject* names;                        // null, or a tuple for the values that follow the positional ones
};

class Method {
 public:
  virtual ~Method() = default;
  // Returns an invalid object for a call that it leaves to Python, and has then done nothing.
  virtual nanobind::object call(PyObject* self, Arguments arguments) const = 0;
};

// For a class attribute. It is never freed.
nanobind::object bind_method(const Method* method, nanobind::callable general);

}  // namespace shoal
