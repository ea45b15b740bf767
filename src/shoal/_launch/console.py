"""The launcher's output: the ranks' lines, each with its rank, and on a terminal their progress bars below."""

import asyncio
import contextlib
import os
import termios
import time
from collections.abc import Callable, Iterator

from shoal._launch.line_buffer import LineBuffer
from shoal._launch.spec import STDERR, STDOUT
from shoal._launch.writer import Writer

_REPAINT_S = 0.05
_SETTLE_S = 0.3
_BAR_IN_A_FILE_EVERY_S = 10
_MAX_HELD_BYTES = 1 << 20
_ERASE_BELOW, _WRAP_OFF, _WRAP_ON, _NO_COLOUR = b"\r\x1b[J", b"\x1b[?7l", b"\x1b[?7h", b"\x1b[m"

OnLines = Callable[[list[bytes]], None]


class Source:
    """What one rank writes to one of the launcher's streams."""

    def __init__(self, prefix: bytes, stream: int, on_lines: OnLines) -> None:
        self.on_lines = on_lines
        self.prefix = prefix
        self.stream = stream
        self.buffer = LineBuffer()
        self.fed_at = 0.0
        self.bar_shown_at = -float(_BAR_IN_A_FILE_EVERY_S)


class Console:
    def __init__(self, on_reader_gone: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_reader_gone = on_reader_gone
        self.writer = Writer(self._write_failed)
        self.streams_are_one = os.path.sameopenfile(STDOUT, STDERR)
        capable = os.environ.get("TERM") != "dumb"
        self._screen = next((fd for fd in (STDERR, STDOUT) if capable and os.isatty(fd)), None)
        self._sources: list[Source] = []
        self._painted = False
        self._timer: asyncio.TimerHandle | None = None
        self._is_prompting = False
        self._focus: bytes | None = None
        self._held: list[tuple[int, bytes]] = []
        self._held_bytes = 0

    def add(self, prefix: bytes, stream: int, on_lines: OnLines) -> Source:
        """`on_lines` sees the lines that are printed."""
        self._sources.append(Source(prefix, stream, on_lines))
        return self._sources[-1]

    def feed(self, source: Source, data: bytes) -> None:
        source.buffer.feed(data)
        source.fed_at = now = time.monotonic()
        lines = source.buffer.take_lines()
        due = now - source.bar_shown_at >= _BAR_IN_A_FILE_EVERY_S
        if source.buffer.redrawn and due and not self._on_screen(source):
            source.bar_shown_at = now
            lines += source.buffer.live_rows()
        self._print(source, lines)
        self._tick_soon()

    def finish(self, source: Source) -> None:
        """Prints the source's unfinished rows as lines."""
        source.buffer.finish()
        self._print(source, source.buffer.take_lines())

    def remove(self, source: Source) -> None:
        self.finish(source)
        self._sources.remove(source)
        self._erase()
        self._tick_soon()

    def say(self, text: str) -> None:
        """A line of the launcher's own."""
        self.report(f"shoal: {text}\n")

    def report(self, text: str) -> None:
        self._write(STDERR, text.encode(errors="backslashreplace"))
        self._tick_soon()

    @contextlib.contextmanager
    def prompting(self) -> Iterator[None]:
        """Keeps the bars off the terminal while a rank prompts on it, and then restores the terminal's modes."""
        self._erase()
        modes = termios.tcgetattr(0) if os.isatty(0) else None
        self._is_prompting = True
        try:
            yield
        finally:
            if modes:  # a rank that is killed at a prompt leaves the terminal without echo
                with contextlib.suppress(termios.error):
                    termios.tcsetattr(0, termios.TCSANOW, modes)
            self._is_prompting = False
            self._tick_soon()

    def focus(self, prefix: bytes | None) -> None:
        """Holds back all but one rank's output, until the focus moves on or is None."""
        if prefix != self._focus:
            self._focus = prefix
            self._release()

    def _on_screen(self, source: Source) -> bool:
        return self._screen is not None and (self.streams_are_one or source.stream == self._screen)

    def _print(self, source: Source, lines: list[bytes]) -> None:
        if lines:
            source.on_lines(lines)
            data = source.prefix + (b"\n" + source.prefix).join(lines) + b"\n"
            self._write(source.stream, data, in_focus=source.prefix == self._focus)

    def _write(self, stream: int, data: bytes, *, in_focus: bool = False) -> None:
        if self._focus is None or in_focus:
            self._erase()
            self.writer.write(stream, data)
            return
        self._held.append((stream, data))
        self._held_bytes += len(data)
        if self._held_bytes > _MAX_HELD_BYTES:
            self._release()

    def _release(self) -> None:
        held, self._held, self._held_bytes = self._held, [], 0
        for stream, data in held:
            self._write(stream, data, in_focus=True)

    def _tick_soon(self) -> None:
        if self._timer is None:
            self._timer = self._loop.call_later(_REPAINT_S, self._tick)

    def _tick(self) -> None:
        self._timer = None
        for source in self._sources:
            if time.monotonic() - source.fed_at >= _SETTLE_S:
                source.buffer.settle()
                self._print(source, source.buffer.take_lines())
            elif source.buffer.redrawn:
                self._tick_soon()
        if self._screen is not None and not self._is_prompting and self._focus is None:
            self._paint(self._screen)

    def _paint(self, screen: int) -> None:
        shown = [source for source in self._sources if self._on_screen(source)]
        rows = [source.prefix + row[:4096] + _NO_COLOUR for source in shown for row in source.buffer.live_rows()]
        rows = rows[: max(1, terminal_size(screen).lines - 1)]
        if not rows or self.writer.behind:
            self._erase()
            return
        # The cursor rests on the first bar, so that erasing can never take a line that another program wrote.
        back_up = b"\r\x1b[%dA" % (len(rows) - 1) if len(rows) > 1 else b""
        self.writer.write(screen, _ERASE_BELOW + _WRAP_OFF + b"\r\n".join(rows) + _WRAP_ON + back_up)
        self._painted = True

    def _erase(self) -> None:
        if self._painted and self._screen is not None:
            self.writer.write(self._screen, _ERASE_BELOW)
            self._painted = False

    def _write_failed(self, stream: int, error: OSError) -> None:
        if isinstance(error, BrokenPipeError):
            self._on_reader_gone()
        elif stream == STDOUT:
            self.say(f"cannot write to stdout ({error.strerror}); the job goes on without it")


def terminal_size(fd: int) -> os.terminal_size:
    try:
        size = os.get_terminal_size(fd)
    except OSError:
        size = os.terminal_size((0, 0))
    return os.terminal_size((size.columns or 80, size.lines or 24))
