"""Turns the bytes that a rank writes into finished lines, and the rows that it may yet redraw. No I/O."""

import re

MAX_LINE_BYTES = 16 << 20

_CONTROL = re.compile(rb"(\r*\n|\r|\x08+|\x1b\[[0-9;?]*[A-HJKSTfhl])")
_CUT_OFF = re.compile(rb"(\r+|\x1b(\[[0-9;?]*)?)\Z")
_MAX_ROWS = 200


class LineBuffer:
    """As much of a terminal as bars need: a return redraws a row, and cursor-up reaches earlier ones."""

    def __init__(self) -> None:
        self._finished: list[bytes] = []
        self._rows = [bytearray()]
        self._cursor = 0
        self._reach = 0  # how many rows above the last the rank has gone back to
        self._returned = False  # the next text replaces the cursor's row
        self._cut_off = b""  # the start of a control sequence
        self.redrawn = False  # the live rows are bars, not the start of a line

    def feed(self, data: bytes) -> None:
        data = self._cut_off + data
        cut_off = _CUT_OFF.search(data, max(0, len(data) - 32))
        data, self._cut_off = (data[: cut_off.start()], cut_off[0]) if cut_off else (data, b"")
        plain = not (self._reach or b"\r" in data or b"\x1b" in data or b"\x08" in data)
        if plain and b"\n" in data:
            first, *whole, last = data.split(b"\n")
            self._write(first)
            self._finished += [*map(bytes, self._rows), *whole]
            self._rows, self._cursor = [bytearray(last)], 0
            self._returned = self.redrawn = False
        else:
            for index, piece in enumerate(_CONTROL.split(data)):
                if index % 2:
                    self._control(piece)
                else:
                    self._write(piece)
        if len(self._rows[self._cursor]) > MAX_LINE_BYTES:
            self.finish()

    def take_lines(self) -> list[bytes]:
        """The lines that were finished since the last call."""
        done = max(0, min(self._cursor, len(self._rows) - 1 - self._reach))
        lines = self._finished + [bytes(row) for row in self._rows[:done]]
        self._finished = []
        del self._rows[:done]
        self._cursor -= done
        if len(self._rows) == 1 and not self._rows[0]:
            self.redrawn = False
        return lines

    def live_rows(self) -> list[bytes]:
        return [bytes(row) for row in self._rows if row.strip()]

    def settle(self) -> None:
        """After a pause: if the cursor has left the bars behind, they are finished lines."""
        if not any(row.strip() for row in self._rows[self._cursor :]) and self._reach:
            self._rows[self._cursor :] = [bytearray()]
            self._reach = 0

    def finish(self) -> None:
        """Makes finished lines of whatever is there."""
        self._finished += [bytes(row) for row in self._rows[: self._cursor]]
        self._finished += [bytes(row) for row in self._rows[self._cursor :] if row.strip()]
        self._rows, self._cursor, self._reach = [bytearray()], 0, 0

    def _write(self, text: bytes) -> None:
        if text and self._returned:
            self._rows[self._cursor].clear()
            self._returned, self.redrawn = False, True
        self._rows[self._cursor] += text

    def _control(self, control: bytes) -> None:
        row, final = self._rows[self._cursor], control[-1:]
        digits = control[2:-1]
        count = min(int(digits), _MAX_ROWS) if digits.isdigit() and len(digits) < 9 else 1
        if final == b"\n":
            self._move(1)
        elif final in b"\rG":
            self._returned = True
        elif final == b"\x08":
            row[:] = row.decode(errors="surrogateescape")[: -len(control)].encode(errors="surrogateescape")
            self.redrawn = True
        elif final in b"AF":
            self._move(-count)
        elif final in b"BE":
            self._move(count)
        elif final in b"KJ":
            if self._returned or digits == b"2":
                row.clear()
            if final == b"J":
                del self._rows[self._cursor + 1 :]

    def _move(self, rows: int) -> None:
        self._cursor += rows
        self._returned = True
        while self._cursor >= len(self._rows):
            self._rows.append(bytearray())
            self._returned = False
        if rows < 0:
            # Rows above the first have been printed for good, so blank ones stand in for them.
            missing = min(max(0, -self._cursor), max(0, _MAX_ROWS - len(self._rows)))
            self._rows[:0] = [bytearray() for _ in range(missing)]
            self._cursor = max(0, self._cursor)
            self._reach = max(self._reach, len(self._rows) - 1 - self._cursor)
            self.redrawn = True
