import pickle

import pytest
import torch
from torch import nn

import shoal
from shoal import rpc
from shoal.nn import RemoteModule
from tests.autograd.tools import same, seeded
from tests.rpc.workers import Thing, count_living, on_first
from tests.support.ranks import wait_until

INPUTS = torch.ones(2, dtype=torch.float64)


class Watched(nn.Identity):
    def __init__(self):
        super().__init__()
        self.thing = Thing()


def test_it_computes_as_the_module_does_from_any_worker_and_by_any_address():
    def main():
        expected = seeded(0, nn.Linear, 2, 2)(INPUTS)
        for address in "w1", "w1/cpu", "rank:1/cpu":
            layer = RemoteModule(address, seeded, (0, nn.Linear, 2), {"out_features": 2})
            again = RemoteModule.init_from_module_rref(address, layer.get_module_rref())
            results = [layer(INPUTS), layer(input=INPUTS), layer.forward_async(INPUTS).wait(), again(INPUTS)]
            same([*results, rpc.rpc_sync("w2", layer, (INPUTS,))], [expected] * 5)

    on_first(3, main)


def test_on_another_device_the_inputs_follow_the_module():
    def main():
        class Where(nn.Linear):
            def forward(self, inputs):
                return self.weight.device.type, inputs["key"][0].device.type

        return RemoteModule("w1/meta", Where, (1, 1))({"key": [INPUTS]})

    assert on_first(2, main) == ("meta", "meta")


def test_a_parents_mode_reaches_the_remote_module():
    def main():
        model = nn.Sequential(RemoteModule("w1", nn.Dropout, (1.0,)))
        assert "RemoteModule(on='w1', device='cpu')" in repr(model)
        return [model.train(mode)(INPUTS).sum().item() for mode in (True, False, True)]

    assert on_first(2, main) == [0, 2, 0]


def test_the_module_is_freed_with_its_last_stand_in():
    def main():
        layer = RemoteModule("w1", Watched)
        layer(layer(1))
        kept = rpc.remote("w2", lambda same_layer: same_layer, (layer,))
        del layer
        assert kept.rpc_sync().forward(5) == 5 and rpc.rpc_sync("w1", count_living) == 1
        del kept
        wait_until(lambda: not rpc.rpc_sync("w1", count_living))

    on_first(3, main)


def test_misuse_is_an_error_that_names_the_cure():
    def main():
        layer = RemoteModule("w1", nn.Identity)
        for action, kind, text in [
            (layer.parameters, ValueError, "remote_parameters"),
            (layer.state_dict, ValueError, "get_module_rref"),
            (lambda: pickle.dumps(layer), shoal.Error, r"rpc_sync\(\).state_dict\(\)"),
            (lambda: RemoteModule("cpu", nn.Identity), ValueError, "must name a worker"),
            (lambda: RemoteModule("w9/cpu", nn.Identity), shoal.Error, "The workers are: w0, w1"),
            (lambda: RemoteModule("w1", dict)(), ValueError, "returned a dict"),
        ]:
            with pytest.raises(kind, match=text):
                action()

    on_first(2, main)
