"""Loads torch's suites for distributed autograd, its optimizer, DDP and RemoteModule, under drop-in."""

import sys
import types

from tests.torch_suites.rpc_support import cases


def load_dist_autograd_test():
    _drop_in()
    _offer_private_autograd_names()
    return cases("rpc.dist_autograd_test", "DistAutogradTest", "TensorPipeAgentDistAutogradTest")


def load_dist_optimizer_test():
    _drop_in()
    return cases("rpc.dist_optimizer_test", "DistOptimizerTest")


def load_ddp_under_dist_autograd_test():
    _drop_in()
    return cases("ddp_under_dist_autograd_test", "DdpUnderDistAutogradTest", "DdpComparisonTest")


def load_remote_module_test():
    _drop_in()
    from shoal import nn

    # The suite imports these two as it loads. The tests that use them are excluded.
    nn._REMOTE_MODULE_PICKLED_ATTRIBUTES, nn._RemoteModule = (), None
    made = cases("nn.api.remote_module_test", "RemoteModuleTest", "ThreeWorkersRemoteModuleTest")

    # A test that names no mode runs once on a plain module and once on a TorchScript one: keep the first.
    suite = sys.modules["torch.testing._internal.distributed.nn.api.remote_module_test"]
    modules, plain = (
        suite.CommonRemoteModuleTest._create_remote_module_iter,
        suite.ModuleCreationMode.MODULE_CTOR,
    )
    suite.CommonRemoteModuleTest._create_remote_module_iter = staticmethod(
        lambda remote_device, modes=(plain,): modules(remote_device, modes)
    )
    return made


def _drop_in():
    from shoal import _drop_in

    _drop_in.install()


def _offer_private_autograd_names():
    """The views of a context that torch's tests look through, each read from shoal's real state."""
    from shoal import autograd, rpc
    from shoal.autograd import _contexts

    def view(context):
        if context is None or context.closed:
            raise RuntimeError("there is no current autograd context")
        return types.SimpleNamespace(
            _context_id=lambda: context.id,
            _known_worker_ids=lambda: {worker.info.id for worker in context.callees},
        )

    autograd._current_context = lambda: view(_contexts.current())
    autograd._retrieve_context = lambda context_id: view(_contexts.find(context_id))
    autograd._get_max_id = lambda: ((rpc.get_worker_info().id + 1) << _contexts._RANK_SHIFT) - 1
