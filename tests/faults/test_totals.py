"""Totals by line, and the rule that names a straggler."""

import json
import os
import random
import time

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from shoal import rpc
from shoal._diagnosis import costs, straggler, totals
from shoal._diagnosis.straggler import Timing
from shoal._signature import Signature
from tests.faults.test_seeing import look, run
from tests.faults.trials import Trial, line_of, mark, marked, waits

LATE_S = 1.0


def lines_after(work, size=2, links="apart", **options):
    """Each rank's lines in `shoal status --json`, and the job."""

    def main(rank):
        work(rank)
        mark(f"done-{rank}")
        marked("never")

    with Trial(main, links, size, **options) as trial:
        for rank in range(size):
            trial.marked(f"done-{rank}")
        job = look(trial, ["running"] * size)
    return [rank["totals"]["lines"] for rank in job["ranks"]], job


def at(lines, function, text):
    (found,) = [line for line in lines if line["line"].endswith(line_of(function, text))]
    return found


@waits(5)
@pytest.mark.parametrize(("links", "size"), [("apart", 2), ("hosts", 3)])
def test_each_line_has_its_calls_and_bytes_and_lateness_counts_as_waiting_not_transfer(links, size):
    def work(rank):
        small, large = torch.ones(8), torch.ones(1 << 22)
        for _ in range(3000):  # more than the history holds
            dist.all_reduce(small, dist.ReduceOp.MAX)
        time.sleep(LATE_S * rank / (size - 1))
        dist.all_reduce(large)
        time.sleep(LATE_S * rank / (size - 1))
        dist.all_gather([torch.empty(8) for _ in range(size)], small)
        time.sleep(LATE_S * rank / (size - 1))
        if rank == 0:
            dist.send(large, size - 1)
        elif rank == size - 1:
            dist.recv(large, 0)

    ranks, job = lines_after(work, size, links)
    early, late = ranks[0], ranks[-1]
    for text, call, calls, nbytes in [
        ("MAX", "all_reduce", 3000, 3000 * 32),
        ("all_reduce(large)", "all_reduce", 1, 4 << 22),
        ("all_gather", "all_gather", 1, 32 * size),
        ("dist.send", "send", 1, 4 << 22),
    ]:
        line = at(early, work, text)
        assert (line["call"], line["calls"], line["bytes"]) == (call, calls, nbytes)
        assert line["transfer_s"] > 0
        assert calls > 1 or line["waiting_s"] > LATE_S / 2
    assert at(late, work, "dist.recv")["bytes"] == 4 << 22
    for text in ("all_reduce(large)", "all_gather"):
        assert at(late, work, text)["waiting_s"] < at(early, work, text)["waiting_s"] - LATE_S / 2
    assert at(early, work, "all_gather")["transfer_s"] < LATE_S / 2
    assert at(job["totals"]["lines"], work, "MAX")["calls"] == 3000 * size
    assert at(job["totals"]["lines"], work, "dist.send")["ranks"] == 1
    for rank in job["ranks"]:
        assert rank["totals"]["waiting_s"] + rank["totals"]["transfer_s"] < rank["totals"]["seconds"]


@waits(5)
def test_waiting_counts_only_while_a_thread_is_blocked_and_only_once():
    def work(rank):
        dist.barrier()
        time.sleep(LATE_S * rank)
        hidden = dist.all_reduce(torch.ones(1), async_op=True)
        time.sleep(1.5 * LATE_S * (1 - rank))
        hidden.wait()
        dist.barrier()
        time.sleep(LATE_S * rank)
        queued = [dist.broadcast(torch.ones(1), 0, async_op=True) for _ in range(20)]
        queued[-1].wait()

    (early, _), _ = lines_after(work)
    assert at(early, work, "hidden =")["waiting_s"] < LATE_S / 2
    assert LATE_S / 2 < at(early, work, "queued =")["waiting_s"] < 5 * LATE_S


@waits(4)
def test_a_program_with_endless_lines_keeps_a_bounded_table_and_loses_no_call():
    def work(rank):
        for number in range(1000):
            exec(compile("dist.barrier()", f"generated{number}.py", "exec"), {"dist": dist})

    (lines, _), job = lines_after(work)
    assert len(lines) == totals.MAX_LINES + 1
    assert (lines[-1]["line"], lines[-1]["calls"]) == ("other lines", 1000 - totals.MAX_LINES)
    assert job["totals"]["calls"] == 2000


def nap(tensor):
    time.sleep(0.2)
    return tensor


@waits(5)
def test_rpc_has_calls_bytes_and_waiting_but_no_transfer():
    def work(rank):
        options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{os.environ['TMPDIR']}/rpc")
        rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=options)
        data = (torch.ones(1 << 18),)
        for _ in range(3 * (rank == 0)):
            rpc.rpc_sync("w1", nap, data)
            torch.futures.wait_all([rpc.rpc_async("w1", nap, data).then(lambda done: None)])
            unawaited = rpc.rpc_async("w1", nap, data)
            while not unawaited.done():
                time.sleep(0.01)

    (lines, _), job = lines_after(work, init=False)
    for text in ("rpc_sync", "wait_all", "unawaited ="):
        line = at(lines, work, text)
        assert (line["call"].split(".")[-1].split()[-1], line["calls"]) == ("nap", 3)
        assert 6 << 20 < line["bytes"] < 7 << 20
        assert line["waiting_s"] == 0 if text == "unawaited =" else line["waiting_s"] > 0.3
        assert "transfer_s" not in line
    assert "transfer_s" not in job["totals"]


