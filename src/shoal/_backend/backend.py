"""shoal as a torch `Backend`: the door for C++, for the `c10d` operators, and for a group with other backends too."""

import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shoal._backend import arguments, entry
from shoal._backend.collectives import Collectives
from shoal._backend.forms import FORMS, Form
from shoal._group.create import join_in_any_thread, subgroup
from shoal._group.group import Group
from shoal._torch import backend as private
from shoal._torch import functional, operators, shared_groups


class ShoalBackend(private.BackendBase):
    """`asked_for` is the name by which the program knows it: under drop-in, "gloo"."""

    def __init__(self, impl: Group, asked_for: str, name: str) -> None:
        super().__init__(impl.rank, impl.size, asked_for, name)
        self.attach(impl)
        functional.add_kernels()

    def attach(self, impl: Group) -> None:
        """From now on its calls go to this group."""
        self.impl = impl
        self.collectives = Collectives(impl, self.asked_for)
        self.entry = entry.open_entry(self.collectives)
        self.set_timeout(timedelta(seconds=impl.log.timeout_s if math.isfinite(impl.log.timeout_s) else 0))
        self.options.global_ranks_in_group = impl.log.ranks
        # As with gloo, a program may drop a group that torch's tables do not hold, and never shut it down.
        self._finalizer = weakref.finalize(self, _shut_down_soon, impl)
        self._finalizer.atexit = False

    @classmethod
    def join(
        cls, store: dist.Store, rank: int, size: int, timeout: timedelta, asked_for: str, name: str
    ) -> "ShoalBackend":
        """A backend whose members meet through the store, whatever other groups they are in."""
        arguments.of_type(store, dist.Store, "the store")
        rank, timeout_s = arguments.rank(rank, arguments.size(size), "own"), arguments.group_timeout_s(timeout)
        return cls(join_in_any_thread(store, rank, size, timeout_s, name), asked_for, name)

    def part(self, ranks: Sequence[int], timeout: timedelta, name: str) -> "ShoalBackend | None":
        """A backend of these ranks of this one, in their order. None if this rank is not among them."""
        ranks, timeout_s = arguments.members(ranks, self.impl.size), arguments.group_timeout_s(timeout)
        if self.impl.rank not in ranks:
            return None
        return ShoalBackend(subgroup(self.impl, timeout_s, f"split {name}", ranks), self.asked_for, name)

    def split(self, store: dist.Store, ranks: Sequence[int], opts: Any) -> Any:
        timeout, name = private.read_options(opts or self.options)
        return self.part(ranks, timeout, name) or private.no_backend()

    def merge(self, store: dist.Store, opts: Any, rank: int, size: int) -> "ShoalBackend":
        timeout, name = private.read_options(opts or self.options)
        arguments.of_type(store, dist.Store, "the store")
        return self.join(dist.PrefixStore("shoal", store), rank, size, timeout, self.asked_for, name)

    def rank(self) -> int:
        return self.impl.rank

    def size(self) -> int:
        return self.impl.size

    def set_timeout(self, timeout: timedelta) -> None:
        self.impl.log.timeout_s = arguments.group_timeout_s(timeout)
        private.show_timeout(self.options, timeout)

    def describe(self, desc: str) -> None:
        """Errors and status then call the group by torch's `group_desc`."""
        if desc not in ("undefined", "default_pg"):
            self.impl.log.name = desc

    def collectives_started(self) -> int:
        return self.impl.log.counts()[0]

    def get_error(self) -> Any:
        fault = self.impl.log.fault
        return private.error_type(fault.error() if fault else None)

    def start_coalescing(self) -> None:
        self.collectives.dispatcher.begin_batch()

    def end_coalescing(self) -> dist.Work:
        return private.report(self.collectives.dispatcher.end_batch())

    def abort(self) -> None:
        self._finalizer.detach()
        self.impl.abort()

    def shutdown(self) -> None:
        self._finalizer.detach()
        self.impl.shutdown()

    def allreduce_sparse(self, *args: Any, **named: Any) -> dist.Work:
        return self.allreduce(*args, **named)


def _shut_down_soon(impl: Group) -> None:
    """The garbage collector may call this on any thread, and under any lock."""
    if not impl.node.inherited:
        with contextlib.suppress(RuntimeError):  # no thread can start, so the group lasts until exit
            threading.Thread(target=impl.shutdown, name="shoal-shutdown", daemon=False).start()


def _method(form: Form) -> Callable[..., dist.Work]:
    run, arity, options = getattr(Collectives, form.name), len(form.data) + 1, form.options

    def call(self: ShoalBackend, *args: Any, **named: Any) -> dist.Work:
        if named or len(args) != arity or type(args[-1]) is not options:
            args = form.complete(args, named)
        return run(self.collectives, *args)

    native = entry.method(form, call)
    return lambda self, *args, **named: private.report(native(self, *args, **named))


def define_calls(door: type, method: Callable[[Form], Callable[..., dist.Work]]) -> None:
    """Gives the class each call that it lacks, under all of torch's names for it."""
    for form in FORMS:
        for name in {form.name, form.old_name} - {"", *vars(door)}:
            setattr(door, name, method(form))


define_calls(ShoalBackend, _method)
operators.METHODS.update({form.operator: form.name for form in FORMS})
shared_groups.CALLS.update(name for form in FORMS for name in (form.name, form.old_name))
