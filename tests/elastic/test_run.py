"""How a run ends, what its state may hold, and what it refuses."""

import collections
import logging
import random
import signal
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.data import DataLoader

import shoal
from shoal.checkpoint import Manager, _background
from shoal.elastic import _roll_call
from tests.elastic.training import LARGE, Script, Training, die_together
from tests.regroup.steps import die
from tests.support.ranks import Job, run_ranks


def errors_of(size, work, ranks=None, backend="shoal"):
    with Job(size, work, backend=backend) as job:
        return job.outcomes(ranks)


def test_the_programs_own_error_ends_the_job_with_its_traceback_and_is_not_tried_again(tmp_path):
    def work(rank):
        def at(step, moment):
            if (rank, step, moment) == (1, 3, "forward"):
                (tmp_path / "once").touch(exist_ok=False)
                raise KeyError("a bad sample")

        Training().run(at)

    first, culprit, last = errors_of(3, work)
    assert type(culprit.error) is KeyError and 'at("forward")' in culprit.traceback
    for other in (first.error, last.error):
        assert type(other) is shoal.PeerLost and other.ranks == [1]
        assert "rank 1 raised KeyError: 'a bad sample'" in str(other)


def test_a_fault_that_comes_again_and_again_ends_the_job():
    calls = []

    def train(job):
        calls.append(job.restore({}))
        for step in job.steps(range(5)):
            if step == 3:
                raise shoal.PeerLost("as if each rank that gets this batch crashed")

    def work(_):
        with pytest.raises(shoal.Error, match="10 faults have struck at step 3"):
            shoal.elastic.run(train)
        return calls

    assert run_ranks(1, work, backend="shoal") == [[0] + [3] * (_roll_call.MOST_FAULTS_AT_A_STEP - 1)]


class Tally:
    """An object whose state grows, and holds a pickled value."""

    def __init__(self):
        self.history, self.notes = torch.zeros(0), collections.UserList()

    def state_dict(self):
        return {"history": self.history, "notes": self.notes}

    def load_state_dict(self, state):
        self.history, self.notes = state["history"], state["notes"]


def test_the_state_is_whatever_a_checkpoint_can_hold():
    def work(rank):
        def train(job):
            mesh = init_device_mesh("cpu", (dist.get_world_size(),))

            def sharded(tensor, dim):
                return distribute_tensor(tensor, mesh, [Shard(dim)], src_data_rank=None)

            state = {
                "columns": sharded(torch.arange(15.0).view(3, 5).bfloat16(), 1),
                "nested": [{"short": sharded(torch.arange(2), 0)}],
                "pair": TwoTensor(torch.zeros(3), torch.ones(3)),
                "strided": torch.zeros(3, 2).t(),
                "flags": torch.zeros(3, dtype=torch.bool),
                "array": np.zeros(2),
                "tally": Tally(),
                "log": {},
                "own": {"rank": rank, "sum": torch.zeros(())},
            }
            job.restore(state, per_rank="own")
            for step in job.steps(range(6)):
                for tensor in (state["columns"], state["nested"][0]["short"], state["pair"], state["strided"]):
                    tensor += 1
                state["flags"][step % 2] ^= True
                state["array"] += step
                state["tally"].history = torch.cat([state["tally"].history, torch.tensor([step])])
                state["tally"].notes.append(step)
                state["log"][step] = "x" * 100 * step
                state["own"]["sum"] += state["own"]["rank"] + 1
                if (rank, step) == (0, 4):
                    die()
            tensors = [state["columns"].full_tensor(), state["nested"][0]["short"].full_tensor(), state["pair"].b]
            tensors += [state["strided"], state["flags"], state["array"], state["tally"].history, state["own"]["sum"]]
            return [tensor.tolist() for tensor in tensors], list(state["tally"].notes), state["log"]

        return shoal.elastic.run(train)

    steps = list(range(6))
    shared = [(torch.arange(15).view(3, 5) + 6).tolist(), [6, 7], [7] * 3, [[6] * 3] * 2, [True, True, False], [15, 15]]
    with Job(3, work, backend="shoal") as job:  # the new rank 0 gets the lost rank 0's own values, from their copy
        assert job.results([1, 2]) == [
            ([*shared, steps, total], steps, {step: "x" * 100 * step for step in steps}) for total in (6, 12)
        ]


