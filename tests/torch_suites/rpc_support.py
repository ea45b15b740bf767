"""Loads the suites that torch's RPC fixtures drive, with torch's module names leading to shoal."""

import importlib

_PACKAGE = "torch.testing._internal.distributed"


def cases(module, *names):
    """These test classes of a module under torch's distributed tests, ready to run. Call it in a loader."""
    _redirect()
    from torch.testing._internal.common_distributed import MultiProcessTestCase
    from torch.testing._internal.distributed.rpc.tensorpipe_rpc_agent_test_fixture import (
        TensorPipeRpcAgentTestFixture,
    )

    class Ranks(MultiProcessTestCase):
        def setUp(self):
            super().setUp()
            self._spawn_processes()

    suite = importlib.import_module(f"{_PACKAGE}.{module}")
    made = [type(name, (getattr(suite, name), TensorPipeRpcAgentTestFixture, Ranks), {}) for name in names]
    for case in made:  # some tests send themselves, so pickle must find the class
        case.__module__ = __name__
        globals()[case.__name__] = case
    return made


def load_rpc_test():
    return [
        *cases("rpc.rpc_test", "RpcTest", "TensorPipeAgentRpcTest"),
        *cases("rpc.examples.parameter_server_test", "ParameterServerTest"),
        *cases("rpc.examples.reinforcement_learning_rpc_test", "ReinforcementLearningRpcTest"),
    ]


def _redirect():
    from shoal.rpc import _aliases, api

    _aliases.install({"torch.distributed.autograd": importlib.import_module("shoal.autograd")})

    # torch's test modules name these parts of its agent as they load. The tests that use them are excluded.
    def missing(*_):
        raise NotImplementedError("a part of torch's own agent")

    for name in "_set_and_start_rpc_agent", "_delete_all_user_and_unforked_owner_rrefs":
        setattr(api, name, missing)
