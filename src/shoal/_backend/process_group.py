"""A group that is shoal's alone. Its calls skip torch's dispatcher, unless a dispatch mode or a hook must see them."""

# Some of its methods take more than torch declares.
# mypy: disable-error-code="override"

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import Work

from shoal._backend import arguments, entry
from shoal._backend.backend import ShoalBackend, define_calls
from shoal._backend.collectives import Collectives
from shoal._backend.forms import Form
from shoal._backend.reconfigure import Reconfiguration
from shoal._backend.work import Done
from shoal._group.group import Group
from shoal._torch import backend as private
from shoal._torch import operators
from shoal._torch.operators import is_traced
from shoal._torch.process_group import GroupBase


class ShoalGroup(GroupBase):
    backend: ShoalBackend
    supports_reconfigure = True
    is_reconfigured = False  # the program chooses its members, and not init_process_group or a regroup

    def __init__(self, backend: ShoalBackend, store: dist.Store, name: str) -> None:
        super().__init__(backend, store, name)
        self._splits = 0
        self._reconfiguration = Reconfiguration(store)
        self._follow_backend()

    @property
    def impl(self) -> Group:
        return self.backend.impl

    @property
    def timeout_s(self) -> float:
        return self.impl.log.timeout_s

    def set_timeout(self, timeout: timedelta) -> None:
        self.backend.set_timeout(timeout)

    def setGroupDesc(self, desc: str) -> None:
        super().setGroupDesc(arguments.of_type(desc, str, "the group's description"))
        self.backend.describe(desc)

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Sequence[torch.device] | None = None,
    ) -> "ShoalGroup | None":
        """A group of these ranks of this one, or None on any other rank. It returns at once."""
        ranks = private.split_order(arguments.members(ranks, self.size()))
        name, desc = self._labels(group_name, group_desc, f"split:{ranks}", f"split:{self._splits}")
        devices = arguments.sequence([] if device_types is None else device_types, "device_types")
        if unknown := [kind for kind in devices if torch.device(kind).type not in ("cpu", "cuda")]:
            raise arguments.ArgumentError(f"this group has no backend for the device {unknown[0]}. Leave it out.")
        if timeout is None:
            timeout, _ = private.read_options(opts or self.backend.options)
        part = self.backend.part(ranks, timeout, name)
        self._splits += 1
        return part and _described(ShoalGroup(part, dist.PrefixStore(f"{name}/", self.get_group_store()), name), desc)

    def merge_remote_group(
        self,
        store: dist.Store,
        size: int,
        timeout: timedelta = dist.default_pg_timeout,
        group_name: str | None = None,
        group_desc: str | None = None,
    ) -> "ShoalGroup":
        """A group of the `size` processes that make this call on one store, numbered as they come."""
        name, desc = self._labels(group_name, group_desc, "merge", "merge")
        arguments.size(size)
        arguments.group_timeout_s(timeout)
        rank = arguments.of_type(store, dist.Store, "the store").add("mergeGroupRank", 1) - 1
        merged = ShoalBackend.join(dist.PrefixStore("shoal", store), rank, size, timeout, self.backend.asked_for, name)
        return _described(ShoalGroup(merged, store, name), desc)

    def get_reconfigure_handle(self) -> str:
        return self._reconfiguration.handle(self.rank())

    def reconfigure(self, opts: Any) -> Work:
        """Ends what is pending, and blocks until the processes with these handles have met as the new members."""
        uuid, handles, timeout = private.read_reconfigure_options(opts)
        rank = self._reconfiguration.claim(uuid, handles)
        timeout_s, name = self.timeout_s, self.impl.log.name
        self.abort()
        self.is_reconfigured = True
        impl = self._reconfiguration.join(uuid, rank, len(handles), arguments.timeout_s(timeout) or timeout_s, name)
        impl.log.timeout_s = timeout_s
        self.backend.attach(impl)
        self._follow_backend()
        self.place = rank, len(handles)
        return Done()

    def abort(self) -> None:
        self.backend.abort()

    def shutdown(self) -> None:
        self.backend.shutdown()

    def boxed(self) -> torch.ScriptObject:
        """The group as an argument of the `c10d` operators. Only now do those need to know of shoal."""
        operators.add_kernels()
        return super().boxed()

    def on_hooks_changed(self) -> None:
        self.entry = None if self.hooks else self.backend.entry

    def _follow_backend(self) -> None:
        self._collectives = self.backend.collectives
        self.on_hooks_changed()

    def _labels(self, name: str | None, desc: str | None, name_suffix: str, desc_suffix: str) -> tuple[str, str]:
        """Of a group that is made from this one."""
        name = f"{self.group_name}:{name_suffix}" if name is None else name
        desc = f"{self.group_desc}:{desc_suffix}" if desc is None else desc
        return arguments.of_type(name, str, "group_name"), arguments.of_type(desc, str, "group_desc")


def _described(group: ShoalGroup, desc: str) -> ShoalGroup:
    group.setGroupDesc(desc)
    return group


def _method(form: Form) -> Callable[..., Work]:
    run, arity, options = getattr(Collectives, form.name), len(form.data) + 1, form.options

    def call(self: ShoalGroup, *args: Any, **named: Any) -> Work:
        if named or len(args) != arity or type(args[-1]) is not options:
            args = form.complete(args, named)
        if self.hooks or is_traced():
            return operators.call(form.operator, self, args)
        return run(self._collectives, *args)

    return entry.method(form, call)


define_calls(ShoalGroup, _method)
