"""Generated states come back the same in value and type. DCP and plain `load_state_dict` are the references."""

import collections
import copy
import shutil
import types

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from shoal import checkpoint
from tests.checkpoint.support import Holder, Scaled, assert_same, contents

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

Pair = collections.namedtuple("Pair", "first second")


class Config(dict):
    __getattr__ = dict.__getitem__


class Batch(list):
    pass


def numbers(shape, dtype, seed):
    return torch.randint(1, 9, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


shapes = st.lists(st.integers(0, 2), max_size=2)
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.int64])
tensors = st.builds(numbers, shapes, dtypes, st.integers(0, 9))
leaves = st.one_of(
    st.sampled_from([None, True, 7, 2**70, 0.5, float("inf"), "text", b"bytes", torch.int8, range(3)]),
    tensors,
    tensors.map(lambda tensor: tensor.double().numpy()),
    st.builds(
        lambda rows, note: Scaled.of(numbers([rows, 2], torch.float32, 0), note), st.integers(1, 2), st.booleans()
    ),
)
names = st.sampled_from(["a", "b", "a.b", "a.b.a", "b.0", "", ".", "1", "1.5", 0, 1, 1.5, None, (0, 1)])
MAPPINGS = [dict, collections.OrderedDict, collections.UserDict, Config, lambda d: collections.defaultdict(list, d)]


def containers(inner):
    mappings = st.dictionaries(names, inner, max_size=3)
    return st.one_of(
        mappings,
        st.builds(lambda kind, items: kind(items), st.sampled_from(MAPPINGS), mappings),
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.builds(Pair, inner, inner),
        st.builds(lambda first, rest: Batch([first, rest]), tensors, inner),
        st.lists(tensors, max_size=2).map(lambda items: collections.deque(items, 5)),
    )


trees = st.recursive(leaves, containers, max_leaves=6)
# With no key that is another's text: like DCP, a load takes a saved "1" for the 1 that the state has.
plain_trees = st.recursive(
    leaves,
    lambda inner: (
        st.dictionaries(names.filter(lambda name: str(name) not in ("1", "1.5")), inner, max_size=3)
        | st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
    ),
    max_leaves=6,
)
states = st.dictionaries(names, trees | trees.map(lambda tree: Holder(kept=tree)), min_size=1, max_size=3)


def mapped(node, leaf):
    """The same containers, with each leaf replaced."""
    if isinstance(node, Holder):
        return Holder(**mapped(node.state, leaf))
    if isinstance(node, dict | collections.UserDict):
        items = {name: mapped(child, leaf) for name, child in node.items()}
        return type(node)(list, items) if isinstance(node, collections.defaultdict) else type(node)(items)
    if isinstance(node, list | tuple):
        return getattr(type(node), "_make", type(node))(mapped(child, leaf) for child in node)
    return leaf(node)


def blank(leaf):
    if isinstance(leaf, Scaled):
        return Scaled.of(torch.ones(leaf.shape), leaf.note)
    return (
        torch.zeros_like(leaf)
        if isinstance(leaf, torch.Tensor)
        else np.zeros_like(leaf)
        if type(leaf) is np.ndarray
        else 0
    )


def held(state):
    return {name: child.state if isinstance(child, Holder) else child for name, child in state.items()}


def is_refused(save, state, place):
    """The only good reason: two paths that make the same dotted key, which DCP refuses too."""
    try:
        save(state, checkpoint_id=place)
    except ValueError as error:
        assert "two values of the state have the key" in str(error)
        return True
    return False


@settings(max_examples=150)
@given(states, st.booleans())
def test_a_state_comes_back_into_a_blank_one_and_into_an_empty_one(state, in_background):
    def save(state, **options):
        return checkpoint.async_save(state, **options).result() if in_background else checkpoint.save(state, **options)

    assume(not is_refused(save, state, "memory://round-trip"))
    loaded = mapped(state, blank)
    checkpoint.load(loaded, checkpoint_id="memory://round-trip")
    assert_same(held(loaded), held(state))
    assert_same(contents("memory://round-trip"), held(state))


@settings(max_examples=200)
@given(trees, plain_trees)
def test_an_object_gets_what_load_state_dict_would_whatever_it_holds_now(saved, present):
    assume(not is_refused(checkpoint.save, {"object": Holder(kept=saved)}, "memory://object"))
    loaded, reference = Holder(kept=mapped(present, copy.copy)), Holder(kept=present)
    checkpoint.load({"object": loaded}, checkpoint_id="memory://object")
    reference.load_state_dict(Holder(kept=saved).state_dict())
    assert_same(loaded.state, reference.state)


@settings(max_examples=60)
@given(states)
def test_what_dcp_round_trips_also_does_with_shoal_on_either_side(tmp_path_factory, state):
    folder = tmp_path_factory.getbasetemp() / "with-dcp"
    shutil.rmtree(folder, ignore_errors=True)

    def check(load, **options):
        loaded = mapped(state, blank)
        load(loaded, **options)
        assert_same(held(loaded), held(state))

    try:
        dcp.save(state, checkpoint_id=folder / "dcp")
        check(dcp.load, checkpoint_id=folder / "dcp")
    except (Exception, dcp.CheckpointException):
        assume(False)
    check(checkpoint.load, checkpoint_id=folder / "dcp", allow_pickle=True)
    dcp.save(state, storage_writer=checkpoint.Writer(folder / "writer"))
    assume(not is_refused(checkpoint.save, state, folder / "shoal"))
    for place in (folder / "writer", folder / "shoal"):
        check(checkpoint.load, checkpoint_id=place, allow_pickle=True)
        check(dcp.load, storage_reader=checkpoint.Reader(place, allow_pickle=True))


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Tagged(torch.Tensor):
    pass


