"""What a state may hold, and how it is matched with a checkpoint, in one process."""

import collections
import fractions
import io
import pathlib
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from shoal import checkpoint
from shoal.checkpoint._manifest import DTYPES
from tests.checkpoint.support import Model, assert_same, contents, gathered, shards, train, trainer

names = st.text("abc_ /é\n", max_size=3) | st.integers(-3, 3)
tensors = st.builds(
    lambda shape, dtype: torch.randint(0, 9, shape).to(dtype),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool]),
)
plain = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.complex_numbers()
trees = st.recursive(
    plain | tensors | st.sets(st.integers()),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(names, inner, max_size=3),
    max_leaves=8,
)


def blank(node):
    if isinstance(node, dict):
        return {key: blank(value) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return type(node)(map(blank, node))
    return torch.zeros_like(node) if isinstance(node, torch.Tensor) else "blank"


@settings(max_examples=150)
@given(st.dictionaries(names, trees, max_size=4))
def test_any_nesting_comes_back_into_a_blank_state_and_into_an_empty_one(state):
    checkpoint.save(state, checkpoint_id="memory://nesting")
    loaded = blank(state)
    checkpoint.load(loaded, checkpoint_id="memory://nesting")
    assert_same(loaded, state)
    assert_same(contents("memory://nesting"), state)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_keeps_its_bits(tmp_path):
    noise = torch.randint(0, 256, (3, 16), dtype=torch.uint8)
    state = {name: noise.clone().view(getattr(torch, name)) for name in DTYPES} | {"bool": noise > 99}
    checkpoint.async_save(state, checkpoint_id=tmp_path).result()
    assert_same(contents(tmp_path), state)


def test_views_of_any_strides_are_saved_and_filled_in_place(tmp_path):
    base = torch.randn(6, 8, dtype=torch.complex64)
    views = {"t": base.t(), "gaps": base[::2, 1::3], "conj": base.conj(), "neg": base.conj().imag}
    checkpoint.save(views | {"wide": base[0].expand(3, 8)}, checkpoint_id=tmp_path)
    frame = torch.zeros(6, 8, dtype=torch.complex64)
    state = {key: torch.zeros_like(view) for key, view in views.items()} | {"wide": torch.zeros_like(base[:3])}
    state |= {"gaps": frame[::2, 1::3], "conj": torch.zeros_like(base).conj()}
    checkpoint.load(state, checkpoint_id=tmp_path)
    assert_same(state, views | {"wide": base[0].expand(3, 8)})
    assert torch.equal(frame[::2, 1::3], base[::2, 1::3]) and frame.count_nonzero() == 9


def test_a_tensor_of_several_pieces_loads_into_another_dtype_and_order(tmp_path):
    large = torch.randn(2, 2100, 2048)
    checkpoint.save({"w": large}, checkpoint_id=tmp_path)
    state = {"w": torch.empty(2048, 2100, 2, dtype=torch.bfloat16).permute(2, 1, 0)}
    checkpoint.load(state, checkpoint_id=tmp_path)
    assert torch.equal(state["w"], large.bfloat16())
    assert torch.equal(contents(tmp_path)["w"], large)


def test_bfloat16_loads_into_float32_as_torch_converts_it_at_any_length_and_alignment(tmp_path):
    numbers = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16)
    numbers = numbers[torch.randperm(1 << 16, generator=torch.Generator().manual_seed(0))]
    checkpoint.save({str(n): numbers[:n] for n in (1, 3, 8, 13, 1 << 16)}, checkpoint_id=tmp_path)
    for at in range(5):
        rooms = {n: torch.ones(n + 9) for n in (1, 3, 8, 13, 1 << 16)}
        checkpoint.load({str(n): room[at : at + n] for n, room in rooms.items()}, checkpoint_id=tmp_path)
        for n, room in rooms.items():
            assert_same(room, torch.cat([torch.ones(at), numbers[:n].float(), torch.ones(9 - at)]))


