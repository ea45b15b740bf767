#include "handles.h"

#include <cmath>

namespace shoal {
namespace {

// The thread must have entered the op. If that ends, the thread has left it.
void wait_without_gil(Engine& engine, Op& op, double timeout_s) {
  auto leave = [&] { without_gil([&] { engine.leave(op); }); };
  try {
    if (!wait_interruptibly(timeout_s, [&](Clock::time_point deadline) { return engine.wait(op, deadline); })) leave();
  } catch (const nb::python_error&) {
    leave();
    throw;
  }
}

}  // namespace

OpPtr make_collective(uint64_t channel, const std::shared_ptr<const Plan>& plan, CallerPtr caller) {
  auto op = std::make_shared<Op>();
  op->channel_id = channel;
  op->description = plan->description;
  op->caller = std::move(caller);
  op->run = std::make_unique<Run>();
  op->run->plan = plan;
  op->run->buffers.reserve(plan->buffers);
  return op;
}

OpPtr make_transfer(Op::Type type, uint64_t channel, int rank, int64_t tag, const Dtype& dtype, std::byte* data,
                    uint64_t bytes) {
  auto op = std::make_shared<Op>();
  op->type = type;
  op->channel_id = channel;
  op->description = dtype.name;
  op->caller = find_caller();
  op->rank = rank;
  op->tag = tag;
  op->dtype = dtype.code;
  op->data = data;
  op->bytes = bytes;
  return op;
}

void start_op(Engine& engine, const OpPtr& op, Op::Announce announce) {
  with_lock(engine, [&](Engine::Lock& held) { engine.start(held, op, announce); });
}

int run_op(Engine& engine, const OpPtr& op) {
  const bool ended = with_lock(engine, [&](Engine::Lock& held) {
    engine.start(held, op, Op::kNever);
    return engine.wait_briefly(held, *op);
  });
  try {
    if (!ended) wait_without_gil(engine, *op, INFINITY);
  } catch (const nb::python_error&) {
    engine.fail_op(op->id, Op::kInterrupted);  // the caller's buffers are about to go
    throw;
  }
  return op->outcome.load(std::memory_order_acquire);
}

int wait_for_op(Engine& engine, Op& op, double timeout_s) {
  const bool ended = with_lock(engine, [&](Engine::Lock& held) {
    engine.enter(held, op);
    return engine.wait_briefly(held, op);
  });
  if (!ended) wait_without_gil(engine, op, timeout_s);
  return op.outcome.load(std::memory_order_acquire);
}

}  // namespace shoal
