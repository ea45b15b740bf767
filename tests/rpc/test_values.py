"""What arrives equals what was sent."""

import collections
import dataclasses
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shoal
from shoal import rpc
from shoal._core.engine import MAX_MESSAGE_BYTES
from shoal.rpc import _tensors
from tests.rpc.workers import echo, on_first, signal, wait_for

DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.float32, torch.complex128]


class Tagged(torch.Tensor):
    pass


@dataclasses.dataclass
class Batch:
    rows: dict
    pair: tuple


def back(value):
    return rpc.rpc_sync("w1", echo, (value,))


@st.composite
def views(draw):
    shape = draw(st.lists(st.sampled_from([0, 1, 2, 3, 5, 17]), max_size=4))
    tensor = torch.arange(int(np.prod(shape))).remainder(251).to(draw(st.sampled_from(DTYPES))).view(shape)
    for _ in range(draw(st.integers(0, 4))):
        dim = draw(st.integers(0, tensor.dim() - 1)) if tensor.dim() else None
        match draw(st.sampled_from(["slice", "move", "expand", "conj", "unfold"])):
            case "slice" if dim is not None:
                cut = slice(draw(st.integers(0, 2)), None, draw(st.integers(1, 3)))
                tensor = tensor[(slice(None),) * dim + (cut,)]
            case "move" if dim is not None:
                tensor = tensor.movedim(dim, 0)
            case "unfold" if dim is not None and tensor.shape[dim] > 1:
                tensor = tensor.unfold(dim, 2, 1)
            case "expand":
                tensor = tensor.expand(3, *tensor.shape)
            case "conj":
                tensor = tensor.conj()
    return tensor


def test_any_view_arrives_equal_and_sends_no_more_than_its_elements():
    def main():
        @settings(max_examples=400, derandomize=True, deadline=None, database=None)
        @given(views())
        def check(view):
            packer = _tensors.Packer()
            packer.add_tensor(view, {}, "w1")
            assert packer.size <= view.numel() * view.element_size()
            arrived = back(view)
            assert arrived.dtype == view.dtype and torch.equal(arrived, view) and arrived._base is None

        check()

    on_first(2, main)


def test_a_small_view_of_a_large_tensor_arrives_small_and_dense_layouts_stay():
    def main():
        large = torch.rand(2000, 2000)
        for view in large[3], large[:, 3], large[5:9, 100:900:2]:
            assert back(view).untyped_storage().nbytes() == view.numel() * 4
        assert back(large[0].expand(10**6, 2000)).untyped_storage().nbytes() == 8000
        for dense in large.t(), torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last):
            assert back(dense).stride() == dense.stride() and torch.equal(back(dense), dense)

    on_first(2, main)


def test_every_kind_of_tensor_travels():
    def main():
        warnings.simplefilter("ignore")
        dense = torch.eye(4) * 3
        loose = torch.sparse_coo_tensor([[0, 0, 2]], [[1.0], [2.0], [3.0]], (4, 1))
        sparse = [
            dense.to_sparse(),
            dense.to_sparse_csr(),
            dense.to_sparse_csc(),
            dense.to_sparse_bsr((2, 2)),
        ]
        for tensor in *sparse, loose, torch.zeros(3).to_sparse():
            arrived = back(tensor)
            assert arrived.layout == tensor.layout and torch.equal(arrived.to_dense(), tensor.to_dense())
        assert back(sparse[0]).is_coalesced() and not back(loose).is_coalesced()
        assert back(dense.to(torch.float8_e4m3fn)).float().equal(dense)
        assert back(torch.quantize_per_tensor(dense, 0.5, 0, torch.quint8)).dequantize().equal(dense)
        assert back(torch.empty(3, device="meta")).is_meta
        assert back(torch.nested.nested_tensor([dense[0], dense[1, :2]]))[1].tolist() == [0, 3]

        arrived = back(torch.ones(2, requires_grad=True) * 2)
        assert arrived.requires_grad and arrived.is_leaf
        tagged, model = dense[1].as_subclass(Tagged), torch.nn.Linear(2, 2)
        tagged.tag = model.weight.tag = "kept"
        model.tied = model.weight
        arrived, twin = back((tagged, model))
        assert (type(arrived), arrived.tag, arrived.tolist()) == (Tagged, "kept", [0, 3, 0, 0])
        assert type(twin.weight) is torch.nn.Parameter and twin.weight.equal(model.weight)
        assert twin.tied is twin.weight and twin.weight.tag == "kept"

    on_first(2, main)


def test_arrays_buffers_and_containers_travel():
    def main():
        grid = np.arange(60_000.0).reshape(200, 300)
        frozen = np.frombuffer(bytes(range(256)) * 64, np.uint8)
        dates = np.arange(500).astype("datetime64[D]")
        for array in grid, grid.T, grid[::3, 5], grid[:0], frozen, dates, np.array([{}, "a"]):
            arrived = back([torch.ones(1), array, torch.zeros(1)])[1]
            assert arrived.dtype == array.dtype and np.array_equal(arrived, array)
        assert back(grid).flags.writeable
        for value in b"x" * 3_000_000, bytearray(b"y" * 100_000), "z" * 100_000, list(range(50_000)):
            assert back(value) == value
        shared = torch.arange(3)
        arrived = back(Batch(collections.OrderedDict(a=shared), ({shared: 1}, [torch.ones(i) for i in range(3000)])))
        assert arrived.rows["a"] in arrived.pair[0] and [len(t) for t in arrived.pair[1]] == list(range(3000))

    on_first(2, main)


@pytest.mark.parametrize("to", ["w0", "w1"])
def test_changing_a_tensor_after_the_call_returns_changes_nothing(to):
    def main():
        for size in 4, 50_000, 8_000_000:
            tensor, array = torch.ones(size), np.ones(size)
            future = rpc.rpc_async(to, wait_for, (size, (tensor, array)))
            rref = rpc.remote(to, wait_for, (size, (tensor, array)))
            tensor.zero_()
            array[:] = 0
            rpc.rpc_sync(to, signal, (size,))
            assert [float(part.sum()) for part in (*future.wait(), *rref.to_here())] == [size] * 4

    on_first(2, main)


def too_much():
    block = torch.empty(1 << 28, dtype=torch.uint8)  # never touched, so it takes no memory
    return [block[:] for _ in range(MAX_MESSAGE_BYTES // len(block) + 1)]


def test_a_message_past_the_limit_is_an_error_at_the_caller():
    def main():
        for call in rpc.rpc_sync, rpc.rpc_async, rpc.remote:
            with pytest.raises(shoal.Error, match=r"A call of .*limit of 17,179,869,184 bytes.*in pieces"):
                call("w1", echo, (too_much(),))
        with pytest.raises(shoal.Error, match=r"A reply of .*limit"):
            rpc.rpc_sync("w1", too_much)
        return back(1)

    assert on_first(2, main) == 1


@pytest.mark.gpu
def test_a_cuda_tensor_follows_the_device_map():
    def main():
        tensor = torch.arange(3.0, device="cuda:0")
        assert rpc.rpc_sync("w1", lambda t: str(t.device), (tensor,)) == "cpu"
        assert back(tensor).equal(tensor)
        with pytest.raises(shoal.Error, match="set_device_map"):
            rpc.rpc_sync("w0", echo, (tensor,))

    on_first(2, main, device_maps={"w1": {"cuda:0": "cpu"}})