def test_values_that_differ_between_ranks_are_refused_after_one_step_and_not_at_a_fault():
    def work(rank):
        def train(job):
            job.restore(state := {"loss": 0.0})
            for step in job.steps(range(5)):
                assert step == 0
                state["loss"] = float(rank)

        shoal.elastic.run(train)

    for outcome in errors_of(2, work):
        assert isinstance(outcome.error, shoal.Mismatch) and "per_rank=['loss'" in str(outcome.error)


def test_ranks_that_would_shuffle_differently_are_refused():
    def work(rank):
        def train(job):
            job.restore({})
            next(job.steps(job.batches(10, 2, seed=rank)))

        shoal.elastic.run(train)

    assert all("needs the same arguments on all ranks" in str(outcome.error) for outcome in errors_of(2, work))


def test_a_model_that_outlives_train_and_accumulates_gradients_ends_as_if_undisturbed():
    def fit(model, optimizer, steps, at=lambda step: None):
        for step in steps:
            at(step)
            model(torch.full((1, LARGE), step / 10.0).double()).square().mean().backward()
            if step % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
        return next(model.parameters())[0].tolist()

    def build():
        torch.manual_seed(0)
        model = torch.nn.Linear(LARGE, LARGE).double()
        return model, torch.optim.Adam(model.parameters())

    def work(rank):
        model, optimizer = build()

        def train(job):
            job.restore({"model": model, "optim": optimizer})
            steps = job.steps(range(9))
            return fit(DistributedDataParallel(model), optimizer, steps, lambda step: (rank, step) == (0, 5) and die())

        return shoal.elastic.run(train)

    with Job(3, work, backend="shoal") as job:
        assert job.results([1, 2]) == [pytest.approx(fit(*build(), range(9)), abs=1e-12)] * 2


def test_each_call_of_train_starts_from_the_same_random_state_and_with_the_old_model_freed():
    def work(_):
        draws, parameters = [], weakref.WeakValueDictionary()

        def train(job):
            draws.append((random.random(), np.random.rand(), torch.rand(()).item(), len(parameters)))
            job.restore(state := training.new_state(training.wrap))
            parameters.update(state["model"].named_parameters())
            for step in job.steps(range(3)):
                training.step(state, torch.ones(2, 5).double(), 1, lambda _: None)
                if step == len(draws) == 1:
                    raise shoal.PeerLost

        shoal.elastic.run(train)
        return draws

    training = Training("fsdp")
    [(first, second)] = run_ranks(1, work, backend="shoal")
    assert first == second


def test_an_uneven_batch_without_the_weight_is_warned_of_once():
    def work(_):
        (handler := logging.Handler()).emit = lambda record: messages.append(record.getMessage())
        logging.getLogger("shoal").addHandler(handler)
        messages = []
        shoal.elastic.run(lambda job: (job.restore({}), list(job.steps(job.batches(11, 4, epochs=2)))))
        return messages

    [message], none = run_ranks(2, work, backend="shoal")
    assert "step 2 does not divide evenly" in message and "job.weight" in message and not none


