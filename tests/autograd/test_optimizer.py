"""DistributedOptimizer, step by step beside the same optimizer in one process."""

import concurrent.futures
import copy
import io

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

import shoal
from shoal import autograd, rpc
from shoal.nn import RemoteModule
from shoal.optim import DistributedOptimizer
from tests.autograd.tools import all_counts, counts, leaf, same, seeded
from tests.rpc.workers import on_first

INPUTS = torch.linspace(-1, 1, 12, dtype=torch.float64).reshape(4, 3)


class Twins:
    """Three layers, here and also spread over the workers."""

    def __init__(self, workers=("w1", "w2", "w0"), bias=True):
        recipes = [(seed, nn.Linear, 3, 3, bias) for seed in range(3)]
        self.local = nn.Sequential(*(seeded(*recipe) for recipe in recipes))
        self.remote = [RemoteModule(on, seeded, recipe) for on, recipe in zip(workers, recipes, strict=True)]
        self.rrefs = [rref for layer in self.remote for rref in layer.remote_parameters()]

    def optimizers(self, kind, arrange=list, **options):
        self.theirs = kind(arrange(list(self.local.parameters())), **options)
        self.ours = DistributedOptimizer(kind, arrange(self.rrefs), **options)
        return self

    def loss(self):
        return self.remote[2](self.remote[1](self.remote[0](INPUTS))).square().sum()

    def step(self, clip=None):
        self.local.zero_grad()
        self.local(INPUTS).square().sum().backward()
        with autograd.context() as context_id:
            autograd.backward(context_id, [self.loss()])
            if clip:
                expected = nn.utils.clip_grad_norm_(self.local.parameters(), *clip)
                assert self.ours.clip_grad_norm_(context_id, *clip).item() == pytest.approx(expected.item())
            self.theirs.step()
            self.ours.step(context_id)
        same([rref.to_here() for rref in self.rrefs], list(self.local.parameters()))


