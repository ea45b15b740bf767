"""Ranks that differ in a collective, whether the backend then hangs, aborts or lets it pass."""

import logging
import os
import re
import sys
import threading
from logging.config import dictConfig

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

from tests.faults.trials import line_of, waits
from tests.support.ranks import wait_until
from tests.watch.jobs import GLOO, Watched, finish, on_each_backend, stay

PAIRS = {
    "collective": (
        lambda on: dist.all_reduce(on.ones()),
        lambda on: dist.broadcast(on.ones(), 0),
        "broadcast float32[4] root=0",
    ),
    "dtype": (
        lambda on: dist.all_reduce(on.ones()),
        lambda on: dist.all_reduce(on.ones(dtype=torch.int32)),
        "all_reduce int32[4]",
    ),
    "size": (
        lambda on: dist.all_reduce(on.ones()),
        lambda on: dist.all_reduce(on.ones(4000)),
        "all_reduce float32[4000]",
    ),
    "root": (
        lambda on: dist.broadcast(on.ones(), 0),
        lambda on: dist.broadcast(on.ones(), 1),
        "broadcast float32[4] root=1",
    ),
    "functional": (
        lambda on: functional.all_reduce(on.ones(), "sum", dist.group.WORLD).wait(),
        lambda on: functional.all_reduce(on.ones(dtype=torch.int32), "sum", dist.group.WORLD).wait(),
        "all_reduce int32[4]",
    ),
}


def row_of(text, rank):
    return re.search(rf"^  rank {rank}  +(.*)$", text, re.MULTILINE)[1]


@waits(4)
@on_each_backend
@pytest.mark.parametrize("difference", PAIRS)
def test_each_sides_call_line_and_stack_are_named(on, difference):
    usual, odd, name = PAIRS[difference]

    def main(rank):
        dist.barrier()
        (odd if rank == on.odd else usual)(on)
        stay()

    with Watched(on, main) as job:
        text = job.message()
    assert text.startswith('Mismatch: the ranks of group "world" disagree at collective')
    assert re.fullmatch(rf"{re.escape(name)} +\S*:{odd.__code__.co_firstlineno}", row_of(text, on.odd))
    assert f":{usual.__code__.co_firstlineno}\n" in text
    sides = re.findall(r"^  (ranks? \S+) at:$", text, re.MULTILINE)
    assert sides == (["rank 2", "ranks 0-1"] if on is GLOO else ["rank 0", "rank 1"])


@waits(3)
@on_each_backend
@pytest.mark.parametrize("ending", ["destroy", "return"])
def test_a_job_that_ends_at_once_still_hears_of_it_and_ends_well(on, ending):
    def main(rank):
        finish(tensor := on.ones(dtype=torch.int32 if rank == on.odd else torch.float32))
        dist.all_reduce(tensor)
        finish(tensor)
        if ending == "destroy":
            dist.destroy_process_group()

    with Watched(on, main, hasty=True) as job:
        job.results()
        assert "disagree at collective 1\n" in job.message()


@waits(3)
def test_gloo_aborting_in_its_first_call_is_explained():
    with Watched(GLOO, lambda rank: dist.all_reduce(GLOO.ones(4000 if rank == 2 else 4)), hasty=True) as job:
        assert row_of(job.message(), 2).startswith("all_reduce float32[4000]")
        assert 0 not in job.exit_codes(range(3))


@waits(6)
@on_each_backend
@pytest.mark.parametrize("entries", ["0", "3"], ids=["recorder off", "recorder wrapped"])
def test_the_first_difference_is_named_although_the_job_has_run_on(on, entries):
    def main(rank):
        first = dist.group.WORLD._get_sequence_number_for_group()
        for step in range(60):
            if rank < 2:  # gloo's own count includes these
                (dist.recv if rank else dist.send)(on.ones(), 1 - rank)
            dist.all_reduce(tensor := on.ones(dtype=torch.int32 if rank == on.odd and step >= 9 else torch.float32))
        finish(tensor)
        return first + 10

    # The recorder reads its size once, when it is first used.
    with Watched(on, main, env={"TORCH_FR_BUFFER_SIZE": entries}) as job:
        assert f"disagree at collective {job.results()[0]}\n" in job.message()


