"""The callee's side: runs a request's target, and answers."""

import functools
import logging
import time
from collections import deque
from collections.abc import Callable, Coroutine
from types import CoroutineType
from typing import Any

import msgspec

from shoal._core.engine import Engine
from shoal._errors import Error
from shoal._torch.rpc import ASYNC_MARK, NativeFuture
from shoal.rpc import _call_context
from shoal.rpc._control import Control
from shoal.rpc._failure import Failure, MakeError
from shoal.rpc._future import Slot
from shoal.rpc._loop import Loop
from shoal.rpc._messages import RemoteDone
from shoal.rpc._pool import Pool, this_thread
from shoal.rpc._references import References
from shoal.rpc._window import MAX_BYTES
from shoal.rpc._wire import CALL, FAILURE, REPLY, Header, Wire, read_header
from shoal.rpc._workers import Directory, Worker

_log = logging.getLogger("shoal")


class Request(msgspec.Struct):
    caller: Worker
    number: int  # this and `port` are as in the `Header`
    port: int
    slot: Slot | None = None  # for `remote`: where the result stays
    context: _call_context.CallContext | None = None


class Server:
    def __init__(
        self,
        engine: Engine,
        me: Worker,
        directory: Directory,
        control: Control,
        wire: Wire,
        references: References,
        handlers: Pool,
        on_reply: Callable[[Worker, Header, list[Any]], None],
    ) -> None:
        self._engine, self._me, self._workers, self._control = engine, me, directory.by_serial, control
        self._wire, self._references, self._handlers, self._on_reply = wire, references, handlers, on_reply
        self._remote_done: deque[Request] = deque()
        self.loop = Loop()
        control.flushers.append(self._send_remote_done)

    def handle(self, head: bytes, parts: list[Any]) -> None:
        """Handles any message that either pool has taken."""
        header = read_header(head)
        sender = self._workers[header.sender]
        if header.kind >= REPLY:
            self._on_reply(sender, header, parts)
            return
        request = Request(sender, header.number, header.reply_port)
        try:
            if header.new_rref is not None:
                request.slot = self._references.create(sender, header.new_rref)
            target, attachments, request.context = self._wire.unpack(sender, header, parts)
        except BaseException as error:
            self._raised(request, error)
            return
        if header.kind == CALL:
            self._run(request, *target)
            return
        # A request for a value that does not exist yet waits without a thread.
        subject = attachments[-1]._slot
        if subject.ready or not subject.defer(
            functools.partial(self._handlers.submit, functools.partial(self._fetch_or_call, request, subject, target))
        ):
            self._fetch_or_call(request, subject, target)

    def _fetch_or_call(self, request: Request, subject: Slot, target: Any) -> None:
        if subject.error:
            self._answer(request, None, subject.error)
        elif target is None:
            self._answer(request, subject.value)
        else:
            name, args, kwargs = target
            try:
                method = getattr(subject.value, name)
            except Exception as error:
                self._raised(request, error)
            else:
                self._run(request, method, args, kwargs)

    def _run(self, request: Request, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        context = request.context
        token = None if context is None else _call_context.current.set(context)
        try:
            if context is not None:
                result = context.serve(function, args, kwargs or {})
            else:
                result = function(*args, **kwargs) if kwargs else function(*args)
            if type(result) is CoroutineType:
                self.loop.run(self._finish_coroutine(request, result))
                return
            if hasattr(function, ASYNC_MARK):
                if not isinstance(result, NativeFuture):
                    raise Error(
                        "Functions decorated with @rpc.async_function must return a torch.futures.Future "
                        f"object, and this `async_execution` function returned a {type(result).__name__}."
                    )
                result.add_done_callback(functools.partial(self._finish_future, request))
                return
        except BaseException as error:
            self._raised(request, error)
            return
        finally:
            if token:
                _call_context.current.reset(token)
        self._answer(request, result)

    async def _finish_coroutine(self, request: Request, coroutine: Coroutine[Any, Any, Any]) -> None:
        try:
            result = await coroutine
        except BaseException as error:
            self._raised(request, error)
        else:
            self._answer(request, result)

    def _finish_future(self, request: Request, future: Any) -> None:
        try:
            result = future.wait()
        except BaseException as error:
            self._raised(request, error)
        else:
            self._answer(request, result)

    def _raised(self, request: Request, error: BaseException) -> None:
        failure = Failure.of(error, self._me)
        error.__traceback__ = None  # whoever keeps the error, a future perhaps, must not keep the arguments
        if not self._me.gone:
            _log.warning("A call from %s failed. %s", request.caller, failure.trace)
        self._answer(request, None, failure)

    def _answer(self, request: Request, value: object, error: MakeError | None = None) -> None:
        caller, context = request.caller, request.context
        if request.slot is not None:
            request.slot.fill(value, error)
            value = error = context = request.slot = request.context = None
            if not request.port:
                self._remote_done.append(request)
                self._control.flush_soon()
                return
        if caller.gone or not request.number:
            return
        kind = REPLY
        if error:
            kind, context = FAILURE, None
            value = error if isinstance(error, Failure) else Failure.of(error(), self._me)
        try:
            packed = self._wire.pack(caller, kind, value, context)
        except Exception as failure:
            if error:  # even the error is past the size limit
                failure = Error(f"The call failed, with an error that cannot be sent: {failure}")
            self._raised(request, failure)
            return
        queued = self._wire.send(caller, request.port, packed, request.number)
        # Small requests for large results must not pile up copies faster than the link takes them.
        while queued > MAX_BYTES and this_thread.pool and not caller.gone:
            time.sleep(0.001)
            queued = self._engine.queued_bytes(caller.index)

    def _send_remote_done(self) -> None:
        batches: dict[Worker, list[int]] = {}
        while self._remote_done:
            request = self._remote_done.popleft()
            batches.setdefault(request.caller, []).append(request.number)
        for caller, numbers in batches.items():
            self._control.send_batches(caller, RemoteDone, numbers)
