"""Loads torch's `distributed_test`, for shoal or for gloo."""

import importlib
import inspect
import os
import tempfile


def load_for_shoal():
    """The suite asks for gloo and gets shoal by drop-in, so it skips no test for the backend's name."""
    import torch.distributed as dist

    import shoal

    (case,) = load_for_gloo()
    shoal.drop_in()
    run_test = case.run_test

    def run_on_shoal(self, *args):
        assert dist.group.WORLD.name() == "shoal"
        run_test(self, *args)

    case.run_test = run_on_shoal
    for name in dir(case):
        if getattr(getattr(case, name), "__unittest_skip_why__", "").startswith("Only MPI supports"):
            getattr(case, name).__unittest_skip__ = False
    return [case]


def load_for_gloo():
    os.environ.update(BACKEND="gloo", WORLD_SIZE="4", INIT_METHOD="file://", GLOO_SOCKET_IFNAME="lo")
    suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")

    class DistributedTest(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def setUp(self):
            wants_more = "@skip_if_small_worldsize" in inspect.getsource(getattr(type(self), self._testMethodName))
            os.environ["WORLD_SIZE"] = "8" if wants_more else "4"
            super().setUp()
            suite.INIT_METHOD = f"file://{self.enterContext(tempfile.TemporaryDirectory())}/store"
            self._spawn_processes()

    return [DistributedTest]
