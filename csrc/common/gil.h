#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

namespace shoal {

// Lets go of the GIL for as long as it lives. Unlike nanobind's guard, it is safe on a daemon thread.
struct WithoutGil {
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state);
    } catch (...) {
      // Python is ending, and tries to unwind this daemon thread through frames that cannot be unwound.
      for (;;) pause();
    }
  }
  PyThreadState* state = PyEval_SaveThread();
};

template <typename Work>
void without_gil(Work&& work) {
  WithoutGil released;
  work();
}

// Runs Python's signal handlers, and throws what one raises.
inline void raise_pending_signal() {
  if (PyErr_CheckSignals() < 0) throw nanobind::python_error();
}

}  // namespace shoal
