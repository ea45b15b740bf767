"""A rank that regroups with no torch: the same mesh, agreement and group, and a start in a fraction of the time."""

import ctypes

from shoal._group.runtime import Runtime
from shoal._group.world import default_group
from shoal._signature import Signature
from shoal._store.urls import open_url

_TIMEOUT_S = 600


class Member:
    def __init__(self, store_url, rank, size):
        self.group = default_group.open(open_url(store_url), rank, size, _TIMEOUT_S)
        self.membership = default_group.membership

    def any(self, condition):
        """Whether it holds on any rank."""
        flag = ctypes.c_uint8(bool(condition))
        self.group.run(self.group.plan(Signature("all_reduce", "uint8", 1, (1,), "max")), (ctypes.addressof(flag),))
        return bool(flag.value)

    def regroup(self):
        with Runtime.acquire():
            self.membership.node.loop.call(self.membership.open)
            self.group.shutdown()
            with default_group.entering(default_group.agree(_TIMEOUT_S)):
                self.group = default_group.open(None, 0, 0, _TIMEOUT_S)