def test_other_containers_and_tensor_classes_come_back_with_no_template_and_no_pickle(tmp_path):
    tagged = torch.ones(2).as_subclass(Tagged)
    tagged.unit = "m"
    state = {
        "proxy": types.MappingProxyType({"a": torch.ones(1)}),
        "attributes": Attributes(lr=0.5),
        "counts": collections.Counter("aab"),
        "maximum": torch.ones(2, 2).max(0),
        "parameter": nn.Parameter(torch.ones(2)),
        "tagged": tagged,
        "replay": collections.deque([Pair(nn.Parameter(torch.ones(1)), collections.defaultdict(int, a=1))]),
        "constants": [torch.strided, torch.channels_last, torch.per_channel_affine],
    }
    checkpoint.save(state, checkpoint_id=tmp_path)
    loaded = contents(tmp_path)
    assert_same(loaded, state)
    assert loaded["attributes"].lr == 0.5 and loaded["tagged"].unit == "m"
    assert loaded["parameter"].requires_grad and loaded["parameter"].is_leaf


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sparse_nested_and_quantized_tensors_come_back_with_no_pickle(tmp_path):
    values, scales = torch.rand(4, 6), torch.rand(4) + 0.1
    state = {
        "compressed": [values.to_sparse_csr(), values.to_sparse_csc(), values.to_sparse_bsr((2, 2))],
        "quantized": [
            torch.quantize_per_tensor(values, 0.1, 3, torch.quint8).t(),
            torch.quantize_per_tensor(values, 0.1, 3, torch.qint32)[1:],
            torch.quantize_per_channel(values, scales, torch.zeros(4, dtype=torch.long), 0, torch.qint8),
            torch.quantize_per_channel(values, scales, torch.zeros(4), 0, torch.quint4x2),
        ],
    }
    nested = [torch.nested.nested_tensor([values, values[1:]], layout=each) for each in (torch.strided, torch.jagged)]
    checkpoint.save(state | {"nested": nested}, checkpoint_id=tmp_path)
    loaded = contents(tmp_path)
    for got, expected in zip(loaded.pop("nested"), nested, strict=True):
        assert_same([got.layout, *got.unbind()], [expected.layout, *expected.unbind()])
    assert_same(loaded, state)
    assert [tensor.layout for tensor in loaded["compressed"]] == [tensor.layout for tensor in state["compressed"]]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["bits8", "bits16", "uint4", "uint64", "float8_e4m3fn", "complex32", "bfloat16"])
def test_a_tensor_of_any_dtype_comes_back_alone_and_inside_a_pickled_object(tmp_path, name):
    dtype = getattr(torch, name)
    tensor = torch.arange(16, dtype=torch.uint8).view(2, 8).view(dtype)
    checkpoint.save({"alone": tensor, "inside": types.SimpleNamespace(tensor=tensor)}, checkpoint_id=tmp_path)
    inside = contents(tmp_path, allow_pickle=True)["inside"].tensor
    for loaded in (contents(tmp_path, only="alone")["alone"], inside):
        assert loaded.dtype is dtype and torch.equal(loaded.view(torch.uint8), tensor.view(torch.uint8))


def test_a_container_that_cannot_be_rebuilt_takes_the_states_own_class_or_warns(tmp_path, caplog):
    def make():
        return collections.defaultdict(lambda: 5)

    saved, loaded = make(), Holder(counts=make())
    saved["a"] += 1
    checkpoint.save({"object": Holder(counts=saved)}, checkpoint_id=tmp_path)
    checkpoint.load({"object": loaded}, checkpoint_id=tmp_path)
    assert (loaded.state["counts"]["a"], loaded.state["counts"]["new"], caplog.text) == (6, 5, "")
    assert_same(contents(tmp_path), {"object": {"counts": {"a": 6}}})
    assert "'object.counts' was saved as a collections:defaultdict, but loads as a dict" in caplog.text


@pytest.mark.parametrize("save", [checkpoint.save, dcp.save])
def test_a_dotted_key_stays_out_of_its_sibling(tmp_path, save):
    state = {"loss": {"last": 1.0}, "loss.best": 0.5, "log": {}, "log.size": torch.ones(1)}
    save(state, checkpoint_id=tmp_path)
    loaded = {"loss": {}, "loss.best": None, "log": {}, "log.size": None}
    checkpoint.load(loaded, checkpoint_id=tmp_path)
    assert_same(loaded, state)
    for loaded in ({"loss": {}}, {"loss": {}, "loss.best": None}):
        checkpoint.load(loaded, checkpoint_id=tmp_path, only="loss")
        assert loaded["loss"] == {"last": 1.0} and loaded.get("loss.best") is None


def test_the_deepest_state_that_saves_also_loads(tmp_path):
    def nest(depth, leaf):
        return {"a": nest(depth - 1, leaf)} if depth else leaf

    checkpoint.save(nest(200, torch.ones(1)), checkpoint_id=tmp_path)
    checkpoint.load(Holder(**nest(200, leaf := torch.zeros(1))), checkpoint_id=tmp_path)
    assert leaf == 1 and contents(tmp_path)
    with pytest.raises(ValueError, match="nested too deeply"):
        checkpoint.save(nest(201, 1), checkpoint_id=tmp_path)
