"""A *team*: the ranks that save or load together, and the group that they use.

They work in *rounds*, each a gather to the leader and a scatter from it. A failure on one rank is raised on all.
"""

import contextlib
import functools
import math
import pickle
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shoal._backend.cpu_group import cpu_group, resolve
from shoal._backend.create import make_group
from shoal._backend.process_group import ShoalGroup
from shoal._errors import Error
from shoal._group.runtime import Runtime
from shoal._group.world import default_group
from shoal._lifecycle import signals
from shoal._torch.cpu_group import carries_cpu, default_store, next_name, timeout_of
from shoal.checkpoint import _background
from shoal.checkpoint._failures import CheckpointError, Failure, failure_of, shared_error
from shoal.checkpoint._tensors import bytes_of

_JOIN_TIMEOUT = timedelta(minutes=2)  # among ranks that have all just answered

# The ranks of a team: a group, None for the default group, or a function that makes a private group of all ranks.
Ranks = dist.ProcessGroup | Callable[[], ShoalGroup] | None

_default_group: Callable[[], dist.ProcessGroup | None] = type(None)  # at the last save or load; a weak reference


class Team:
    """Rank 0 of the group leads. `members` are the global ranks, for messages."""

    def __init__(self, group: dist.ProcessGroup | None = None, members: Sequence[int] = (0,)) -> None:
        self._group = group
        self.members = members
        self.rank = 0 if group is None else group.rank()
        self.size = len(self.members)

    def round(self, work: Callable[[], Any], answer: Callable[[list[Any]], Sequence[Any]]) -> Any:
        """Each rank runs `work`. The leader turns their results into an answer for each rank."""
        result, cause = self._attempt(work)
        return self._answer(self._gather(result), cause, answer)

    def everyone(self, work: Callable[[], None]) -> None:
        """A round with no results, which takes one collective unless a rank fails."""
        failure, cause = self._attempt(work)
        if self._largest(cause is not None):
            self._answer(self._gather(failure), cause, list)

    def leader(self, work: Callable[[], Any]) -> Any:
        """What `work` returns on the leader, on every rank. It runs once all ranks have come."""
        self._largest(0)
        return self._answer([], None, lambda _: [work()] * self.size)

    def _attempt(self, work: Callable[[], Any]) -> tuple[Any, Exception | None]:
        try:
            return work(), None
        except Exception as error:
            return failure_of(self.members[self.rank], error), error

    def _answer(self, results: list[Any], cause: Exception | None, answer: Callable[[list[Any]], Sequence[Any]]) -> Any:
        answers: Sequence[Any] = []
        if self.rank == 0:
            failures = [result for result in results if isinstance(result, Failure)]
            try:
                answers = [shared_error(failures, self.size > 1)] * self.size if failures else answer(results)
            except Exception as error:
                cause, answers = error, [shared_error([failure_of(self.members[0], error)], False)] * self.size
        reply = self._scatter(answers)
        if isinstance(reply, CheckpointError):
            raise reply from None if isinstance(cause, Error) else cause
        return reply

    def _gather(self, result: Any) -> list[Any]:
        if self._group is None or self.size == 1:
            return [result]
        message = b"" if self.rank == 0 else pickle.dumps(result)
        outgoing = self._padded([message])[0]
        incoming = [torch.empty_like(outgoing) for _ in range(self.size)] if self.rank == 0 else []
        options = dist.GatherOptions()
        options.rootRank = 0
        self._group.gather([incoming] if incoming else [], [outgoing], options).wait()
        return [result, *(pickle.loads(bytes_of(tensor)) for tensor in incoming[1:])]

    def _scatter(self, answers: Sequence[Any]) -> Any:
        if self._group is None or self.size == 1:
            return answers[0]
        same = all(answer is answers[0] for answer in answers)
        outgoing = self._padded([pickle.dumps(answer) for answer in (answers[:1] if same else answers)] or [b""])
        incoming = torch.empty_like(outgoing[0])
        options = dist.ScatterOptions()
        options.rootRank = 0
        sources = [outgoing * self.size if same else outgoing] if self.rank == 0 else []
        self._group.scatter([incoming], sources, options).wait()
        return answers[0] if self.rank == 0 else pickle.loads(bytes_of(incoming))

    def _padded(self, messages: list[bytes]) -> list[torch.Tensor]:
        """The messages as tensors, as long as the longest on any rank. A pickle ignores what follows it."""
        longest = self._largest(max(map(len, messages)))
        tensors = [torch.zeros(longest, dtype=torch.uint8, device="cpu") for _ in messages]
        for tensor, message in zip(tensors, messages, strict=True):
            bytes_of(tensor)[: len(message)] = message
        return tensors

    def _largest(self, number: int) -> int:
        if self._group is None or self.size == 1:
            return number
        tensor = torch.tensor([number], dtype=torch.int64, device="cpu")
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX  # type: ignore[assignment]
        self._group.allreduce([tensor], options).wait()
        return int(tensor)