def test_common_values_load_with_no_pickle(tmp_path):
    state = {
        "python": random.getstate(),
        "legacy": np.random.get_state(),
        "pcg": np.random.default_rng(1).bit_generator.state,
        "arrays": [np.arange(6).reshape(2, 3)[::-1], np.array(["a", "bc"]), np.float32(1.5), np.zeros(0)],
        "no text": [np.str_(""), np.bytes_(b"")],
        "torch": [torch.bfloat16, torch.device("cpu"), torch.Size([2, 3])],
        "sparse": torch.eye(3).to_sparse(),
        "more": (
            pathlib.Path("a/b"),
            range(1, 9, 2),
            collections.deque([1], 3),
            frozenset("ab"),
            bytearray(2),
        ),
        "keys": {(1, 2): torch.ones(1), 0.5: 1, None: 2},
    }
    checkpoint.save(state | {"io": io.BytesIO(b"x")}, checkpoint_id=tmp_path)
    loaded = contents(tmp_path)
    assert loaded.pop("io").read() == b"x"
    assert_same(loaded, state)


def test_another_object_needs_allow_pickle_and_nothing_changes_without_it(tmp_path):
    checkpoint.save({"w": torch.ones(2), "ratio": fractions.Fraction(1, 3)}, checkpoint_id=tmp_path)
    state = {"w": torch.zeros(2), "ratio": None}
    with pytest.raises(RuntimeError, match="'ratio'.*allow_pickle=True"):
        checkpoint.load(state, checkpoint_id=tmp_path)
    assert not state["w"].any()
    checkpoint.load(state, checkpoint_id=tmp_path, only="w")
    checkpoint.load(state, checkpoint_id=tmp_path, allow_pickle=True)
    assert state["ratio"] == fractions.Fraction(1, 3)


def test_allow_pickle_admits_another_object_as_a_dicts_key_too(tmp_path):
    state = {"by ratio": {fractions.Fraction(1, 3): 1}}
    checkpoint.save(state, checkpoint_id=tmp_path)
    with pytest.raises(RuntimeError, match="'by ratio.1/3'.*allow_pickle=True"):
        contents(tmp_path)
    assert_same(contents(tmp_path, allow_pickle=True), state)


OPTIMIZERS = "Adadelta Adafactor Adagrad Adam Adamax ASGD NAdam RAdam RMSprop Rprop SGD".split()  # noqa: SIM905


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_an_optimizer_gets_its_whole_state_whether_or_not_it_has_stepped(tmp_path, name, earlier_steps):
    def optimizer(parameters, **options):
        return getattr(torch.optim, name)(parameters, **options, **({"momentum": 0.9} if name == "SGD" else {}))

    saved = train(trainer(0, optimizer=optimizer), 2)
    checkpoint.save(saved, checkpoint_id=tmp_path)
    loaded = train(trainer(1, optimizer=optimizer), earlier_steps)
    checkpoint.load(loaded, checkpoint_id=tmp_path)
    assert_same(gathered(train(loaded)), gathered(train(saved)))


def test_the_empty_state_dict_of_a_fresh_optimizer_is_filled(tmp_path):
    saved = train(trainer(0))
    checkpoint.save(saved, checkpoint_id=tmp_path)
    state = {name: part.state_dict() for name, part in trainer(1).items()}
    checkpoint.load(state, checkpoint_id=tmp_path)
    assert_same(gathered(state), gathered(saved))


@pytest.mark.parametrize(
    ("optimizer", "complaint"),
    [
        (lambda: torch.optim.SGD(nn.Linear(2, 3).parameters()), "optim.param_groups.0.momentum: missing"),
        (lambda: torch.optim.Adam(nn.Linear(2, 3, bias=False).parameters()), r"with \[2\] parameters"),
        (lambda: torch.optim.Adam(nn.Linear(5, 3).parameters()), r"optim.state.0.exp_avg: .*\[3, 5\]"),
    ],
)
def test_an_optimizer_of_another_kind_or_model_is_refused(tmp_path, optimizer, complaint):
    model = nn.Linear(2, 3)
    adam = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    adam.step()
    checkpoint.save({"optim": adam}, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match=complaint):
        checkpoint.load({"optim": optimizer()}, checkpoint_id=tmp_path)


def test_nested_schedulers_and_a_generator_go_on_where_they_stopped(tmp_path):
    def make(seed):
        state, schedulers = trainer(seed), torch.optim.lr_scheduler
        parts = [schedulers.LinearLR(state["optim"]), schedulers.MultiStepLR(state["optim"], [2, 4])]
        more = [schedulers.SequentialLR(state["optim"], parts, [2]), torch.Generator().manual_seed(seed)]
        return state | {"more": more}

    def run(state):
        train(state)["more"][0].step()
        return state["optim"].param_groups[0]["lr"], torch.rand(1, generator=state["more"][1]).item()

    saved, loaded = make(0), make(1)
    for _ in range(3):
        run(saved)
    checkpoint.save(saved, checkpoint_id=tmp_path)
    checkpoint.load(loaded, checkpoint_id=tmp_path)
    assert [run(loaded) for _ in range(5)] == [run(saved) for _ in range(5)]
    assert_same(loaded["more"][0].state_dict(), saved["more"][0].state_dict())


