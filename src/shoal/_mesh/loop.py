"""The mesh's thread. It sets up links and handles news of failures; no tensor ever passes through it."""

import asyncio
import concurrent.futures
import contextlib
import logging
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from shoal import _errors

T = TypeVar("T")

_log = logging.getLogger("shoal")


class _Thread(threading.Thread):
    def join(self, timeout: float | None = None) -> None:
        """A program that joins every thread in `threading.enumerate()` must not wait for this one."""


class Loop:
    """Every method may be called from any thread."""

    def __init__(self) -> None:
        self._loop = asyncio.SelectorEventLoop()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closing = False
        self._thread = _Thread(target=self._loop.run_forever, name="shoal-mesh", daemon=True)
        try:
            self._thread.start()
        except BaseException:
            self._loop.close()
            raise

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def call_soon(self, function: Callable[..., object], *args: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has stopped
            self._loop.call_soon_threadsafe(function, *args)

    def on_readable(self, fd: int, function: Callable[[], object]) -> None:
        self.call_soon(self._loop.add_reader, fd, function)

    def spawn(self, coroutine: Coroutine[Any, Any, object]) -> None:
        if self.is_current:
            self._start(coroutine)
        elif self._closing:
            coroutine.close()
        else:
            self.call_soon(self._start, coroutine)

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> "concurrent.futures.Future[T]":
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Waits for the result. Ctrl-C cancels the coroutine."""
        future = self.submit(coroutine)
        try:
            while not concurrent.futures.wait([future], 0.2).done:  # the signal may reach another thread
                if not self._thread.is_alive() and not future.done():
                    raise _errors.Error("this process has left the job")
            return future.result()
        finally:
            future.cancel()

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Calls a function on the mesh's thread, and waits for it."""

        async def call() -> T:
            return function(*args)

        return function(*args) if self.is_current else self.run(call())

    def close(self) -> None:
        async def cancel_all() -> None:
            while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=0.1)

        self._closing = True
        self.run(cancel_all())
        self.call_soon(self._loop.stop)
        threading.Thread.join(self._thread)
        self._loop.close()

    def _start(self, coroutine: Coroutine[Any, Any, object]) -> None:
        if self._closing:
            return coroutine.close()
        task = self._loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            _log.error("shoal: a background task failed", exc_info=task.exception())
