"""Holds a collective back, without blocking its caller, until it is that call's turn.

Two things come before a call:

- **Callbacks.** A callback that a DDP hook attaches may make collectives, at a moment that differs between ranks. So
  inside a hook or a backward pass, collectives start in the order that they would have if each callback ran inside
  `then`. Callbacks take their place in one queue, the calls that they make go just ahead of them, and later calls wait.
- **Earlier calls on the same memory,** when either goes through a copy.

The queue is nearly always empty, and then none of this runs. Whichever thread ends a wait runs the entries that follow.
"""

import contextlib
import logging
import math
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from shoal import _errors
from shoal._lifecycle import forks
from shoal._torch.process_group import is_in_backward

_WARN_AFTER_S = 30


class Prerequisite(Protocol):
    def done(self) -> bool: ...

    def drive(self, timeout_s: float | None) -> None:
        """Blocks until it is done, whether or not it succeeds."""


@dataclass(eq=False)
class Entry:
    """A callback, or a call that has not started."""

    is_callback: bool
    groups: frozenset[int]  # of the call, or of those that lead to the callback, by `id()`: ranks may be threads
    owner: int | None  # the thread whose hook or backward pass it comes from
    needs: Sequence[Prerequisite]
    run: Callable[[], object]
    runner: int | None = None  # the thread that is running it
    overtaken_on: set[int] = field(default_factory=set)  # groups on which a later call has started
    queued: bool = False

    def precedes(self, later: "Entry") -> bool:
        shares_a_group = not self.groups.isdisjoint(later.groups)
        if self.is_callback:
            return shares_a_group or self.owner == later.owner
        return shares_a_group and not later.is_callback


class _Context(threading.local):
    callback: Entry | None = None  # the one that this thread is running
    in_hook = False


queue: list[Entry] = []
_changed = threading.Condition()
_context = _Context()


@forks.in_child
def _forget_parents_calls() -> None:
    global _changed
    while queue:
        queue.pop().queued = False
    _changed, _context.callback = threading.Condition(), None


@contextlib.contextmanager
def inside_hook() -> Iterator[None]:
    outer, _context.in_hook = _context.in_hook, True
    try:
        yield
    finally:
        _context.in_hook = outer


def orders_callbacks(of_collectives: bool) -> bool:
    """Whether a callback that is attached now belongs in the queue. A pipeline's recv may wait for later calls."""
    return _context.in_hook or _context.callback is not None or (of_collectives and is_in_backward())


def add_callback(groups: frozenset[int], source: Prerequisite, run: Callable[[], object]) -> Entry:
    entry = Entry(True, groups, threading.get_ident(), [source], run)
    with _changed:
        if parent := _context.callback:
            entry.groups, entry.owner, entry.overtaken_on = groups | parent.groups, parent.owner, {*parent.overtaken_on}
        _insert(entry)
    advance()
    return entry


def call_entry(group: int, name: str, needs: Sequence[Prerequisite], start: Callable[[], object]) -> Entry:
    """An entry for a call that this thread is making on the group with this `id()` and name."""
    parent = _context.callback
    if parent and group in parent.overtaken_on:
        raise _errors.Error(
            f'a callback made a collective on group "{name}", and so has the backward pass since it attached that '
            "callback. The ranks could order the two differently. Give the callback a group of its own."
        )
    owner = parent.owner if parent else threading.get_ident() if _context.in_hook else None
    return Entry(False, frozenset([group]), owner, needs, start)


def hold(call: Entry) -> bool:
    """Queues the call, or returns False if it is its turn and the caller should start it."""
    with _changed:
        _insert(call)
        if not (call.needs or _blocker(call)):
            for earlier in queue[: queue.index(call)]:
                if earlier.owner == threading.get_ident():
                    earlier.overtaken_on |= call.groups
            remove(call)
            return False
    advance()  # what it needs may have finished while the queue was still empty
    return True


def remove(entry: Entry) -> None:
    with _changed:
        if entry.queued:
            entry.queued = False
            queue.remove(entry)
            _changed.notify_all()


def advance() -> None:
    """Runs the entries whose turn it is."""
    while entry := _claim():
        outer, _context.callback = _context.callback, entry if entry.is_callback else None
        try:
            entry.run()
        finally:
            _context.callback = outer
            remove(entry)


def drive(entry: Entry, timeout_s: float | None) -> None:
    """Blocks until the entry has run. It waits in the ops that are in the way, so diagnosis sees the wait."""
    thread, deadline = threading.get_ident(), time.monotonic() + (timeout_s or math.inf)
    warn_at = time.monotonic() + _WARN_AFTER_S
    with _changed:
        # A callback that waits for a later entry lets that one go first.
        for own in [own for own in queue[: queue.index(entry) if entry.queued else 0] if own.runner == thread][::-1]:
            queue.remove(own)
            queue.insert(queue.index(entry) + 1, own)
    while entry.queued and entry.runner != thread:
        advance()
        with _changed:
            first = entry
            while first.queued and (blocker := _blocker(first)):
                first = blocker
            if first.queued and first.runner:
                _changed.wait(0.1)  # with a limit, so that Ctrl-C is seen
                if entry.queued and time.monotonic() > deadline:
                    raise _errors.Timeout(f"this call has waited {timeout_s:g} s for the callback of an earlier one.")
                if time.monotonic() > warn_at and (frame := sys._current_frames().get(first.runner)):
                    warn_at, stack = math.inf, "".join(traceback.format_stack(frame, 8)).rstrip()
                    logging.getLogger("shoal").warning("shoal: a call waits for an earlier one's callback:\n%s", stack)
                continue
        for need in first.needs:
            need.drive(timeout_s)


def _insert(entry: Entry) -> None:
    entry.queued = True
    queue.insert(queue.index(_context.callback) if _context.callback else len(queue), entry)


def _blocker(entry: Entry) -> Entry | None:
    """The first entry that must run before this one."""
    first = next(earlier for earlier in queue if earlier is entry or earlier.precedes(entry))
    return None if first is entry else first


def _claim() -> Entry | None:
    with _changed:
        for entry in queue:
            if not entry.runner and all(need.done() for need in entry.needs) and not _blocker(entry):
                entry.runner = threading.get_ident()
                return entry
    return None