class Loader:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state.clear()
        self.state.update(state)


def test_an_object_gets_a_state_that_has_grown_or_shrunk_since_it_was_made(tmp_path):
    saved = Loader(order=torch.randperm(5), workers={"a": {"at": 3}}, log=[{"loss": 1.0}], queue=[])
    checkpoint.save({"loader": saved}, checkpoint_id=tmp_path)
    loaded = Loader(order=None, workers={"b": 0}, log=[], queue=[1, 2])
    checkpoint.load({"loader": loaded}, checkpoint_id=tmp_path)
    assert_same(loaded.state, saved.state)


def test_a_module_gets_its_extra_state_and_its_hooks_run(tmp_path):
    class Counting(nn.Linear):
        seen = 0

        def get_extra_state(self):
            return {"seen": self.seen}

        def set_extra_state(self, state):
            self.seen = state["seen"]

    saved, loaded, hooked, calls = Counting(2, 2), Counting(2, 2), nn.Linear(2, 2), []
    saved.seen = 5
    hooked.register_load_state_dict_post_hook(lambda *_: calls.append(1))
    checkpoint.save({"a": saved, "b": nn.Linear(2, 2)}, checkpoint_id=tmp_path)
    checkpoint.load({"a": loaded, "b": hooked}, checkpoint_id=tmp_path)
    assert (loaded.seen, calls) == (5, [1])


def test_a_compiled_model_and_a_plain_one_share_their_keys(tmp_path):
    saved, loaded = Model(0), Model(1)
    checkpoint.save(torch.compile(saved, backend="eager"), checkpoint_id=tmp_path)
    assert list(contents(tmp_path)) == list(saved.state_dict())
    checkpoint.load(torch.compile(loaded, backend="eager"), checkpoint_id=tmp_path)
    assert_same(gathered(loaded), gathered(saved))


@pytest.fixture
def misfit(tmp_path):
    checkpoint.save({"fits": torch.ones(2), "wide": torch.ones(3), "n": 1, "old": 2, "x": 3}, checkpoint_id=tmp_path)
    return {
        "fits": torch.zeros(2),
        "wide": torch.zeros(4),
        "n": 0,
        "new": torch.zeros(1),
        "x": torch.zeros(1),
    }


def test_one_error_lists_all_keys_that_do_not_fit_before_anything_changes(tmp_path, misfit):
    before = gathered(misfit)
    with pytest.raises(ValueError, match=r"(?s)new: missing.*old: left over.*wide: .*\[3\].*\[4\].*x: saved as"):
        checkpoint.load(misfit, checkpoint_id=tmp_path)
    assert_same(misfit, before)


def test_without_strict_what_fits_is_loaded_and_the_rest_is_returned(tmp_path, misfit):
    expected = gathered(misfit) | {"fits": torch.ones(2), "n": 1}
    rest = checkpoint.load(misfit, checkpoint_id=tmp_path, strict=False)
    assert (rest.missing, rest.unexpected, rest.mismatched) == (["new"], ["old"], ["wide", "x"])
    assert_same(misfit, expected)


def test_only_loads_the_model_and_is_still_strict_inside_it(tmp_path):
    saved, loaded = train(trainer(0)), trainer(1)
    checkpoint.save(saved, checkpoint_id=tmp_path)
    checkpoint.load(loaded, checkpoint_id=tmp_path, only="model")
    assert_same(gathered(loaded["model"]), gathered(saved["model"]))
    assert not loaded["optim"].state
    del loaded["model"].up
    with pytest.raises(ValueError, match="model.up.bias: left over"):
        checkpoint.load({"model": loaded["model"]}, checkpoint_id=tmp_path, only="model")
    with pytest.raises(ValueError, match="modle: missing"):
        checkpoint.load(loaded, checkpoint_id=tmp_path, only="modle")


