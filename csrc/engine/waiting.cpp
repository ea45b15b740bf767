// Who does the work, and how threads wait.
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
constexpr auto kSpinOfOwnThread = microseconds(40);  // it competes with the user's computation
// A yield to a thread that computes costs its whole time slice, whereas a sleeper that is woken gets the core back.
constexpr auto kSlowYield = microseconds(1500);
constexpr auto kRestFromYielding = microseconds(50000);
// Between calls that follow each other closely the engine's thread keeps away, so that no peer pays to wake it.
constexpr auto kBriefPark = microseconds(2000);

void relax_cpu() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

void Engine::set_crowded(bool crowded) {
  Lock held = lock();
  crowded_ = crowded;
}

void Engine::enter(Op& op) {
  Lock held = lock();
  // A send or recv is late only from the moment that somebody waits for it.
  if (op.type != Op::kCollective && op.waiters.empty()) op.moved = true;
  op.waiters.push_back(note_thread());
}

void Engine::leave(Op& op) {
  Lock held = lock();
  if (auto self = std::ranges::find(op.waiters, note_thread()); self != op.waiters.end()) op.waiters.erase(self);
}

bool Engine::wait(Op& op, Clock::time_point deadline) {
  Lock held = lock();
  Waiter waiter{.op = &op};
  return wait_as_caller(held, waiter, deadline,
                        [&] { return op.outcome.load(std::memory_order_relaxed) != Op::kPending; });
}

void Engine::poll() {
  Lock held = lock();
  if (spinner_ || closed_) return;
  if (tcp_links_) check_sockets(0);
  if (progress()) hand_over();
}

bool Engine::wait_as_caller(Lock& held, Waiter& waiter, Clock::time_point deadline, const std::function<bool()>& done) {
  callers_.push_back(&waiter);
  const bool result = drive(held, waiter, deadline, done);
  std::erase(callers_, &waiter);
  if (result) caller_was_here_ = true;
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
  auto patience = &waiter == &own_waiter_ ? kSpinOfOwnThread : kSpinOtherwise;
  if (waiter.op) patience = crowded_ ? kCrowdedSpinForOp : kSpinForOp;
  spinner_ = &waiter;
  if (presence_.asleep.load(std::memory_order_relaxed)) presence_.asleep.store(0, std::memory_order_relaxed);
  for (auto last_moved = Clock::now();;) {
    if (tcp_links_) check_sockets(0);
    const bool moved = progress();
    if (done()) break;
    const auto now = Clock::now();
    if (moved) last_moved = now;
    const bool yield = !moved && (crowded_ || now - last_moved > kSpinWithoutYielding);
    if (now >= deadline || now - last_moved > patience || (yield && now < no_yields_until_)) break;
    if (moved && !mutex_.wanted()) continue;
    mutex_.unlock();
    if (yield) {
      sched_yield();
    } else {
      relax_cpu();
    }
    const bool lost_the_core = yield && Clock::now() - now > kSlowYield;
    mutex_.lock_after_the_others();
    if (lost_the_core) no_yields_until_ = Clock::now() + kRestFromYielding;
  }
  spinner_ = nullptr;
  if (sleeper_) {  // its doorbell was off, so it may have missed something
    presence_.asleep.store(1);
    if (progress()) wake(*sleeper_);
  }
}

void Engine::sleep(Lock& held, Waiter& waiter, Clock::time_point deadline, const std::function<bool()>& done) {
  if (spinner_ || sleeper_) {
    std::condition_variable_any wakeup;
    waiter.wakeup = &wakeup;
    waiter.asleep = true;
    wakeup.wait_until(held, deadline, [&] { return !waiter.asleep; });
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
    mutex_.lock_after_the_others();
  }
}

void Engine::wake(Waiter& waiter) {
  if (!std::exchange(waiter.asleep, false)) return;
  if (&waiter == sleeper_) {
    ring_doorbell(doorbell_.get());
  } else {
    waiter.wakeup->notify_one();
  }
}

bool Engine::has_urgent_work() const { return !running_.empty() || !with_output_.empty() || backlogged_links_ > 0; }

// Called by a thread that is about to leave the engine.
void Engine::hand_over() {
  if (spinner_) return;
  if (sleeper_) {
    if (has_urgent_work()) wake(*sleeper_);
  } else if (!callers_.empty()) {
    if (std::ranges::all_of(callers_, &Waiter::asleep)) wake(*callers_.front());
  } else if (parked_ == Parked::kNo) {
    wake(own_waiter_);
  } else if (parked_ == Parked::kUntilTick || has_urgent_work()) {
    unpark_.notify_one();
  }
}

void Engine::run_thread() {
  Lock held = lock();
  auto should_keep_away = [&] { return closed_ || !callers_.empty() || (caller_was_here_ && !has_urgent_work()); };
  while (!closed_) {
    tick();
    if (!should_keep_away()) {
      drive(held, own_waiter_, next_tick(), should_keep_away);
      continue;
    }
    parked_ = std::exchange(caller_was_here_, false) ? Parked::kBriefly : Parked::kUntilTick;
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
