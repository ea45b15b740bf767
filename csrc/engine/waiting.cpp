// Which thread makes progress, and how threads wait.
//
// A waiting thread spins briefly and then sleeps. At most one thread spins, and at most one sleeps in epoll; the
// others sleep on a condition of their own. A thread that leaves makes sure that somebody still watches the links.
#include <sched.h>

#include <algorithm>

#include "engine.h"

namespace shoal {
namespace {

using std::chrono::microseconds;

constexpr auto kSpinWithoutYielding = microseconds(15);
constexpr auto kSpinForOp = microseconds(5000);  // covers the usual lag between ranks in a training step
constexpr auto kCrowdedSpinForOp = microseconds(1000);
constexpr auto kSpinOtherwise = microseconds(150);
constexpr auto kBackgroundSpin = microseconds(40);  // it competes with the user's computation
// Yielding to a thread that computes costs a whole time slice, whereas a woken sleeper preempts it. So after one slow
// yield, waiters sleep instead for a while.
constexpr auto kSlowYield = microseconds(1500);
constexpr auto kYieldBackoff = microseconds(50000);
// Between back-to-back calls the background thread stays out of epoll, so that no peer needs a system call to wake it.
constexpr auto kBriefPark = microseconds(2000);
// A small op usually ends within this many rounds, which take some microseconds.
constexpr int kBriefRounds = 300;
constexpr int kBusyRound = 25;  // what a round that moves data counts for
constexpr uint64_t kMaxBriefBytes = 128 << 10;
// A line's async ops are expected to be waited for at once when this many in a row were, each within this time.
constexpr int kPromptWaits = 3;
constexpr int64_t kPromptWaitNs = 100'000;

void note_wait(const Op& op, int64_t now_ns) {
  if (now_ns - op.start_ns < kPromptWaitNs) op.times.line->prompt_waits = std::min(op.prompt_waits + 1, kPromptWaits);
}

}  // namespace

void Engine::set_crowded(bool crowded) {
  Lock held = lock();
  crowded_ = crowded;
}

void Engine::enter(Lock&, Op& op) {
  if (!op.channel) {
    if (op.announce != Op::kNever) note_wait(op, wall_clock_ns());
    return withdraw_announcement(op);
  }
  const int64_t now_ns = wall_clock_ns();
  note_wait(op, now_ns);
  Totals::on_blocked(op, now_ns);
  // A send or recv can count as stalled only from the moment that somebody waits for it.
  if (op.type != Op::kCollective && op.waiters.empty()) op.moved = may_stall_ = true;
  try {
    op.waiters.push_back(register_thread());
  } catch (const std::bad_alloc&) {
    if (op.channel) fail_for_memory(*op.channel);  // diagnosis would not see this wait, so it could hang unexplained
  }
}

void Engine::leave(Op& op) {
  Lock held = lock();
  if (auto self = std::ranges::find(op.waiters, thread_id()); self != op.waiters.end()) op.waiters.erase(self);
}

// Spares a small op the cost of a full wait: clock reads, a second turn at the mutex, and the caller's GIL.
bool Engine::wait_briefly(Lock&, Op& op) {
  if (op.channel) {
    const bool is_small = (op.run ? op.run->plan->bytes : op.bytes) <= kMaxBriefBytes;
    const bool is_alone = !spinner_ && !sleeper_ && callers_.empty() && running_.size() == !!op.run;
    if (!is_small || !is_alone || crowded_ || tcp_links_ || (op.run && op.number != op.channel->finished)) return false;
    for (int rounds = 0;; relax_cpu()) {
      rounds += progress(&op) ? kBusyRound : 1;
      if (!op.channel) break;
      if (rounds >= kBriefRounds || mutex_.wanted()) return false;
    }
  }
  recent_call_ = true;
  hand_over();
  return true;
}

bool Engine::wait(Op& op, Clock::time_point deadline) {
  Lock held = lock();
  Waiter waiter{.op = &op};
  auto done = [&] { return op.outcome.load(std::memory_order_relaxed) != Op::kPending; };
  return wait_as_caller(held, waiter, deadline, std::ref(done));
}

void Engine::poll(Lock&) {
  if (spinner_ || closed_) return;
  if (tcp_links_) check_sockets(0);
  if (progress()) hand_over();
}

// Pass `done` through std::ref, so that wrapping it allocates nothing.
bool Engine::wait_as_caller(Lock& held, Waiter& waiter, Clock::time_point deadline, const std::function<bool()>& done) {
  bool result;
  {
    const WaiterList::Entry entry(callers_, waiter);
    result = drive(held, waiter, deadline, done);
  }
  if (result) recent_call_ = true;
  hand_over();
  return result;
}

bool Engine::drive(Lock& held, Waiter& waiter, Clock::time_point deadline, const std::function<bool()>& done) {
  bool expecting = true;  // whether more is likely to come soon
  while (!done()) {
    if (!spinner_ && (expecting || has_urgent_work())) spin(waiter, deadline, done);
    if (done()) break;
    if (Clock::now() >= deadline) return false;
    tick();
    sleep(held, waiter, deadline, done);
    expecting = waiter.op != nullptr;
  }
  return true;
}

void Engine::spin(Waiter& waiter, Clock::time_point deadline, const std::function<bool()>& done) {
  auto spin_limit = &waiter == &background_waiter_ ? kBackgroundSpin : kSpinOtherwise;
  if (waiter.op) spin_limit = crowded_ ? kCrowdedSpinForOp : kSpinForOp;
  spinner_ = &waiter;
  struct Reset {
    ~Reset() { spinner = nullptr; }
    Waiter*& spinner;
  } reset{spinner_};
  if (presence_.asleep.load(std::memory_order_relaxed)) presence_.asleep.store(0, std::memory_order_relaxed);
  for (auto last_moved = Clock::now();;) {
    if (tcp_links_) check_sockets(0);
    const bool moved = progress(waiter.op);
    if (done()) break;
    const auto now = Clock::now();
    if (moved) last_moved = now;
    const bool yield = !moved && (crowded_ || now - last_moved > kSpinWithoutYielding);
    if (now >= deadline || now - last_moved > spin_limit || (yield && now < no_yields_until_)) break;
    if (moved && !mutex_.wanted()) continue;
    mutex_.unlock();
    if (yield) {
      sched_yield();
    } else {
      relax_cpu();
    }
    const bool lost_the_core = yield && Clock::now() - now > kSlowYield;
    mutex_.lock_after_waiters();
    if (lost_the_core) no_yields_until_ = Clock::now() + kYieldBackoff;
  }
  if (sleeper_) {  // peers did not ring the doorbell while this thread spun, so look once more
    presence_.asleep.store(1);
    if (progress()) wake(*sleeper_);
  }
}

void Engine::sleep(Lock& held, Waiter& waiter, Clock::time_point deadline, const std::function<bool()>& done) {
  if (spinner_ || sleeper_) {
    Wakeup wakeup;
    waiter.wakeup = &wakeup;
    waiter.asleep = true;
    held.unlock();
    {
      std::unique_lock own(wakeup.mutex);
      wakeup.changed.wait_until(own, deadline, [&] { return wakeup.signalled; });
    }
    held.lock();
    waiter.wakeup = nullptr;
    waiter.asleep = false;
    return;
  }
  presence_.asleep.store(1);
  if (!progress() && !done()) {
    const auto timeout = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    sleeper_ = &waiter;
    waiter.asleep = true;
    check_sockets(static_cast<int>(std::clamp<int64_t>(timeout, 0, 1000)), &held);
    waiter.asleep = false;
    sleeper_ = nullptr;
    presence_.asleep.store(0, std::memory_order_relaxed);
    progress();
  } else {
    presence_.asleep.store(0, std::memory_order_relaxed);
    // Steady traffic must not keep other threads from the mutex.
    mutex_.unlock();
    mutex_.lock_after_waiters();
  }
}

void Engine::wake(Waiter& waiter) {
  if (!std::exchange(waiter.asleep, false)) return;
  if (&waiter == sleeper_) {
    ring_doorbell(doorbell_.get());
  } else {
    {
      std::lock_guard own(waiter.wakeup->mutex);
      waiter.wakeup->signalled = true;
    }
    waiter.wakeup->changed.notify_one();  // it still exists: its thread needs the engine's mutex to return
  }
}

bool Engine::has_urgent_work() const { return !running_.empty() || !with_output_.empty() || backlogged_links_ > 0; }

// Called by a thread that is about to leave the engine. Makes sure that another one watches the links.
void Engine::hand_over() {
  if (spinner_) return;
  if (sleeper_) {
    if (has_urgent_work()) wake(*sleeper_);
  } else if (!callers_.empty()) {
    const Waiter* awake = callers_.first();
    while (awake && awake->asleep) awake = awake->next;
    if (!awake) wake(*callers_.first());
  } else if (parked_ == Parked::kNo) {
    wake(background_waiter_);
  } else if (parked_ == Parked::kUntilTick || has_urgent_work()) {
    unpark_.notify_one();
  }
}

// Likewise, after it has started an async op. Waking the background thread costs more than a small op, and is in vain
// if the caller comes straight back to wait. If it does not after all, the brief park ends soon.
void Engine::hand_over_async(Op& op) {
  recent_call_ = true;
  if (op.channel) op.prompt_waits = std::exchange(op.times.line->prompt_waits, 0);
  if (op.prompt_waits < kPromptWaits || parked_ != Parked::kBriefly || !callers_.empty()) hand_over();
}

void Engine::run_thread() {
  Lock held = lock();
  auto should_park = [&] { return closed_ || !callers_.empty() || (recent_call_ && !has_urgent_work()); };
  while (!closed_) {
    tick();
    if (!should_park()) {
      drive(held, background_waiter_, next_tick(), std::ref(should_park));
      continue;
    }
    parked_ = std::exchange(recent_call_, false) ? Parked::kBriefly : Parked::kUntilTick;
    if (callers_.empty()) {
      check_sockets(0);
      progress();
    } else {
      hand_over();
    }
    if (!callers_.empty() || !has_urgent_work())
      unpark_.wait_until(held, parked_ == Parked::kBriefly ? Clock::now() + kBriefPark : next_tick());
    parked_ = Parked::kNo;
  }
}

}  // namespace shoal
