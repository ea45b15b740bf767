"""What a failed save or load raises: one error, the same on every rank, made of the failures of each."""

import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.distributed.checkpoint import CheckpointException

from shoal import _wording
from shoal._errors import CorruptCheckpoint, Error, Mismatch

_MOST_MESSAGES_SHOWN = 20
_MOST_RANKS_SHOWN = 8


class CheckpointError(Error, CheckpointException):
    """The base of these errors. Handlers that were written for DCP catch it too."""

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


class Failure(NamedTuple):
    """One rank's exception, in a form that can travel."""

    rank: int
    kind: type[CheckpointError]
    message: str
    details: dict[str, Any]
    stack: list[tuple[str, int | None, str, str | None]]


def failure_of(rank: int, error: Exception) -> Failure:
    kind = next(ours for theirs, ours in _KINDS.items() if isinstance(error, theirs))
    explains_itself = isinstance(error, Error | OSError | ValueError) and str(error)
    message = str(error) if explains_itself else f"{type(error).__name__}: {error}"
    details = {name: getattr(error, name) for name in ("errno", "ranks") if hasattr(error, name)}
    stack = [(f.filename, f.lineno, f.name, f.line) for f in traceback.extract_tb(error.__traceback__)]
    return Failure(rank, kind, message, details, stack)


def shared_error(failures: list[Failure], name_ranks: bool) -> CheckpointError:
    ranks_by_message: dict[str, list[int]] = {}
    for failure in failures:
        ranks_by_message.setdefault(failure.message, []).append(failure.rank)
    lines = [f"{ranks_text(ranks)}: {text}" if name_ranks else text for text, ranks in ranks_by_message.items()]
    # Damage is the cause only if it is the only cause: a Manager goes back to an older step for it.
    first = next((failure for failure in failures if failure.kind is not CorruptCheckpointError), failures[0])
    error = first.kind("\n".join(lines[:_MOST_MESSAGES_SHOWN]))
    for name, value in first.details.items():
        setattr(error, name, value)
    for failure in failures:
        stack = traceback.StackSummary.from_list(failure.stack)  # type: ignore[arg-type]
        error.failures[failure.rank] = failure.kind(failure.message), stack
    return error


def ranks_text(ranks: Sequence[int]) -> str:
    more = len(ranks) - _MOST_RANKS_SHOWN
    return _wording.ranks(ranks[:_MOST_RANKS_SHOWN]) + (f" and {more} more" if more > 0 else "")
