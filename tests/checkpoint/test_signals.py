"""A save from a signal handler, wherever the signal finds each rank."""

import itertools
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import shoal
from shoal import checkpoint
from shoal.checkpoint import _background
from tests.checkpoint.support import assert_same, both_backends, contents, files
from tests.support.ranks import run_ranks

CALLS = ["save", "async_save"]


def version(number):
    return {"w": torch.full((1000,), number), "number": number}


def signal_at(moment):
    """Raises SIGUSR1 at that call, counted from where a save starts to read its state. Returns the counter."""
    calls = itertools.count()

    def watch(frame, event, _):
        if event == "call" and next(calls) == moment:
            signal.raise_signal(signal.SIGUSR1)

    sys.setprofile(lambda frame, event, _: frame.f_code.co_name == "flatten" and sys.setprofile(watch))
    return calls


@both_backends
@pytest.mark.parametrize("inner", CALLS)
@pytest.mark.parametrize("outer", CALLS)
def test_a_handler_saves_in_the_middle_of_another_save(tmp_path, backend, outer, inner):
    def rank_main(rank):
        manager, handled = checkpoint.Manager(tmp_path), []

        def on_signal(*_):
            sys.setprofile(None)
            future = getattr(manager, inner)(step + 1, version(step + 1))
            handled.append(future and future.result())

        signal.signal(signal.SIGUSR1, on_signal)
        for step in (0, 2):  # the second time, all is imported
            calls = signal_at(-1)
            getattr(manager, outer)(step, version(step))
            sys.setprofile(None)
        length = next(calls)
        for step, tenths in zip(itertools.count(4, 2), range(5)):
            signal_at(length * (tenths if rank else 4 - tenths) // 5)
            getattr(manager, outer)(step, version(step))
            assert len(handled) == tenths + 1

    run_ranks(2, rank_main, backend=backend)
    for step in range(4, 14):
        assert_same(contents(tmp_path / f"step-{step:08}"), version(step))


@pytest.mark.parametrize("inner", CALLS)
@pytest.mark.parametrize("outer", CALLS)
def test_a_handler_that_saves_to_the_same_folder_and_exits_has_the_last_word(tmp_path, outer, inner):
    def rank_main(rank):
        def on_signal(*_):
            getattr(checkpoint, inner)(version(2), checkpoint_id=tmp_path)
            sys.exit(0)

        signal.signal(signal.SIGUSR1, on_signal)
        with pytest.raises(SystemExit):
            signal_at(30)
            getattr(checkpoint, outer)(version(1), checkpoint_id=tmp_path)

    run_ranks(1, rank_main)
    assert_same(contents(tmp_path), version(2))
    assert len(files(tmp_path)) == 2


def test_a_save_from_inside_the_copy_of_another_is_refused_and_does_not_hang():
    with _background.exclusive(), pytest.raises(shoal.Error, match="Use save here"):
        checkpoint.async_save({"n": 1}, checkpoint_id="unused")


def test_a_handler_does_not_save_a_state_that_is_half_loaded(tmp_path):
    class Part:
        number = 0

        def state_dict(self):
            return {"number": self.number}

        def load_state_dict(self, state):
            self.number = state["number"]
            signal.raise_signal(signal.SIGUSR1)

    def rank_main(rank):
        state, seen = {"a": Part(), "b": Part()}, []
        checkpoint.save({"a": {"number": 1}, "b": {"number": 1}}, checkpoint_id=tmp_path)
        signal.signal(signal.SIGUSR1, lambda *_: seen.append([part.number for part in state.values()]))
        checkpoint.load(state, checkpoint_id=tmp_path)
        return seen[0]

    assert run_ranks(1, rank_main) == [[1, 1]]


@pytest.mark.parametrize("call", CALLS)
def test_on_shoal_a_handler_saves_while_only_its_rank_is_inside_a_collective(tmp_path, call):
    def rank_main(rank):
        def on_signal(*_):
            future = getattr(checkpoint, call)(version(1), checkpoint_id=tmp_path)
            return future and future.result()

        signal.signal(signal.SIGALRM, on_signal)
        total = torch.ones(1)
        if rank:
            signal.raise_signal(signal.SIGALRM)
        else:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        dist.all_reduce(total)
        return total.item()

    assert run_ranks(2, rank_main, backend="shoal") == [2, 2]
    assert_same(contents(tmp_path), version(1))


def test_a_handler_saves_while_the_first_save_is_importing_its_code(tmp_path):
    program = """if True:
        import signal, sys
        from shoal import checkpoint

        signal.signal(signal.SIGUSR1, lambda *_: checkpoint.save({"n": 2}, checkpoint_id="handler"))
        inner = "shoal.checkpoint._pieces"
        sys.addaudithook(lambda event, on: event == "import" and on[0] == inner and signal.raise_signal(signal.SIGUSR1))
        checkpoint.save({"n": 1}, checkpoint_id="main")
    """
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert [contents(tmp_path / name) for name in ("main", "handler")] == [{"n": 1}, {"n": 2}]
