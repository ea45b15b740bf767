import asyncio
import functools
import gc
import json
import operator
import os
import signal as signals
import threading
import time

import pytest
import torch

import shoal
from shoal import rpc
from shoal._diagnosis import trace
from shoal._diagnosis.monitor import Monitor
from shoal._diagnosis.reports import Query
from tests.rpc.workers import Thing, count_living, echo, fail, on_first, run_workers, signal, wait_for
from tests.support.ranks import wait_until

counter = 0
running = []


def increment():
    global counter
    counter += 1
    return counter


class Counted:
    @classmethod
    def increment(cls):
        global counter
        counter += 1
        return counter


def whoami():
    return rpc.get_worker_info().name


def bounce(depth, how):
    if depth == 0:
        return 0
    other, args = 1 - rpc.get_worker_info().id, (depth - 1, how)
    match how:
        case "sync":
            return 1 + rpc.rpc_sync(other, bounce, args)
        case "wait":
            return 1 + rpc.rpc_async(other, bounce, args).wait()
        case "wait_all":
            return 1 + torch.futures.wait_all([rpc.rpc_async(other, bounce, args)])[0]
        case "then":
            return rpc.rpc_async(other, int).then(lambda _: 1 + rpc.rpc_sync(other, bounce, args)).wait()
        case "to_here":
            return 1 + rpc.remote(other, bounce, args).to_here()


def overlap():
    running.append(None)
    time.sleep(0.02)
    seen = len(running)
    running.pop()
    return seen


@rpc.functions.async_execution
def forward(to, value):
    return rpc.rpc_async(to, echo, (value,)).then(lambda future: future.wait() + 1)


async def forward_awaiting(to, value):
    await asyncio.sleep(0.001)
    return await rpc.rpc_async(to, echo, (value,)) + 1


async def fail_later():
    await asyncio.sleep(0)
    raise KeyError("late")


def each_way(to, function, *args, **kwargs):
    return [
        rpc.rpc_sync(to, function, args, kwargs),
        rpc.rpc_async(to, function, args, kwargs).wait(),
        rpc.remote(to, function, args, kwargs).to_here(),
    ]


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_each_worker_reaches_each_by_name_rank_or_info(transport):
    def main(rank):
        assert rpc.get_worker_info() == rpc.WorkerInfo(f"w{rank}", rank)
        for other in range(3):
            for to in other, f"w{other}", rpc.get_worker_info(f"w{other}"):
                assert each_way(to, whoami) == [f"w{other}"] * 3
            assert each_way(other, int, "11", base=2) == [3] * 3

    run_workers(3, main, env={"SHOAL_TRANSPORT": transport})


def test_bad_arguments_are_named_and_cost_nothing():
    def main():
        for call in rpc.rpc_sync, rpc.rpc_async, rpc.remote:
            with pytest.raises(shoal.Error, match=r"'w7'.*w0, w1"):
                call("w7", int)
            with pytest.raises(ValueError, match="name, its rank or its WorkerInfo"):
                call(0.5, int)
            with pytest.raises(TypeError, match="callable"):
                call("w1", 3)
            with pytest.raises(TypeError, match="args must be a tuple"):
                call("w1", echo, torch.ones(1, 3))
            with pytest.raises(TypeError, match="timeout"):
                call("w1", int, timeout="1")
            with pytest.raises(ValueError, match="timeout"):
                call("w1", int, timeout=-2)
            with pytest.raises(TypeError, match="pickle"):
                call("w1", echo, ((rpc.RRef(Thing()), threading.Lock()),))
            with pytest.raises(TypeError, match="TorchScript"):
                call("w1", torch.jit.CompilationUnit("def f(x):\n  return x\n").f, (torch.ones(1),))
        assert rpc._get_debug_info()["num_owner_rrefs"] == "0"
        return rpc.rpc_sync("w1", int)

    assert on_first(2, main) == 0


def test_lambdas_travel_whole_and_named_functions_use_the_callees_globals():
    def main():
        offset = torch.ones(2)

        class Local:
            def get(self):
                return 5

        assert rpc.rpc_sync("w1", lambda x: x + offset, (1,)).tolist() == [2, 2]
        assert rpc.rpc_sync("w1", lambda: lambda: 4)() == 4
        assert type(rpc.rpc_sync("w1", Local)) is Local
        assert rpc.rpc_sync("w1", functools.partial(operator.add, 1), (2,)) == 3
        method = Counted.increment
        return [rpc.rpc_sync("w1", call) for call in (increment, lambda: increment(), lambda: method())], counter

    assert on_first(2, main) == ([1, 2, 3], 0)


@pytest.mark.parametrize("how", ["sync", "wait", "wait_all", "then", "to_here"])
def test_calls_nest_200_deep_on_four_threads(how):
    def main():
        assert rpc.rpc_sync("w1", bounce, (200, how)) == 200
        wait_until(lambda: threading.active_count() < 16)
        return max(torch.futures.wait_all([rpc.rpc_async("w1", overlap) for _ in range(12)]))

    assert 1 < on_first(2, main, num_worker_threads=4) <= 4


def test_one_worker_thread_runs_one_call_at_a_time_in_order():
    def main():
        assert torch.futures.wait_all([rpc.rpc_async("w1", overlap) for _ in range(4)]) == [1] * 4
        return torch.futures.wait_all([rpc.rpc_async("w1", increment) for _ in range(100)])

    assert on_first(2, main, num_worker_threads=1) == list(range(1, 101))


def test_a_blocked_call_holds_up_no_other():
    def main():
        for round_ in range(50):
            blocked = [rpc.rpc_async("w1", wait_for, (round_, i)) for i in range(3)]
            rpc.rpc_sync("w1", signal, (round_,))
            assert torch.futures.wait_all(blocked) == [0, 1, 2]

    on_first(2, main, num_worker_threads=4)