def test_misuse_is_refused_with_its_cure(tmp_path):
    def restored(use):
        return lambda job: (job.restore({}), use(job))

    def twice(job):
        for _ in job.steps(batches := job.batches(4, 2)):
            list(batches)

    trains = {
        "Call job.restore": lambda job: job.steps(range(3)),
        "job.restore was called twice": restored(lambda job: job.restore({})),
        "must be a dict": lambda job: job.restore([1]),
        "on_resize must be": lambda job: job.restore({}, on_resize="error"),
        "job.steps was called twice": restored(lambda job: [list(job.steps(job.batches(4, 2))) for _ in range(2)]),
        "was iterated again": restored(twice),
        "DataLoader that does not draw": restored(lambda job: list(job.steps(DataLoader(range(4))))),
        "in_order": restored(lambda job: job.steps(DataLoader(range(4), in_order=False))),
        "steps count from 0": restored(lambda job: job.steps(range(1, 4))),
        "samples must be a whole number, 1 or more, not 'a list'": lambda job: job.batches([1, 2], 2),
        "batch_size must be": lambda job: job.batches(4, 0),
        "leaves no batch": lambda job: job.batches(4, 5, drop_last=True),
    }

    def work(_):
        for cure, train in trains.items():
            with pytest.raises((shoal.Error, ValueError), match=cure):
                shoal.elastic.run(train)
        options = {
            "copy_every must be": {"copy_every": 0},
            "save_every must be": {"save_every": 1.5},
            "must be a shoal.checkpoint.Manager": {"manager": str(tmp_path)},
            "Leave process_group out": {"manager": Manager(tmp_path, process_group=dist.new_group([0]))},
        }
        for cure, given in options.items():
            with pytest.raises((TypeError, ValueError), match=cure):
                shoal.elastic.run(print, **given)
        dist.destroy_process_group()
        with pytest.raises(shoal.Error, match="init_process_group"):
            shoal.elastic.run(print)

    run_ranks(1, work, backend="shoal")


def test_a_shard_and_its_copy_both_lost_come_back_from_the_last_checkpoint(tmp_path, tmp_path_factory):
    training, run = Training("fsdp"), tmp_path_factory.mktemp("run")

    def work(rank):
        death = (8, "start") if rank in (1, 3) else None
        script = Script(death, lambda step, _: step == 7 and _background.wait(), lambda: die_together(tmp_path, 2))
        return training.run(script, manager=Manager(run), save_every=5), script.begun

    with Job(4, work, backend="shoal") as job:
        for result, begun in job.results([0, 2]):
            assert result == training.undisturbed() and begun[-8:] in ([last, *range(5, 12)] for last in (7, 8))
    assert [int(path.name[5:]) for path in sorted(run.iterdir())] == [0, 5, 10, 12]


def test_sigterm_saves_and_ends_the_ranks_and_a_restart_on_fewer_resumes(tmp_path):
    training = Training("fsdp")

    def stopped(rank):
        signal.signal(signal.SIGTERM, lambda *_: handled.append(sorted(path.name for path in tmp_path.iterdir())))
        handled = []
        with pytest.raises(SystemExit, match="143"):
            at = Script(also=lambda *moment: moment == (6, "forward") and signal.raise_signal(signal.SIGTERM))
            training.run(at, manager=Manager(tmp_path, keep_last=1), copy_every=5)
        return handled

    def resumed(rank):
        return training.run(script := Script(), manager=Manager(tmp_path)), script.begun

    assert run_ranks(3, stopped, backend="shoal") == [[["step-00000007"]]] * 3
    for result, begun in run_ranks(2, resumed, backend="shoal"):
        assert result == training.undisturbed() and begun == list(range(7, training.steps))


def test_sigterm_on_one_rank_ends_that_rank_alone_and_costs_no_step(tmp_path):
    training = Training()

    def work(rank):
        script = Script(also=lambda *at: (rank, *at) == (0, 4, "forward") and signal.raise_signal(signal.SIGTERM))
        return training.run(script, manager=Manager(tmp_path)), script.steps_lost

    with Job(3, work, backend="shoal") as job:
        assert all(result == training.undisturbed() and not lost for result, lost in job.results([1, 2]))
        assert job.outcomes([0])[0].error.code == 143
    assert (tmp_path / "step-00000005").exists()
