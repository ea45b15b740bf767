"""Carries an exception to the caller as its own type, with as much of it as can be pickled."""

import contextlib
import copy
import dataclasses
import functools
import pickle
import traceback
from collections.abc import Callable
from typing import Any

from shoal._errors import Error
from shoal.rpc._pickling import dumps

MakeError = Callable[[], BaseException]  # makes a new exception for each raise

_MAX_TEXT = 1 << 16  # an error that climbs through nested calls can quote itself at each level


@dataclasses.dataclass(frozen=True)
class Failure:
    """Calling it makes a new exception. Each piece is pickled separately, so that one bad piece loses no other."""

    type_name: str
    message: str
    trace: str
    whole: bytes | None
    types: list[bytes | None]  # its class, then the bases
    args: bytes | None
    attributes: dict[str, bytes | None]

    @classmethod
    def of(cls, error: BaseException, worker: object) -> "Failure":
        kind, message = type(error), _shorten(_text(error))
        frames = traceback.extract_tb(error.__traceback__)
        frames[:] = [frame for frame in frames if not frame.filename.endswith("shoal/rpc/_server.py")]
        trace = f"Raised on {worker}:\n"
        if cause := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
            trace += f"{''.join(traceback.format_exception(cause))}\nWhich led to:\n\n"
        headline = message.partition("\n")[0]
        trace += f"Traceback (most recent call last):\n{''.join(frames.format())}{kind.__name__}: {headline}"
        # SystemExit and its like must not end the caller.
        types = [_dump(base) for base in kind.__mro__ if issubclass(base, Exception)]
        whole = _dump(error) if types else None
        attributes = {name: _dump(value) for name, value in vars(error).items()}
        return cls(kind.__name__, message, _shorten(trace), whole, types, _dump(error.args), attributes)

    def __call__(self) -> BaseException:
        error = _load(self.whole)
        # Unpickling runs __init__ on `args`, which is wrong for many classes and does not always fail.
        if not isinstance(error, Exception) or _shorten(_text(error)) != self.message:
            error = self._assemble()
        if type(error).__str__ is BaseException.__str__ and [type(arg) for arg in error.args] in ([], [str]):
            error.args = (f"{_shorten(_text(error))}\n\n{self.trace}".lstrip(),)
        else:
            error.add_note(self.trace)
        return error

    def _assemble(self) -> Exception:
        for level, pickled in enumerate(self.types):
            with contextlib.suppress(Exception):
                kind = _load(pickled)
                error = kind.__new__(kind)
                args = _load(self.args) if level == 0 else (f"{self.type_name}: {self.message}",)
                error.args = (self.message,) if args is None else args
                vars(error).update({name: _load(value) for name, value in self.attributes.items()})
                if self.message not in _text(error):
                    error.add_note(self.message)
                return error
        return Error(f"{self.type_name}: {self.message}")


def copier(error: BaseException) -> MakeError:
    """Makes copies of an error of this process. Its traceback becomes a note, as frames hold RRefs."""
    model = _clone(error)
    if error.__traceback__:
        model.add_note(f"First raised here:\n{_shorten(''.join(traceback.format_exception(error)))}".rstrip())
    return functools.partial(_clone, model)


def _clone(error: BaseException) -> BaseException:
    try:
        clone = copy.copy(error)
    except Exception:
        clone = None
    if clone is None or _text(clone) != _text(error):
        try:
            clone = type(error).__new__(type(error))
        except Exception:
            return error
        clone.args = error.args
        vars(clone).update(vars(error))
    if hasattr(error, "__notes__"):
        clone.__notes__ = list(error.__notes__)
    return clone


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return f"<unprintable {type(error).__name__}>"


def _shorten(text: str) -> str:
    return text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT // 2]}\n[...]\n{text[-_MAX_TEXT // 4 :]}"


def _dump(value: object) -> bytes | None:
    try:
        return dumps(value)
    except Exception:
        return None


def _load(pickled: bytes | None) -> Any:
    try:
        return pickled and pickle.loads(pickled)
    except Exception:
        return None
