"""The event loop on which `async def` targets run. It starts with the first one."""

import asyncio
import threading
import time
from collections.abc import Coroutine
from typing import Any

from shoal.rpc._pool import this_thread


class Loop:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread = threading.Thread(target=self._serve, name="shoal-rpc-async", daemon=True)
        self._tasks: set[asyncio.Task[None]] = set()  # a loop holds its tasks only weakly

    def run(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """The task gets a copy of this thread's context variables."""
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._thread.start()
            self._loop.call_soon_threadsafe(self._begin, coroutine)

    def close(self, deadline: float) -> int:
        """Cancels the tasks. Returns 1 if the thread outlasts the deadline."""
        with self._lock:
            if self._loop is None:
                return 0
            self._loop.call_soon_threadsafe(self._loop.stop)
        if self._thread is threading.current_thread():
            return 0
        self._thread.join(max(0, deadline - time.monotonic()))
        return int(self._thread.is_alive())

    def _begin(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _serve(self) -> None:
        this_thread.serves = True
        loop = self._loop
        assert loop
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.get_loop().run_forever()
