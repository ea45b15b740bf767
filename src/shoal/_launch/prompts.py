"""Lends the terminal to one rank at a time, for `input()` and for debuggers."""

import asyncio
import contextlib

from shoal._launch.console import Console
from shoal._launch.rank import Rank

# A debugger that prompts again within this time keeps the terminal. If its command blocks, as a step over a
# collective does, the next rank gets the terminal.
_KEEP_S = 0.5


class Prompts:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._waiting: dict[Rank, bool] = {}  # in order of asking; True for a debugger
        self._holder: Rank | None = None
        self._is_debugger = False
        self._loan: contextlib.ExitStack | None = None  # while a prompt is on the screen
        self._keep: asyncio.TimerHandle | None = None

    @property
    def debugged_rank(self) -> Rank | None:
        return self._holder if self._is_debugger else None

    def ask(self, rank: Rank, debugger: bool) -> None:
        if self._holder in (None, rank):
            self._lend(rank, debugger)
        else:
            self._waiting[rank] = debugger

    def give_back(self, rank: Rank) -> None:
        """The rank has its answer, was interrupted, or has ended."""
        self._waiting.pop(rank, None)
        if rank is not self._holder:
            return
        self._end_loan()
        keep_s = _KEEP_S if self._is_debugger and rank.running else 0
        self._keep = asyncio.get_running_loop().call_later(keep_s, self._pass_on)

    def close(self) -> None:
        self._end_loan()
        self._console.focus(None)

    def _pass_on(self) -> None:
        self._holder = None
        self._console.focus(None)
        if self._waiting:
            rank = next(iter(self._waiting))
            self._lend(rank, self._waiting.pop(rank))

    def _lend(self, rank: Rank, debugger: bool) -> None:
        self._end_loan()
        self._holder, self._is_debugger = rank, debugger
        self._console.focus(rank.prefix if debugger else None)
        rank.finish_lines()
        self._loan = loan = contextlib.ExitStack()
        loan.enter_context(self._console.prompting())
        self._console.writer.flushed().add_done_callback(lambda _: rank.let_prompt() if self._loan is loan else None)

    def _end_loan(self) -> None:
        if self._keep:
            self._keep.cancel()
        if self._loan:
            self._loan.close()
        self._keep = self._loan = None