@waits(5)
@on_each_backend
def test_a_stray_call_beside_ddps_buckets(on):
    def main(rank):
        model = DistributedDataParallel(torch.nn.Linear(4, 4).to(on.device))
        for step in range(4):
            if rank == on.odd and step == 3:
                dist.barrier()
            model(on.ones()).sum().backward()
            finish(model.module.weight.grad)

    with Watched(on, main) as job:
        text = job.message()
    assert row_of(text, on.odd).startswith("barrier")
    assert "all_reduce float32[20]" in text
    assert line_of(main, "backward") in text or on is not GLOO  # on a GPU, backward has a thread with no frames


@waits(4)
@on_each_backend
def test_racing_threads_are_named(on):
    def main(rank):
        def save():
            dist.broadcast(on.ones(), 0)

        def in_background():
            (thread := threading.Thread(target=save, name="saver")).start()
            thread.join()

        in_background()
        dist.all_reduce(on.ones())
        in_background() if rank == on.odd else dist.all_reduce(on.ones())
        stay()

    with Watched(on, main) as job:
        text = job.message()
    assert "The threads 'MainThread' and 'saver' race on this group" in text
    assert "branch" not in text


@waits(4)
@on_each_backend
def test_a_failing_job_names_the_stray_call_of_the_same_shape(on):
    def main(rank):
        for step in range(30):
            if rank == 0 and step == 1:
                dist.all_reduce(on.ones() * 1000)
            dist.all_reduce(tensor := on.ones())
            finish(tensor)

    with Watched(on, main) as job:
        text = job.message()
    assert "the ranks' lines first parted at collective" in text
    assert line_of(main, "1000") in text
    assert text.rstrip().endswith("Look for a stray or a missing call on rank 0.")


@waits(3)
@on_each_backend
@pytest.mark.parametrize("difference", ["line", "shape"])
def test_checking_lines_makes_lines_and_shapes_a_mismatch(on, difference):
    def main(rank):
        if rank == on.odd and difference == "line":
            dist.all_reduce(on.ones())
        else:
            dist.all_reduce(on.ones().view(2, 2) if rank == on.odd else on.ones())
        stay()

    with Watched(on, main, env={"SHOAL_CHECK": "lines"}) as job:
        text = job.message()
    assert text.startswith("Mismatch")
    assert ("from the same line" if difference == "line" else "all_reduce float32[2, 2]") in text


@waits(4)
@on_each_backend
def test_a_death_after_a_mismatch_that_passed_is_reported_too(on):
    def main(rank):
        dist.all_reduce(on.ones(dtype=torch.int32 if rank == on.odd else torch.float32))
        stay()

    with Watched(GLOO if on is GLOO else on._replace(size=3), main) as job:
        job.message()
        job.signal(0)
        wait_until(lambda: job.warnings("PeerLost: rank 0 "))


@waits(3)
@on_each_backend
def test_stop_ends_the_job(on):
    def main(rank):
        dist.broadcast(on.ones(), 0) if rank == on.odd else dist.all_reduce(on.ones())
        stay()

    with Watched(on, main, "stop") as job:
        assert 0 not in job.exit_codes(range(on.size))
        assert job.message().rstrip().endswith("SHOAL_WATCH is stop, so the job ends now.")


@waits(5)
@pytest.mark.parametrize("muted_by", ["level", "configuration"])
def test_a_verdict_is_heard_although_the_program_mutes_its_logs(muted_by):
    def main(rank):
        sys.stderr = open(f"{os.environ['TMPDIR']}/log", "a")  # noqa: SIM115
        if muted_by == "configuration":
            dictConfig({"version": 1})
        elif rank != 1:
            logging.getLogger("shoal").setLevel(logging.CRITICAL)
        for group in [dist.new_group() for _ in range(4)]:
            dist.all_reduce(GLOO.ones(dtype=torch.int32 if rank else torch.float32), group=group)
        stay()

    with Watched(GLOO, main) as job:
        wait_until(lambda: len(job.warnings("Mismatch")) == 4)