def test_a_tally_is_bounded_and_leaves_out_what_it_was_not_told():
    tally = totals.Tally()
    for number in range(1000):
        tally.add(f"a.py:{number}", Signature("all_to_all", "int64", 8, (1, 2, 30, 40)))
    tally.add_unseen(7)
    assert len(tally.lines()) == totals.MAX_LINES + 1
    summed = totals.of_job([totals.Totals(2, totals.merge(tally.lines()))])
    assert (summed["calls"], summed["bytes"]) == (1007, 24_000)
    assert not {"waiting_s", "transfer_s"} & {*summed, *summed["lines"][0]}
    assert "was not recorded" in costs.render(summed)


@waits(4)
def test_json_keeps_its_released_fields_and_one_slow_barrier_names_no_straggler():
    def work(rank):
        time.sleep(LATE_S * rank)
        dist.barrier()
        mark(f"done-{rank}")
        marked("never")

    with Trial(work, "apart", 2) as trial:
        trial.marked("done-0"), trial.marked("done-1")
        document = json.loads(run(trial, "status", "--json"))
        assert "wait most" not in run(trial, "status")
    (job,) = document["jobs"]
    assert (document["version"], job["slowest"], job["health"]["state"]) == (1, None, "healthy")
    assert job.keys() >= {"id", "command", "address", "ranks", "slowest"}
    released = {"rank", "worker", "host", "pid", "state", "detail", "call", "line", "seconds", "waits_for"}
    assert job["ranks"][0].keys() >= released


def simulate(steps, compute, groups=((0, 1, 2, 3),), skews=(0, 0, 0, 0), ends=True):
    """The timings of ranks that compute for `compute(rank, step)` seconds, and then meet in each group."""
    now, timings = [0.0] * 4, {rank: [] for rank in range(4)}
    for step in range(steps):
        now = [then + compute(rank, step) for rank, then in enumerate(now)]
        for group, members in enumerate(groups):
            end = max(now[rank] for rank in members) + 1e-4
            for rank in members:
                start_ns, end_ns = (round((time + skews[rank]) * 1e9) for time in (now[rank], end))
                timings[rank].append(Timing(group, step + 1, start_ns, end_ns if ends else start_ns))
                now[rank] = end
    return timings


@given(st.integers(0, 3), st.integers(5, 60), st.floats(0.1, 10), st.lists(st.floats(0, 1e4), min_size=4, max_size=4))
def test_a_rank_that_is_always_late_is_named_with_its_cost_whatever_the_clocks_say(slow, steps, late_s, skews):
    found = straggler.find(simulate(steps, lambda rank, _: 1 + late_s * (rank == slow), skews=skews), False)
    assert found == {"rank": slow, "came_last": steps, "collectives": steps, "cost_s": pytest.approx(steps * late_s)}


@pytest.mark.parametrize("slow", range(4))
def test_a_rank_that_only_passes_a_delay_on_is_not_the_straggler(slow):
    timings = simulate(20, lambda rank, _: 1 + (rank == slow), groups=((0, 1), (2, 3), (0, 2), (1, 3)))
    assert straggler.find(timings, False)["rank"] == slow


@pytest.mark.parametrize(
    ("steps", "late_s"),
    [
        (4, lambda step: 1),
        (50, lambda step: 100 * (step == 49) + 0.002),
        (50, lambda step: 5 * (step < 20)),
        (50, lambda step: 0.02),
    ],
    ids=["too few", "one long delay", "it has recovered", "it costs too little"],
)
def test_weak_evidence_names_nobody(steps, late_s):
    assert straggler.find(simulate(steps, lambda rank, step: 1 + late_s(step) * (rank == 2)), True) is None


@pytest.mark.parametrize("steps", [1, 10])
def test_a_delay_counts_once_however_many_buckets_wait_it_out(steps):
    timings = {0: [], 1: []}
    for number in range(20 * steps):
        start_ms = number // 20 * 2000 + number % 20 * 10
        for rank, own in timings.items():
            own.append(Timing(0, number + 1, (start_ms + 1000 * rank) * 10**6, (start_ms + 1005) * 10**6))
    found = straggler.find(timings, False)
    assert (found and (found["rank"], round(found["cost_s"]))) == (None if steps == 1 else (1, 12))


def test_jitter_names_nobody():
    noise = random.Random(1)
    assert not any(straggler.find(simulate(30, lambda *_: noise.expovariate(1)), True) for _ in range(200))


def test_without_the_ends_of_calls_only_one_clock_can_name_a_straggler():
    timings = simulate(20, lambda rank, _: 1 + (rank == 1), ends=False)
    assert (straggler.find(timings, True)["rank"], straggler.find(timings, False)) == (1, None)
