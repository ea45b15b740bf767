#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

namespace shoal::store {

// Runs `work`, which must not throw, without the GIL.
template <typename Work>
void without_gil(Work&& work) {
  PyThreadState* state = PyEval_SaveThread();
  work();
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    // Python ends a daemon thread that wakes during its exit by unwinding it, which through C++ is an abort.
    while (true) pause();
  }
}

inline void raise_pending_signal() {
  if (PyErr_CheckSignals() < 0) throw nanobind::python_error();
}

}  // namespace shoal::store
