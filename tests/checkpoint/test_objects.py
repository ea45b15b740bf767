"""Modules and other objects load as their own `load_state_dict` would load them."""

import copy
import functools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.ao import quantization

from shoal import checkpoint
from tests.checkpoint.support import Holder, Model, assert_same, error_of, gathered, train, trainer
from tests.support.docs import examples
from tests.support.ranks import run_ranks


def copies(state_dict):
    return {name: tensor.double() for name, tensor in state_dict.items()}


class Decorated(nn.Linear):
    @functools.wraps(nn.Module.state_dict)
    def state_dict(self, **options):
        return copies(super().state_dict(**options))


def patched_on_the_instance():
    module = nn.Linear(2, 2)
    module.state_dict = lambda: copies(nn.Module.state_dict(module))
    return module


def patched_inside():
    module = nn.Sequential(nn.Linear(2, 2))
    module[0]._save_to_state_dict = lambda into, prefix, _: into.update(copies(dict(module.named_parameters())))
    return module


class Growing(nn.Module):
    """Resizes a parameter and creates a buffer as it loads."""

    def __init__(self, rows=0):
        super().__init__()
        self.table = nn.Parameter(torch.rand(rows, 2))
        self.register_buffer("cache", torch.rand(rows) if rows else None)

    def _load_from_state_dict(self, state, prefix, *arguments):
        self.table.data, self.cache = (torch.empty_like(state[prefix + name]) for name in ("table", "cache"))
        super()._load_from_state_dict(state, prefix, *arguments)


class Noted(nn.Linear):
    def __init__(self, notes):
        super().__init__(2, 2)
        self.notes = notes

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


class Queued(nn.Module):
    """Its extra state is a buffer, which follows the module from device to device."""

    def __init__(self, length):
        super().__init__()
        self.register_buffer("queue", torch.rand(length), persistent=False)

    def get_extra_state(self):
        return {"queue": self.queue}

    def set_extra_state(self, state):
        self.queue = state["queue"]


class Numbered(nn.Linear):
    def state_dict(self):
        return {0: self.weight.detach().clone(), (1, 2): self.bias.detach().clone()}

    def load_state_dict(self, state):
        super().load_state_dict({"weight": state[0], "bias": state[1, 2]})


class HoldsACompiledName(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.my_orig_mod, self._orig_mod = nn.Linear(2, 2), nn.BatchNorm1d(2, affine=False)


def used(module):
    module(torch.rand(4, 2))
    return module


def quantized():
    return quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2)))


def same_twice(make):
    return lambda: (make(), make())


MODULES = {
    "decorated": same_twice(lambda: Decorated(2, 2)),
    "patched": same_twice(patched_on_the_instance),
    "patched inside": same_twice(patched_inside),
    "scripted": same_twice(lambda: torch.jit.script(nn.Sequential(nn.Linear(2, 2)))),
    "traced": same_twice(lambda: torch.jit.trace(nn.Linear(2, 2), torch.ones(2))),
    "fx": same_twice(lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2)))),
    "weight norm": same_twice(lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))),
    "spectral norm": same_twice(lambda: nn.utils.spectral_norm(nn.Linear(2, 2))),
    "quantized": same_twice(quantized),
    "compiled name": same_twice(HoldsACompiledName),
    "sparse": same_twice(lambda: nn.ParameterList([nn.Parameter(torch.rand(2, 2).to_sparse())])),
    "lazy": lambda: (used(nn.LazyLinear(3)), nn.LazyLinear(3)),
    "observer": lambda: (used(quantization.PerChannelMinMaxObserver()), quantization.PerChannelMinMaxObserver()),
    "growing": lambda: (nn.Sequential(Growing(3)), nn.Sequential(Growing())),
    "extra tensor": lambda: (Noted(torch.arange(5)), Noted(torch.empty(0))),
    "extra dtype": lambda: (Noted(torch.tensor(0.5)), Noted(torch.tensor(0))),
    "extra dict": lambda: (Noted({"a": [torch.ones(2)] * 2}), Noted({"a": [torch.ones(1)], "b": torch.ones(1)})),
    "extra buffer": lambda: (Queued(3), Queued(1)),
    "keys that are no text": same_twice(lambda: Numbered(2, 2)),
    "extra none": lambda: (Noted(None), Noted(torch.ones(1))),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODULES)