def test_threads_that_call_at_once_each_get_their_own_results():
    def main(rank):
        results = {}

        def work(thread):
            results[thread] = [each_way(1 - rank, echo, (thread, i)) for i in range(100)]

        threads = [threading.Thread(target=work, args=(thread,)) for thread in range(6)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert results == {thread: [[(thread, i)] * 3 for i in range(100)] for thread in range(6)}

    run_workers(2, main)


def test_a_target_may_return_a_future_or_be_a_coroutine():
    def main():
        for target in forward, torch.distributed.rpc.functions.async_execution(lambda *a: forward(*a)):
            assert each_way("w1", target, "w2", 1) == [2] * 3
        assert each_way("w1", forward_awaiting, "w2", 1) == [2] * 3
        with pytest.raises(KeyError, match="late"):
            rpc.rpc_sync("w1", fail_later)
        with pytest.raises(shoal.Error, match="returned a int"):
            rpc.rpc_sync("w1", rpc.functions.async_execution(lambda: 1))

        async def many():
            return await asyncio.gather(*(rpc.rpc_async("w1", forward_awaiting, ("w0", i)) for i in range(200)))

        return asyncio.run(many())

    assert on_first(3, main, num_worker_threads=1) == list(range(1, 201))


def test_futures_are_torch_futures():
    def main():
        held = rpc.rpc_async("w1", wait_for, ("go", 1))
        assert isinstance(held, torch.futures.Future) and not held.done()
        chain, threads = held, []
        for _ in range(5000):
            chain = chain.then(lambda future: future.value() + 1)
        held.add_done_callback(lambda _: threads.append(threading.current_thread().name))
        plain = torch.futures.Future()
        both = torch.futures.collect_all([chain, plain])
        rpc.rpc_sync("w1", signal, ("go",))
        assert chain.wait() == 5001 and torch._C.Future.wait(held) == 1 and not both.done()
        plain.set_result(7)
        assert [future.wait() for future in both.wait()] == [5001, 7]
        assert wait_until(lambda: threads) == ["shoal-rpc-callback"]
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            held.then(lambda _: 1 / 0).wait()

    on_first(2, main)


def test_wait_all_raises_without_waiting_for_the_other_calls():
    def main():
        held = rpc.rpc_async("w1", wait_for, ("go",))
        with pytest.raises(ValueError, match="first"):
            torch.futures.wait_all([held, rpc.rpc_async("w1", fail, (ValueError("first"),))])
        assert not held.done()
        rpc.rpc_sync("w1", signal, ("go",))

    on_first(2, main)


def test_a_timeout_names_the_worker_and_the_line_and_the_late_reply_is_let_go():
    def late():
        return wait_for("go", rpc.RRef(Thing()))

    def main():
        assert rpc.get_rpc_timeout() == 30
        for attempt in (
            lambda: rpc.rpc_sync("w1", late, timeout=0.05),
            lambda: rpc.rpc_async("w1", late, timeout=0.05).wait(),
            lambda: rpc.remote("w1", late).to_here(0.05),
        ):
            with pytest.raises(shoal.Timeout, match=r'0.05 s: \w+ on worker "w1".*called at \S+:\d+') as caught:
                attempt()
            assert caught.value.ranks == [1]
        del caught
        gc.collect()  # pytest keeps the traceback, and so the RRef, in a cycle
        wait_until(lambda: rpc.rpc_sync("w1", count_living) == 3)
        rpc.rpc_sync("w1", signal, ("go",))
        wait_until(lambda: rpc.rpc_sync("w1", count_living) == 0)
        assert [rpc.rpc_sync("w1", echo, (i,)) for i in range(5)] == list(range(5))

    on_first(2, main, rpc_timeout=30)


def test_ctrl_c_ends_every_kind_of_wait():
    def main():
        for wait in (
            lambda: rpc.rpc_sync("w1", wait_for, ("go",)),
            lambda: rpc.rpc_async("w1", wait_for, ("go",)).wait(),
            lambda: torch.futures.wait_all([rpc.rpc_async("w1", wait_for, ("go",))]),
            lambda: rpc.remote("w0", wait_for, ("go",)).local_value(),
        ):
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.05, os.kill, (os.getpid(), signals.SIGINT)).start()
                wait()
        signal("go")
        rpc.rpc_sync("w1", signal, ("go",))
        return rpc.rpc_sync("w1", echo, (1,))

    assert on_first(2, main) == 1


def report_of(name):
    """Asks as `shoal status` and `shoal trace` do."""
    agent = rpc._get_current_rpc_agent()
    survey = Monitor.of(agent.node).surveyor.survey([agent.directory.find(name).peer], 20, Query(history=100))
    (report,) = agent.node.loop.submit(survey).result().values()
    return report


def start_waiting():
    rpc.rpc_async("w1", wait_for, ("go",))


def test_calls_are_reported_to_status_and_trace():
    def main():
        rpc.rpc_sync("w1", echo, (1,))
        start_waiting()
        report = rpc.rpc_sync("w1", report_of, ("w0",))
        rpc.rpc_sync("w1", signal, ("go",))
        return report

    whole = on_first(2, main)
    slices = [event["name"] for event in json.loads(trace.render([whole]))["traceEvents"] if event["ph"] == "X"]
    assert slices == ["echo", "wait_for", "report_of"]
    report = whole.rpc
    (done,), (pending, _) = report.recent, report.pending
    assert (report.name, done.name, pending.name, pending.peer) == (
        "w0",
        "echo",
        "wait_for",
        "w1",
    )
    assert done.start_ns < done.end_ns < pending.start_ns and pending.end_ns is None
    assert "test_calls.py:" in pending.site