class Rebinding(optim.Optimizer):
    """Written as old optimizers are: it assigns to `.data`, and counts in its groups."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "count": 0})

    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for parameter in group["params"]:
                parameter.data = parameter.data - group["lr"] / group["count"] * parameter.grad


def in_groups(parameters):
    return [{"params": parameters[1::2], "weight_decay": 0.5}, {"params": parameters[::2], "lr": 0.03}]


def test_any_optimizer_class_steps_as_it_does_in_one_process():
    def main():
        for kind in (
            optim.SGD,
            optim.AdamW,
            optim.Adagrad,
            optim.NAdam,
            optim.Adafactor,
            optim.Muon,
            Rebinding,
        ):
            twins = Twins(bias=kind is not optim.Muon).optimizers(kind, lr=0.01)
            for _ in range(3):
                twins.step()

    on_first(3, main)


def test_groups_have_their_own_options_and_can_be_added():
    def main():
        twins = Twins().optimizers(optim.Adam, lambda parameters: in_groups(parameters[:3]), lr=0.01)
        twins.step()
        twins.theirs.add_param_group({"params": list(twins.local.parameters())[3:], "lr": 0.2})
        twins.ours.add_param_group({"params": twins.rrefs[3:], "lr": 0.2})
        for maximize in True, False:
            twins.ours.param_groups[0]["maximize"] = twins.theirs.param_groups[0]["maximize"] = maximize
            twins.step()
        return [(group["lr"], group["eps"]) for group in twins.ours.param_groups]

    assert on_first(3, main) == [(0.01, 1e-8), (0.03, 1e-8), (0.2, 1e-8)]


def test_torchs_schedulers_drive_it():
    def main():
        for schedule in (
            lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
            lambda optimizer: lr_scheduler.LambdaLR(optimizer, [lambda n: n % 2, lambda n: 1 / (n + 1)]),
            lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6),
        ):
            twins = Twins().optimizers(optim.Adam, in_groups, lr=0.01)
            schedulers = schedule(twins.ours), schedule(twins.theirs)
            for _ in range(5):
                twins.step()
                for scheduler in schedulers:
                    scheduler.step()

    on_first(3, main)


def test_clipping_uses_the_norm_over_all_workers():
    def main():
        twins = Twins().optimizers(optim.SGD, lr=0.1)
        for clip in (0.1,), (0.1, 1), (0.01, "inf"), (1e6,):
            twins.step(clip)
        with autograd.context() as context_id:
            autograd.backward(context_id, [twins.loss() * torch.inf])
            with pytest.raises(shoal.Error, match="non-finite"):
                twins.ours.clip_grad_norm_(context_id, 1, error_if_nonfinite=True)

    on_first(3, main)


def test_sparse_gradients_are_clipped_and_applied():
    def main():
        table = RemoteModule("w1", nn.Embedding, (3, 1), {"sparse": True, "_weight": torch.zeros(3, 1)})
        optimizer = DistributedOptimizer(optim.SGD, table.remote_parameters(), lr=1)
        with autograd.context() as context_id:
            autograd.backward(context_id, [table(torch.tensor([0] * 3 + [2] * 4)).sum()])
            norm = optimizer.clip_grad_norm_(context_id, 1).item()
            optimizer.step(context_id)
        return norm, *table.remote_parameters()[0].to_here().flatten().tolist()

    assert on_first(2, main) == pytest.approx((5, -0.6, 0, -0.8))


def test_the_state_dict_is_a_local_optimizers_and_loads_on_another_layout():
    def main():
        twins = Twins().optimizers(optim.Adam, in_groups, lr=0.01)
        twins.step()
        twins.ours.param_groups[0]["lr"] = twins.theirs.param_groups[0]["lr"] = 0.5
        saved, expected = twins.ours.state_dict(), copy.deepcopy(twins.theirs.state_dict())
        twins.step()
        same(saved["state"], expected["state"])
        assert saved["param_groups"] == expected["param_groups"]

        torch.save(saved, file := io.BytesIO())
        moved = Twins(("w2", "w0", "w2")).optimizers(optim.Adam, in_groups, lr=7)
        moved.ours.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        moved.theirs.load_state_dict(expected)
        moved.step()
        with pytest.raises(ValueError, match=r"groups of \[3, 3\] parameters, and this optimizer of \[6\]"):
            DistributedOptimizer(optim.Adam, moved.rrefs).load_state_dict(saved)

    on_first(3, main)


def test_a_parameter_that_the_pass_did_not_reach_is_left_alone():
    def main():
        twins = Twins().optimizers(optim.SGD, lr=0.1, momentum=0.9)
        twins.step()
        with autograd.context() as context_id:
            autograd.backward(context_id, [twins.remote[0](INPUTS).sum()])
            twins.ours.step(context_id)
        return [torch.equal(r.to_here(), p) for r, p in zip(twins.rrefs, twins.local.parameters(), strict=True)]

    assert on_first(3, main) == [False] * 2 + [True] * 4


def train_alone(layer, optimizer, steps):
    for _ in range(steps):
        with autograd.context() as context_id:
            autograd.backward(context_id, [layer(leaf(1, 2, 4)).sum()])
            optimizer.step(context_id)


def test_concurrent_trainers_lose_no_step_and_do_not_break_each_others_passes():
    def main():
        layer = RemoteModule("w1", seeded, (0, nn.Linear, 3, 1))
        shared, own = (DistributedOptimizer(optim.SGD, layer.remote_parameters(), lr=1) for _ in range(2))
        elsewhere = rpc.rpc_async("w2", train_alone, (layer, own, 40))
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: train_alone(layer, shared, 40), range(4)))
        elsewhere.wait()
        same(layer.remote_parameters()[0].to_here(), seeded(0, nn.Linear, 3, 1).weight - 200 * leaf(1, 2, 4))

    on_first(3, main)


def test_a_lone_trainer_is_told_of_a_backward_through_values_that_a_step_has_changed():
    def main():
        twins = Twins().optimizers(optim.SGD, lr=0.1)
        with autograd.context() as context_id:
            autograd.backward(context_id, [loss := twins.loss()], retain_graph=True)
            twins.ours.step(context_id)
            with pytest.raises(shoal.Error, match="modified by an inplace operation"):
                autograd.backward(context_id, [loss])

    on_first(3, main)


class Hooked(optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.register_step_pre_hook(lambda *_: counts.update(["own"]))


def watch_all():
    register_optimizer_step_post_hook(lambda *_: counts.update(["global"]))


def test_step_hooks_and_the_profiler_see_a_step_on_the_trainer_and_on_the_workers():
    def main():
        twins = Twins(("w1",) * 3).optimizers(optim.SGD, lr=0.1)
        hooked, seen = DistributedOptimizer(Hooked, twins.rrefs, lr=0.1), []
        with autograd.context() as context_id:
            with torch.profiler.profile() as profile:
                twins.ours.step(context_id)
            hooked.register_step_post_hook(lambda *_: seen.append("trainer"))
            hooked.step(context_id)
            rpc.rpc_sync("w1", watch_all)
            twins.ours.step(context_id)
        assert "Optimizer.step#DistributedOptimizer.step" in {event.name for event in profile.events()}
        assert seen == ["trainer"] and all_counts(2) == {"own": 1, "global": 1}

    on_first(2, main)


def test_bad_arguments_are_errors_that_name_the_cure():
    def main():
        layer = RemoteModule("w1", nn.Linear, (1, 1))
        rrefs = layer.remote_parameters()
        for parameters, options, kind, text in [
            (nn.Linear(1, 1).parameters(), {}, TypeError, r"RRef\(parameter\)"),
            ([layer.get_module_rref()], {}, TypeError, "an RRef to each of its parameters"),
            ([], {}, ValueError, "empty parameter list"),
            (set(rrefs), {}, TypeError, "list of RRefs"),
            ([{"lr": 1}], {}, TypeError, 'the key "params"'),
            (rrefs, {"lr": -1}, ValueError, "(?s)Invalid learning rate.*w1"),
        ]:
            with pytest.raises(kind, match=text):
                DistributedOptimizer(optim.SGD, parameters, **options)
        with pytest.raises(shoal.Error, match="Could not find autograd context with id: 99"):
            DistributedOptimizer(optim.SGD, rrefs).step(99)

    on_first(2, main)
