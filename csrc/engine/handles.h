// Python's references to the engine and its ops, and how a thread that holds the GIL starts and awaits an op.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "../common/gil.h"
#include "call_site.h"
#include "engine.h"

namespace shoal {

namespace nb = nanobind;

struct EngineHandle {
  EngineHandle() = default;
  EngineHandle(const EngineHandle&) = delete;
  ~EngineHandle() {
    if (!engine.inherited()) delete &engine;
  }
  Engine& engine = *new Engine;
};
struct PlanHandle {
  std::shared_ptr<const Plan> plan;
};
struct OpHandle {
  OpPtr op;
};
struct Dtype {
  std::shared_ptr<const std::string> name;
  uint32_t code;
};
struct CallerHandle {
  CallerPtr caller;
};

// The caller adds the collective's buffers.
OpPtr make_collective(uint64_t channel, const std::shared_ptr<const Plan>& plan, CallerPtr caller);
OpPtr make_transfer(Op::Type type, uint64_t channel, int rank, int64_t tag, const Dtype& dtype, std::byte* data,
                    uint64_t bytes);

// None of these waits for the engine's mutex while it holds the GIL.
void start_op(Engine& engine, const OpPtr& op, Op::Announce announce);
// Starts the op and returns its outcome. An exception from a signal handler fails it.
int run_op(Engine& engine, const OpPtr& op);
// Returns the outcome, which after the timeout is kPending.
int wait_for_op(Engine& engine, Op& op, double timeout_s);

// Calls `work(held)` with the engine's mutex. If another thread has that for long, it does so without the GIL.
template <typename Work>
auto with_lock(Engine& engine, Work work) {
  if (Engine::Lock held = engine.try_lock()) return work(held);
  WithoutGil released;
  Engine::Lock held = engine.lock();
  return work(held);
}

// Calls `attempt(deadline)` without the GIL until it returns true, and runs Python's signal handlers in between.
template <typename Attempt>
bool wait_interruptibly(double timeout_s, Attempt attempt) {
  constexpr auto kSignalCheck = std::chrono::milliseconds(100);
  auto now = Clock::now();
  const std::chrono::duration<double> timeout(timeout_s > 0 ? std::min(timeout_s, 1e9) : 0);
  const auto deadline = now + std::chrono::duration_cast<Clock::duration>(timeout);
  for (bool gets_signals = true;; gets_signals = syscall(SYS_gettid) == getpid()) {
    {
      WithoutGil released;
      if (attempt(gets_signals ? std::min(deadline, now + kSignalCheck) : deadline)) return true;
    }
    raise_pending_signal();
    if ((now = Clock::now()) >= deadline) return false;
  }
}

// Calls `prepare`, and returns false if C++ or Python had no memory for it.
template <typename Prepare>
bool has_memory_for(Prepare prepare) {
  try {
    prepare();
    return true;
  } catch (const std::bad_alloc&) {
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_MemoryError)) throw;
  } catch (const std::exception&) {  // nanobind reports a failed conversion as its own error, and leaves Python's set
    if (!PyErr_Occurred() || !PyErr_ExceptionMatches(PyExc_MemoryError)) throw;
    PyErr_Clear();
  }
  return false;
}

}  // namespace shoal
