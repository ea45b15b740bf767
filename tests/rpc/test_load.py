"""A fast caller is slowed, and memory stays flat."""

import threading
import time

import psutil
import pytest
import torch

import shoal
from shoal import rpc
from shoal.rpc import _window
from tests.rpc.workers import Thing, count_living, echo, on_first, signal, wait_for
from tests.support.ranks import wait_until

batch = []
batch_lock = threading.Lock()


def memory():
    return psutil.Process().memory_info().rss


def hold(_):
    wait_for("go")


@rpc.functions.async_execution
def answer_when_all_are_here(count):
    future = torch.futures.Future()
    with batch_lock:
        batch.append(future)
        full = len(batch) == count
    for waiting in batch if full else ():
        waiting.set_result(count)
    return future


@pytest.mark.parametrize("call", [rpc.rpc_async, rpc.remote])
@pytest.mark.parametrize(("size", "room"), [(1, _window.MAX_CALLS), (_window.MAX_BYTES // 4, 4)])
def test_a_caller_waits_while_the_callee_has_a_backlog(call, size, room):
    def main():
        sent, payload = [], torch.empty(size, dtype=torch.uint8)

        def flood():
            for _ in range(room + 3):
                sent.append(call("w1", hold, (payload,)))

        thread = threading.Thread(target=flood)
        thread.start()
        wait_until(lambda: len(sent) >= room)
        thread.join(0.1)
        assert len(sent) == room
        with pytest.raises(shoal.Timeout, match="was never sent"):
            rpc.rpc_async("w1", int, timeout=0.01).wait()
        assert rpc.rpc_sync("w0", lambda: not rpc.rpc_async("w1", int).done()), "a handler is not held back"
        agent = rpc._get_current_rpc_agent()
        agent.client.call_one_way([agent.directory.find("w1")], signal, ("go",))  # a call would wait behind the backlog
        thread.join()
        return len(sent)

    assert on_first(2, main, num_worker_threads=2) == room + 3


def test_calls_that_wait_for_later_calls_are_not_held_back_for_ever():
    count = _window.MAX_CALLS + 10

    def main():
        futures = [rpc.rpc_async("w1", answer_when_all_are_here, (count,)) for _ in range(count)]
        return set(torch.futures.wait_all(futures))

    assert on_first(2, main) == {count}


def growth(calls, rrefs, **options):
    """How much each side's memory grows, after a first fifth of the work has warmed it up."""

    def work(share):
        tensor = torch.ones(64)
        for i in range(calls * share // 5):
            rpc.rpc_async("w1", echo, (tensor if i % 4 == 0 else i,))
        for i in range(rrefs * share // 5):
            rref = rpc.remote("w1", Thing, (i,))
            if i % 8 == 0:
                rpc.rpc_async("w1", echo, ((rref, rpc.RRef(Thing())),))
        del rref
        wait_until(lambda: not rpc._get_current_rpc_agent().client.pending)
        wait_until(lambda: rpc.rpc_sync("w1", count_living) == count_living() == 0)
        return memory(), rpc.rpc_sync("w1", memory)

    def main():
        before, after = work(1), work(5)
        return [(late - early) / 2**20 for early, late in zip(before, after, strict=True)]

    return on_first(2, main, **options)


def test_memory_is_flat_over_many_calls_and_rrefs():
    assert max(growth(40_000, 15_000)) < 5


@pytest.mark.long
def test_memory_is_flat_over_a_million_calls_and_100_000_rrefs():
    assert max(growth(1_000_000, 100_000, patience_s=600)) < 10


def test_idle_workers_use_no_cpu():
    def cpu_while_idle():
        start = time.process_time()
        time.sleep(0.5)
        return time.process_time() - start

    def main():
        rpc.remote("w1", Thing).to_here()
        other = rpc.rpc_async("w1", cpu_while_idle)
        return cpu_while_idle(), other.wait()

    assert max(on_first(2, main)) < 0.05
