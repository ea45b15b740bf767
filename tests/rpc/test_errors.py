import sys
import threading
import traceback

import pytest

import shoal
from shoal import rpc
from tests.rpc.workers import Thing, count_living, fail, on_first
from tests.support.ranks import wait_until


class TwoArguments(Exception):
    def __init__(self, code, text):
        super().__init__(text)
        self.code = code


class Decorated(Exception):
    def __init__(self, what):
        super().__init__(f"bad {what}")


class Locked(ValueError):
    def __init__(self):
        super().__init__("locked", threading.Lock())
        self.lock, self.code = threading.Lock(), 3


def deep_inside(make):
    raise make()


def only_on_the_callee():
    globals()["Private"] = kind = type("Private", (LookupError,), {"__module__": __name__})
    return kind("unknown here")


def caught(make):
    """The error as each kind of call gives it."""
    errors = []
    for attempt in (
        lambda: rpc.rpc_sync("w1", deep_inside, (make,)),
        lambda: rpc.rpc_async("w1", deep_inside, (make,)).wait(),
        lambda: rpc.remote("w1", deep_inside, (make,)).to_here(),
        lambda: rpc.remote("w1", deep_inside, (make,)).rpc_sync().anything(),
    ):
        with pytest.raises(Exception) as info:
            attempt()
        shown = "".join(traceback.format_exception(info.value))
        assert 'Raised on worker "w1"' in shown and "in deep_inside\n    raise make()" in shown
        errors.append(info.value)
    return errors


def test_an_error_arrives_as_its_own_type_with_the_remote_traceback():
    def main():
        class Local(Exception):
            pass

        for error in caught(lambda: ValueError("naïve\nlines")):
            assert type(error) is ValueError and str(error).startswith("naïve\nlines\n")
            assert "deep_inside" in str(error)
        for error in caught(lambda: KeyError("k")):
            assert type(error) is KeyError and error.args == ("k",)
        for error in caught(lambda: FileNotFoundError(2, "gone", "a.txt")):
            assert (type(error), error.errno, error.filename) == (FileNotFoundError, 2, "a.txt")
        for error in caught(lambda: shoal.PeerLost("nested", [5])):
            assert (type(error), error.ranks) == (shoal.PeerLost, [5])
        assert {type(error) for error in caught(Local)} == {Local}

    on_first(2, main)


def test_an_error_that_does_not_pickle_keeps_its_type_and_what_does():
    def main():
        for error in caught(lambda: TwoArguments(7, "text")):
            assert (type(error), error.code, str(error)[:5]) == (TwoArguments, 7, "text\n")
        for error in caught(lambda: Decorated("input")):
            assert type(error) is Decorated and str(error).startswith("bad input\n")
        for error in caught(Locked):
            assert (type(error), error.code) == (Locked, 3) and "locked" in str(error)
        for error in caught(only_on_the_callee):
            assert type(error) is LookupError and "Private: unknown here" in str(error)

    on_first(2, main)


def test_a_target_that_exits_ends_neither_worker():
    def main():
        with pytest.raises(shoal.Error, match="SystemExit: 3"):
            rpc.rpc_sync("w1", sys.exit, (3,))
        return rpc.rpc_sync("w1", int)

    assert on_first(2, main, num_worker_threads=1) == 0


def test_what_cannot_be_pickled_or_unpickled_is_an_error_at_the_caller():
    def main():
        with pytest.raises(TypeError, match="cannot pickle"):
            rpc.rpc_sync("w1", threading.Lock)
        with pytest.raises(shoal.Error, match=r"w0.*could not unpickle.*Private.*define it on both"):
            rpc.rpc_async("w1", lambda: [rpc.RRef(Thing()), only_on_the_callee()]).wait()
        wait_until(lambda: rpc.rpc_sync("w1", count_living) == 0)

    on_first(2, main)


def climb(depth):
    if depth == 0:
        fail(ValueError("bottom"))
    try:
        rpc.rpc_sync(1 - rpc.get_worker_info().id, climb, (depth - 1,))
    except ValueError as error:
        raise ValueError(str(error)) from error


def test_an_error_that_climbs_through_nested_calls_stays_small():
    def main():
        with pytest.raises(ValueError, match="bottom") as info:
            rpc.rpc_sync("w1", climb, (60,))
        return len(str(info.value))

    assert on_first(2, main) < 200_000