def test_only_leaves_the_rest_of_a_plain_value_or_an_optimizer_as_it_is(tmp_path):
    def make(n):
        return train(trainer(n), 1 + n) | {"loader": Loader(at={"a": n, "b": n}), "log": [{"n": n}, {"n": n}]}

    saved, loaded = make(1), make(0)
    expected = gathered(loaded)
    checkpoint.save(saved, checkpoint_id=tmp_path)
    only = ["loader.at.a", "log.1", "optim.param_groups", "optim.state.0.step"]
    checkpoint.load(loaded, checkpoint_id=tmp_path, only=only)
    expected["loader"]["at"]["a"] = expected["log"][1]["n"] = 1
    expected["optim"]["param_groups"][0]["lr"] = 0.02
    expected["optim"]["state"][0]["step"] += 1
    assert_same(gathered(loaded), expected)


def test_tied_weights_are_stored_once_and_cannot_take_two_values(tmp_path):
    weight = torch.randn(100_000)
    checkpoint.async_save({"a": weight, "b": weight.detach()}, checkpoint_id=tmp_path).result()
    assert shards(tmp_path)[0].stat().st_size < weight.nbytes + 1000
    assert_same(contents(tmp_path), {"a": weight, "b": weight})
    checkpoint.save({"a": weight, "b": -weight}, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="b: tied to a here"):
        checkpoint.load({"a": weight, "b": weight}, checkpoint_id=tmp_path)


def test_a_meta_tensor_in_a_dict_gets_memory_but_a_meta_module_is_refused(tmp_path):
    saved = nn.Linear(2, 2)
    checkpoint.save(saved, checkpoint_id=tmp_path)
    state = nn.Linear(2, 2, device="meta").state_dict()
    checkpoint.load(state, checkpoint_id=tmp_path)
    assert_same(state, saved.state_dict())
    with pytest.raises(ValueError, match="meta device"):
        checkpoint.load(nn.Linear(2, 2, device="meta"), checkpoint_id=tmp_path)


def test_autograd_notices_that_a_load_changed_a_weight(tmp_path):
    model = nn.Linear(2, 2)
    checkpoint.save(model, checkpoint_id=tmp_path)
    loss = (model.weight**2).sum()
    checkpoint.load(model, checkpoint_id=tmp_path)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Forwarding:
    """Unpickling asks it for `__setstate__` before it has `inner`."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Scratch:
    def __init__(self, path):
        self.path = path

    def __del__(self):
        self.path.unlink()


def test_a_save_runs_no_finalizer_of_a_pickled_object(tmp_path):
    (path := tmp_path / "scratch").touch()
    scratch = Scratch(path)
    checkpoint.save({"scratch": scratch}, checkpoint_id=tmp_path / "saved")
    assert scratch.path.exists()


def test_bad_input_is_refused_with_its_cause(tmp_path):
    loop, freed = {}, torch.ones(9)
    loop["self"] = loop
    freed.untyped_storage().resize_(0)
    for state, options, cause in [
        (torch.ones(1), {}, "must be a dict"),
        (loop, {}, "contains itself"),
        ({"a.b": 1, "a": {"b": 2}}, {}, "two values.*'a.b'"),
        ({"f": lambda: 1}, {}, "'f' cannot be saved"),
        ({"f": Forwarding(1)}, {}, "'f' cannot be saved: its pickle would not load"),
        ({"w": freed}, {}, "'w' has been freed"),
        ({}, {"checkpoint_id": None}, "pass checkpoint_id"),
        ({}, {"checkpoint_id": ""}, "path or URL"),
        ({}, {"planner": object()}, "planner"),
        ({}, {"per_rank": [1]}, "per_rank must be"),
    ]:
        with pytest.raises(ValueError, match=cause):
            checkpoint.save(state, **{"checkpoint_id": tmp_path / "new"} | options)
    assert not (tmp_path / "new").exists()
    with pytest.raises(FileNotFoundError, match="no checkpoint in"):
        checkpoint.load({}, checkpoint_id=tmp_path / "new")
    with pytest.raises(ValueError, match="on_resize must be"):
        checkpoint.load({}, checkpoint_id=tmp_path, on_resize="first")


@pytest.mark.parametrize("url", ["{}/a [1]*?::é#", "file://{}/a", "memory://{}/[a]", "dir::file://{}"])
def test_odd_paths_and_urls_work(tmp_path, url):
    url = url.format(tmp_path)
    for value in (1.0, 2.0):
        checkpoint.save({"w": torch.tensor(value)}, checkpoint_id=url)
    assert contents(url)["w"] == 2