def test_a_module_ends_up_as_after_load_state_dict(tmp_path, name):
    (saved, loaded), (_, reference) = MODULES[name](), MODULES[name]()
    checkpoint.save({"model": saved}, checkpoint_id=tmp_path)
    checkpoint.load({"model": loaded}, checkpoint_id=tmp_path)
    reference.load_state_dict(saved.state_dict())
    assert_same(dict(loaded.state_dict()), dict(reference.state_dict()))


def test_a_lazy_module_that_has_not_run_saves_and_loads(tmp_path):
    checkpoint.save(nn.LazyLinear(3), checkpoint_id=tmp_path)
    checkpoint.load(loaded := nn.LazyLinear(3), checkpoint_id=tmp_path)
    assert used(loaded).weight.shape == (3, 2)


def test_a_patch_of_all_modules_does_not_make_a_load_do_nothing(tmp_path, monkeypatch):
    plain = nn.Module.state_dict
    monkeypatch.setattr(nn.Module, "state_dict", functools.wraps(plain)(lambda module: copies(plain(module))))
    checkpoint.save(saved := nn.Linear(2, 2), checkpoint_id=tmp_path)
    checkpoint.load(loaded := nn.Linear(2, 2), checkpoint_id=tmp_path)
    assert torch.equal(loaded.weight, saved.weight)


@pytest.mark.parametrize("name", ["embed.weight", "head.weight"])
def test_a_tied_weight_loads_from_one_name_into_copies_and_into_meta_tensors(tmp_path, name):
    saved = gathered(Model(0))
    checkpoint.save({key: saved[key] for key in saved if key != name}, checkpoint_id=tmp_path)
    model, on_meta = Model(1), Model(1).to("meta")
    model.state_dict = lambda: copy.deepcopy(nn.Module.state_dict(model))
    on_meta.head.weight = on_meta.embed.weight
    for state in (model, dict(on_meta.state_dict())):
        checkpoint.load(state, checkpoint_id=tmp_path)
        assert_same(gathered(state), saved)


def test_an_object_may_gain_keys_at_its_top_but_not_lose_them(tmp_path):
    checkpoint.save({"data": Holder(at=1, web=2)}, checkpoint_id=tmp_path)
    checkpoint.load({"data": (loaded := Holder(at=0))}, checkpoint_id=tmp_path)
    assert loaded.state == {"at": 1, "web": 2}
    with pytest.raises(ValueError, match="data.books: missing"):
        checkpoint.load({"data": Holder(at=0, books=0)}, checkpoint_id=tmp_path)


def test_slots_that_share_one_tensor_in_a_new_object_get_their_own_values(tmp_path):
    saved = Holder(slots=[torch.ones(2), torch.arange(2.0)], wide=torch.arange(2.0))
    loaded = Holder(slots=[torch.zeros(2)] * 2, wide=torch.zeros(1).expand(2))
    checkpoint.save(saved, checkpoint_id=tmp_path)
    checkpoint.load(loaded, checkpoint_id=tmp_path)
    assert_same(loaded.state, saved.state)


def test_a_model_inside_another_object_must_still_fit(tmp_path):
    checkpoint.save({"app": Holder(model=nn.Linear(2, 3).state_dict(), step=1)}, checkpoint_id=tmp_path)
    model = nn.Linear(5, 3, bias=False)
    app = Holder(model=model.state_dict(), step=0)
    with pytest.raises(ValueError, match=r"(?s)nothing was loaded.*app.model.bias: left over.*app.model.weight: saved"):
        checkpoint.load({"app": app}, checkpoint_id=tmp_path)
    assert checkpoint.load({"app": app}, checkpoint_id=tmp_path, strict=False).mismatched == ["app.model.weight"]


def test_on_several_ranks_an_object_takes_new_keys_but_not_those_of_another_stage(tmp_path):
    def make(rank, value, **more):
        return {
            "average": Holder(weights={f"layer{rank}": torch.tensor(value + rank)}),
            "sources": Holder(read={"web": torch.tensor(value), **more}),
            "loader": Holder(buffer=[torch.arange(value + rank)] * (1 + value)),
        }

    def rank_main(rank):
        saved, loaded = make(rank, 2, books=torch.ones(2)), make(rank, 0)
        checkpoint.save(saved, checkpoint_id=tmp_path, per_rank="loader")
        checkpoint.load(loaded, checkpoint_id=tmp_path)
        assert_same(gathered(loaded), gathered(saved))

    run_ranks(2, rank_main, backend="gloo")


