"""The ranks that save or load together. They go in rounds, and a failure on one is raised on all."""

import contextlib
import functools
import pickle
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from shoal._backend.cpu_group import cpu_group, resolve
from shoal._backend.create import make_group
from shoal._backend.group import ShoalGroup
from shoal._errors import CorruptCheckpoint, Error, Mismatch
from shoal._torch.cpu_group import carries_cpu, default_store, next_name
from shoal.checkpoint._tensors import bytes_of

_MEETING_TIMEOUT = timedelta(minutes=2)  # among ranks that have all just answered


class CheckpointError(Error, CheckpointException):
    """What a failed save or load raises. Handlers that were written for DCP catch it too."""

    def __init__(self, message: str = "") -> None:
        CheckpointException.__init__(self, message, {})
        self.args = (message,)

    def __str__(self) -> str:
        return self.args[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, self.__dict__


class CorruptCheckpointError(CheckpointError, CorruptCheckpoint):
    pass


class RanksDiffer(CheckpointError, Mismatch):
    pass


class StorageError(CheckpointError, OSError):
    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, {**self.__dict__, "errno": self.errno}


class CheckpointNotFound(StorageError, FileNotFoundError):
    pass


class CheckpointExists(StorageError, FileExistsError):
    pass


class NotPermitted(StorageError, PermissionError):
    pass


class BadState(CheckpointError, ValueError):
    pass


# So that one `except` catches the same failure on every rank. The first that fits is raised.
_KINDS: dict[type[Exception], type[CheckpointError]] = {
    CorruptCheckpoint: CorruptCheckpointError,
    Mismatch: RanksDiffer,
    FileNotFoundError: CheckpointNotFound,
    FileExistsError: CheckpointExists,
    PermissionError: NotPermitted,
    OSError: StorageError,
    ValueError: BadState,
    Exception: CheckpointError,
}


class _Failure(NamedTuple):
    rank: int
    kind: type[CheckpointError]
    message: str
    details: dict[str, Any]
    stack: list[tuple[str, int | None, str, str | None]]


class Team:
    """Rank 0 of the group leads. `members` are the global ranks, for messages."""

    def __init__(self, group: dist.ProcessGroup | None = None, members: Sequence[int] = (0,)) -> None:
        self._group = group
        self.members = members
        self.rank = 0 if group is None else group.rank()
        self.size = len(self.members)

    def round(self, work: Callable[[], Any], answer: Callable[[list[Any]], Sequence[Any]]) -> Any:
        """Each rank runs `work`. The leader turns their results into an answer for each rank."""
        cause = None
        try:
            result = work()
        except Exception as error:
            cause, result = error, self._failure(error)
        results = self._gather(result)
        answers: Sequence[Any] = []
        if self.rank == 0:
            failures = [result for result in results if isinstance(result, _Failure)]
            try:
                answers = [_error(failures, self.size > 1)] * self.size if failures else answer(results)
            except Exception as error:
                cause, answers = error, [_error([self._failure(error)], False)] * self.size
        reply = self._scatter(answers)
        if isinstance(reply, CheckpointError):
            raise reply from None if isinstance(cause, Error) else cause
        return reply

    def everyone(self, work: Callable[[], Any]) -> None:
        self.round(work, lambda results: [None] * self.size)

    def leader(self, work: Callable[[], Any]) -> Any:
        """What `work` returns on the leader, on every rank."""
        return self.round(lambda: None, lambda _: [work()] * self.size)

    def _failure(self, error: Exception) -> _Failure:
        kind = next(ours for theirs, ours in _KINDS.items() if isinstance(error, theirs))
        explains_itself = isinstance(error, Error | OSError | ValueError) and str(error)
        message = str(error) if explains_itself else f"{type(error).__name__}: {error}"
        details = {name: getattr(error, name) for name in ("errno", "ranks") if hasattr(error, name)}
        stack = [(f.filename, f.lineno, f.name, f.line) for f in traceback.extract_tb(error.__traceback__)]
        return _Failure(self.members[self.rank], kind, message, details, stack)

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
        assert self._group is not None
        longest = torch.tensor([max(map(len, messages))], device="cpu")
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX  # type: ignore[assignment]
        self._group.allreduce([longest], options).wait()
        tensors = [torch.zeros(int(longest), dtype=torch.uint8, device="cpu") for _ in messages]
        for tensor, message in zip(tensors, messages, strict=True):
            bytes_of(tensor)[: len(message)] = message
        return tensors


def _error(failures: list[_Failure], name_ranks: bool) -> CheckpointError:
    ranks_by_message: dict[str, list[int]] = {}
    for failure in failures:
        ranks_by_message.setdefault(failure.message, []).append(failure.rank)
    lines = [f"{ranks_text(ranks)}: {text}" if name_ranks else text for text, ranks in ranks_by_message.items()]
    # Damage is the cause only if it is the only cause: a Manager goes back to an older step for it.
    first = next((failure for failure in failures if failure.kind is not CorruptCheckpointError), failures[0])
    error = first.kind("\n".join(lines[:20]))
    for name, value in first.details.items():
        setattr(error, name, value)
    for failure in failures:
        stack = traceback.StackSummary.from_list(failure.stack)  # type: ignore[arg-type]
        error.failures[failure.rank] = failure.kind(failure.message), stack
    return error


def ranks_text(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


@contextlib.contextmanager
def team_of(group: dist.ProcessGroup | None, alone: bool = False) -> Iterator[Team]:
    with contextlib.nullcontext() if alone else cpu_group(group) as lent:
        yield Team() if lent is None else Team(lent, dist.get_process_group_ranks(lent))


def background_team(group: dist.ProcessGroup | None, alone: bool = False) -> AbstractContextManager[Team]:
    """A team for another thread to enter. torch does not know of its group, so cannot destroy it early."""
    parent = None if alone else resolve(group)
    if parent is None or parent.size() == 1:
        return contextlib.nullcontext(Team())
    name, members, rank = next_name(parent), dist.get_process_group_ranks(parent), parent.rank()
    store = dist.PrefixStore(f"{name}/", default_store())
    make = functools.partial(make_group, store, rank, len(members), name=name, ranks=members)
    if isinstance(dist.group.WORLD, ShoalGroup):
        # Here a new group costs nothing, but it needs the default group, which may soon be gone.
        made = make(dist.default_pg_timeout)
        return _team_in(lambda: made, members)
    if not carries_cpu(parent):
        return _team_in(lambda: make(dist.default_pg_timeout), members)
    # The ranks must first meet, which training need not wait for. A meeting cannot tell a dead rank from a
    # late one, and exit waits for it. The parent can, so it takes a roll call first.
    roll_call = parent.allreduce([torch.zeros(1, device="cpu")])

    def meet() -> ShoalGroup:
        roll_call.wait()
        private = make(_MEETING_TIMEOUT)
        private.set_timeout(dist.default_pg_timeout)
        return private

    return _team_in(meet, members)


@contextlib.contextmanager
def _team_in(make: Callable[[], ShoalGroup], members: Sequence[int]) -> Iterator[Team]:
    private = make()
    try:
        yield Team(private, members)
    finally:
        private.shutdown()