@contextlib.contextmanager
def team_of(group: Ranks, alone: bool = False) -> Iterator[Team]:
    """A team on `group` itself, if that carries CPU tensors. Signal handlers wait until the block has ended."""
    _note_default_group()
    if callable(group):
        with signals.deferred(), private_team(group) as team:
            yield team
        return
    with signals.deferred(), contextlib.nullcontext() if alone else cpu_group(group) as cpu:
        yield Team() if cpu is None else Team(cpu, dist.get_process_group_ranks(cpu))


@contextlib.contextmanager
def saving_team(group: Ranks, alone: bool = False) -> Iterator[Team]:
    """A team for a blocking save. It has a private group where that costs nothing.

    A signal may find one rank inside a collective of `group` that another has yet to start. On `group` itself, the
    saves that their handlers make would then be out of step.
    """
    parent = None if alone or callable(group) else resolve(group)
    if isinstance(parent, ShoalGroup) and isinstance(dist.group.WORLD, ShoalGroup):
        with private_team(parent) as team:
            if not parent.impl.log.fault:  # a regroup fails only the groups that exist when it begins
                yield team
                return
    with team_of(group, alone) as team:
        yield team


def private_team(group: Ranks, alone: bool = False) -> AbstractContextManager[Team]:
    """A team with a new group, which any thread may enter. torch does not know of it, so cannot destroy it early."""
    _note_default_group()
    if callable(group):
        made = group()
        return _team_in(lambda: made, range(made.size()))
    parent = None if alone else resolve(group)
    if parent is None or parent.size() == 1:
        return contextlib.nullcontext(Team())
    name, members, rank = next_name(parent), dist.get_process_group_ranks(parent), parent.rank()
    store, timeout = dist.PrefixStore(f"{name}/", default_store()), _timeout_of(parent)
    make = functools.partial(make_group, store, rank, len(members), name=name, ranks=members)
    if isinstance(dist.group.WORLD, ShoalGroup) or default_group.guarded:
        # Here a new group costs nothing, but it needs the default group, which may soon be gone.
        made = make(timeout)
        return _team_in(lambda: made, members)
    # The ranks must first join, which training need not wait for. A join cannot tell a dead rank from a late one,
    # and exit waits for it. The parent can, so an all_reduce on it goes first.
    all_alive = parent.allreduce([torch.zeros(1, device="cpu")]) if carries_cpu(parent) else None
    threads = contextlib.ExitStack()
    with contextlib.suppress(RuntimeError):  # the join then fails in the same way, and reports it
        threads.callback(Runtime.acquire().release)  # now, as Python 3.12.1 starts no thread once the script has ended

    def join() -> ShoalGroup:
        with threads:
            if all_alive is None:
                return make(timeout)
            all_alive.wait()
            private = make(min(timeout, _JOIN_TIMEOUT))
            private.set_timeout(timeout)
            return private

    return _team_in(join, members)


@contextlib.contextmanager
def _team_in(make: Callable[[], ShoalGroup], members: Sequence[int]) -> Iterator[Team]:
    private = make()
    try:
        private.setGroupDesc("checkpoint")
        yield Team(private, members)
    finally:
        private.shutdown()


def _timeout_of(group: dist.ProcessGroup) -> timedelta:
    if not isinstance(group, ShoalGroup):
        return timeout_of(group)
    seconds = group.timeout_s
    return timedelta(seconds=seconds if math.isfinite(seconds) else 0)  # zero is torch's way to write "none"


def _note_default_group() -> None:
    """A job that has a new default group has recovered from a lost rank, so the saves that this broke are excused."""
    global _default_group
    if (world := dist.group.WORLD) is not None and world is not _default_group():
        _default_group = weakref.ref(world)
        _background.forget_failures(keep=CheckpointError)