class Total:
    """Sums a count over the ranks as it saves, and takes rank 0's as it loads."""

    def __init__(self, count):
        self.count = count

    def state_dict(self):
        dist.all_reduce(total := torch.tensor(self.count))
        return {"total": total}

    def load_state_dict(self, state):
        dist.broadcast(state["total"], src=0)
        self.count = int(state["total"]) // 2


def test_objects_that_make_collectives_may_be_listed_in_any_order(tmp_path):
    def make(rank, *counts):
        order = slice(None, None, 1 - 2 * rank)
        a, b, c, d = totals = [*map(Total, counts)]
        inner = Holder(**dict([("c", c), ("d", d)][order]))
        return dict([("z", a), (1, {"b": b}), ("inner", inner)][order]), totals

    def rank_main(rank):
        manager = checkpoint.Manager(tmp_path)
        for step, save in enumerate([manager.save, lambda *arguments: manager.async_save(*arguments).result()]):
            save(step, make(rank, 1, 20, 300, 4000 + step)[0])
            state, totals = make(rank, 0, 0, 0, 0)
            manager.restore(state)
            assert [total.count for total in totals] == [1, 20, 300, 4000 + step]

    run_ranks(2, rank_main, backend="gloo")


def test_objects_are_loaded_in_the_order_in_which_they_are_listed(tmp_path):
    state, calls = {name: Holder(at=0) for name in "bca"}, []
    for name, holder in state.items():
        holder.load_state_dict = lambda _, name=name: calls.append(name)
    checkpoint.save(state, checkpoint_id=tmp_path)
    checkpoint.load(state, checkpoint_id=tmp_path)
    assert calls == list("bca")


def test_an_optimizer_keeps_state_that_belongs_to_no_parameter(tmp_path):
    saved, loaded = (trainer(seed, optimizer=torch.optim.SGD) for seed in (0, 1))
    train(saved)["optim"].state["global"] = {"step": 7}
    checkpoint.save(saved, checkpoint_id=tmp_path)
    checkpoint.load(loaded, checkpoint_id=tmp_path)
    assert_same(gathered(loaded), gathered(saved))


def test_a_state_that_could_not_be_loaded_or_would_be_lost_says_so(tmp_path, caplog):
    class OneWay:
        def state_dict(self):
            return [1, 2]

    assert "returned a list" in str(error_of(checkpoint.save, OneWay(), checkpoint_id=tmp_path))
    checkpoint.save({"a": OneWay()}, checkpoint_id=tmp_path)
    assert "OneWay has no `load_state_dict`" in caplog.text


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize(
    ("values", "dtype", "warns"),
    [
        (torch.tensor([1e6, float("nan")]), torch.float16, True),
        (torch.tensor([0.1234567, 1e-30, float("nan"), -float("inf")]), torch.float16, False),
        (torch.tensor([-500.0]), torch.float8_e4m3fn, True),
        (torch.tensor([70_000]), torch.float16, True),
        (torch.tensor([2**40 + 5]), torch.int32, True),
        (torch.tensor([-5, 2**31 - 1]), torch.int32, False),
        (torch.tensor([-1], dtype=torch.int8), torch.uint8, True),
        (torch.tensor([0.5]), torch.int64, True),
        (torch.tensor([2]), torch.bool, True),
        (torch.tensor([1j]), torch.float32, True),
        (torch.tensor([1e300j], dtype=torch.complex128), torch.complex64, True),
    ],
)
def test_a_narrower_dtype_warns_only_if_values_do_not_fit(tmp_path, caplog, values, dtype, warns):
    checkpoint.save({"w": values}, checkpoint_id=tmp_path)
    checkpoint.load({"w": torch.empty_like(values, dtype=dtype)}, checkpoint_id=tmp_path)
    assert (f"narrower dtype: w ({values.dtype} to {dtype})" in caplog.text) == warns


def test_an_optimizers_own_cast_warns_too(tmp_path, caplog):
    saved, loaded = (torch.optim.SGD([torch.zeros(1, dtype=each)], momentum=0.9) for each in (torch.float, torch.half))
    saved.param_groups[0]["params"][0].grad = torch.tensor([1e6])
    saved.step()
    checkpoint.save({"optim": saved}, checkpoint_id=tmp_path)
    checkpoint.load({"optim": loaded}, checkpoint_id=tmp_path)
    assert "narrower dtype: optim.state.0.momentum_buffer" in caplog.text


def test_the_manuals_examples_run(tmp_path):
    def rank_main(rank):
        os.chdir(tmp_path)
        exec("\n".join(examples("docs/checkpoint-state.md")), {})

    run_ranks(2, rank_main, backend="shoal")
