"""The callee's side: runs a request's target, and answers."""

import functools
import logging
import pickle
import time
from collections import deque
from collections.abc import Callable, Coroutine
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from shoal._errors import Error
from shoal._torch.rpc import ASYNC_MARK, NativeFuture
from shoal.rpc import _context
from shoal.rpc._failure import Failure
from shoal.rpc._future import MakeError, Slot
from shoal.rpc._kinds import CALL, FAILURE, FETCH, REPLY
from shoal.rpc._loop import Loop
from shoal.rpc._pool import this_thread
from shoal.rpc._window import MAX_BYTES
from shoal.rpc._workers import Worker

if TYPE_CHECKING:
    from shoal.rpc._agent import Agent

_log = logging.getLogger("shoal")


class Request:
    __slots__ = ("caller", "context", "number", "port", "slot")

    def __init__(self, caller: Worker, number: int, port: int) -> None:
        self.caller = caller
        self.number = number  # 0 if nobody waits for an answer
        self.port = port
        self.slot: Slot | None = None  # for `remote`: where the result stays
        self.context: _context.CallContext | None = None


class Server:
    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        self._wire = agent.wire
        self._workers = agent.directory.by_serial
        self._confirmations: deque[Request] = deque()
        self.loop = Loop()
        agent.control.on_flush(self._send_confirmations)

    def handle(self, head: bytes, parts: list[Any]) -> None:
        """Any message that a pool has taken."""
        kind, serial, number, port, order, body, manifest, rider = pickle.loads(head)
        sender = self._workers[serial]
        if kind >= REPLY:
            self._agent.calls.on_reply(sender, kind, number, body, manifest, rider, parts)
            return
        request = Request(sender, number, port)
        attachments: Any = ()
        try:
            if order:
                request.slot = self._agent.references.create(sender, order)
            if manifest or rider:
                attachments, request.context = self._wire.open(sender, manifest, rider, parts)
            target = None if kind == FETCH else self._wire.load(sender, body, parts, attachments)
        except BaseException as error:
            self._raised(request, error)
            return
        if kind == CALL:
            self._run(request, *target)  # type: ignore[misc]
            return
        # A request for a value that does not exist yet waits without a thread.
        subject, pool = attachments[-1]._slot, self._agent.handlers
        if subject.ready or not subject.defer(
            functools.partial(pool.submit, functools.partial(self._use, request, subject, target))
        ):
            self._use(request, subject, target)

    def _use(self, request: Request, subject: Slot, target: Any) -> None:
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
        token = None if context is None else _context.current.set(context)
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
                _context.current.reset(token)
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
        failure = Failure.of(error, self._agent.me)
        error.__traceback__ = None  # whoever keeps the error, a future perhaps, must not keep the arguments
        if not self._agent.me.gone:
            _log.warning("A call from %s failed. %s", request.caller, failure.trace)
        self._answer(request, None, failure)

    def _answer(self, request: Request, value: object, error: MakeError | None = None) -> None:
        caller, context = request.caller, request.context
        if request.slot is not None:
            request.slot.fill(value, error)
            value = error = context = request.slot = request.context = None
            if not request.port:
                self._confirmations.append(request)
                self._agent.control.flush_soon()
                return
        if caller.gone or not request.number:
            return
        kind = REPLY
        if error:
            kind, context = FAILURE, None
            value = error if isinstance(error, Failure) else Failure.of(error(), self._agent.me)
        try:
            packed = self._wire.pack(caller, kind, value, context)
        except Exception as failure:
            if error:  # even the error is past the size limit
                failure = Error(f"The call failed, with an error that cannot be sent: {failure}")
            self._raised(request, failure)
            return
        if self._wire.send(caller, request.port, kind, request.number, 0, None, packed) > MAX_BYTES:
            self._let_replies_drain(caller)

    def _let_replies_drain(self, caller: Worker) -> None:
        """Small requests for large results must not pile up copies faster than the link takes them."""
        while this_thread.pool and not caller.gone and self._agent.engine.queued_bytes(caller.index) > MAX_BYTES:
            time.sleep(0.001)

    def _send_confirmations(self) -> None:
        batches: dict[Worker, list[int]] = {}
        while self._confirmations:
            request = self._confirmations.popleft()
            batches.setdefault(request.caller, []).append(request.number)
        for caller, numbers in batches.items():
            self._agent.control.send_list(caller, "confirm", numbers)
