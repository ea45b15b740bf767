#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

namespace shoal {

// Releases the GIL for as long as it lives. Unlike nanobind's guard, it is safe on a daemon thread.
struct WithoutGil {
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state);
    } catch (...) {
      // The interpreter is finalizing, and ends this daemon thread by unwinding it, which would abort here. Park it.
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
