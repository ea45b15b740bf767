"""The launcher's "waiting for ..." lines."""

import asyncio
from collections.abc import Callable

_FIRST_NOTICE_S, _NOTICE_EVERY_S = 1, 30


class WaitNotice:
    """Says what the launcher waits for: soon after that changes, and then at intervals."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._timer: asyncio.TimerHandle | None = None
        self._changed = False
        self.text = ""

    def update(self, text: str) -> None:
        if text != self.text:
            self.text = text
            if not self._changed:
                self._schedule(_FIRST_NOTICE_S)
                self._changed = True

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _schedule(self, delay_s: float) -> None:
        self.close()
        self._timer = asyncio.get_running_loop().call_later(delay_s, self._speak)

    def _speak(self) -> None:
        self._say(f"waiting for {self.text}")
        self._changed = False
        self._schedule(_NOTICE_EVERY_S)
