"""The caller's side: sends requests, and matches replies, timeouts and deaths to them."""

import functools
import itertools
import math
import numbers
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from shoal._core.engine import call_site
from shoal._errors import Error, Timeout
from shoal.rpc import _context
from shoal.rpc._failure import copier
from shoal.rpc._future import Future, MakeError, Slot
from shoal.rpc._kinds import CALL, FAILURE
from shoal.rpc._pool import this_thread
from shoal.rpc._references import Order
from shoal.rpc._rref import RRef
from shoal.rpc._wire import Packed
from shoal.rpc._workers import Worker
from shoal.rpc.constants import UNSET_RPC_TIMEOUT

if TYPE_CHECKING:
    from shoal.rpc._agent import Agent

_RECENT_CALLS = 1024
_STALL_S = 1.0  # how long a full window may stand before the callee is asked whether it has a backlog
_PROMPT_S = 1.0  # a `remote` with a shorter timeout cannot wait for a batch of confirmations
_SWEEP_S = 0.25  # how often to look for replies that came after their `rpc_sync` gave up


class Call:
    __slots__ = ("deadline", "error", "name", "port", "result", "site", "start_ns", "timeout", "worker")

    def __init__(self, worker: Worker, name: str, timeout: float, port: int, result: Any) -> None:
        self.worker = worker
        self.name = name
        self.timeout = timeout
        self.port = port  # where the reply goes; 0 for a batched confirmation
        self.result: Future[Any] | Slot | None = result  # None if a thread waits on the port
        self.site = call_site()
        self.start_ns = time.time_ns()
        self.deadline = math.inf
        self.error: MakeError | None = None


class Calls:
    def __init__(self, agent: "Agent", timeout: float) -> None:
        self._agent = agent
        self._engine = agent.engine
        self._wire = agent.wire
        self.timeout = timeout
        self.pending: dict[int, Call] = {}
        self.last_number = 0
        self._numbers = itertools.count(1)
        self._recent: deque[tuple[str, str, str, int, int]] = deque(maxlen=_RECENT_CALLS)
        self._new_ports = itertools.count(agent.me.control_port + 1)
        self._free_ports: list[int] = []
        self._abandoned: dict[int, Worker] = {}
        self._probed: set[Worker] = set()
        self._closed = False
        agent.control.on("confirm", self._confirm)
        agent.control.on_alarm(self._expire)

    def call(self, worker: Worker, kind: int, name: str, value: object, timeout: float, subject: Any = None) -> Any:
        """Waits for the reply on a port of its own, so that no other thread is woken."""
        timeout = self.limit(timeout)
        if worker.leaving and not this_thread.serves:
            raise worker.lost(f"{name} was not sent")
        packed = self._wire.pack(worker, kind, value, _context.current.get(), subject)
        try:
            port = self._free_ports.pop()
        except IndexError:
            port = next(self._new_ports)
        call = Call(worker, name, timeout, port, None)
        number = self.last_number = next(self._numbers)
        self.pending[number] = call
        pool, message = this_thread.pool, None
        try:
            if worker.gone:
                raise self._loss(call)()
            self._wire.send(worker, worker.request_port, kind, number, port, None, packed)
            del packed
            if pool:
                pool.step_aside()
            try:
                # An empty message says that a call has failed, which may be the port's previous one.
                while (message := self._engine.receive_message(port, timeout)) and not message[1]:
                    if call.error:
                        raise call.error()
            finally:
                if pool:
                    pool.step_back()
        finally:
            self._end(number)
            if message and message[1]:
                self._free_ports.append(port)
            elif not self._closed:
                self._abandoned[port] = worker
                self._agent.control.set_alarm(time.monotonic() + _SWEEP_S)
        if message is None:
            raise (call.error or self._timeout(call))()
        kind, _, _, _, _, body, manifest, rider = pickle.loads(message[1])
        reply = self._read(worker, body, manifest, rider, message[2])
        if kind == FAILURE:
            raise reply()
        return reply

    def start(
        self,
        worker: Worker,
        kind: int,
        name: str,
        value: object,
        timeout: float,
        subject: Any = None,
        *,
        internal: bool = False,
    ) -> Future[Any]:
        """An `internal` call is never held back, and does not wait behind the callee's requests."""
        future: Future[Any] = Future()
        call = Call(worker, name, self.limit(timeout), self._agent.me.reply_port, future)
        if internal:
            self._send(call, worker.reply_port, kind, None, self._wire.pack(worker, kind, value, None))
        elif (worker.window.full or worker.leaving) and (error := self._hold_back(call)):
            future.fill(None, error)
        else:
            packed = self._wire.pack(worker, kind, value, _context.current.get(), subject)
            self._send(call, worker.request_port, kind, None, packed)
        return future

    def order(
        self, worker: Worker, kind: int, name: str, value: object, timeout: float, subject: Any = None
    ) -> RRef[Any]:
        """Has the worker keep the result."""
        timeout, creation = self.limit(timeout), Slot()
        call = Call(worker, name, timeout, self._agent.me.reply_port if timeout < _PROMPT_S else 0, creation)
        if (worker.window.full or worker.leaving) and (error := self._hold_back(call)):
            raise error()
        packed = self._wire.pack(worker, kind, value, _context.current.get(), subject)
        rref, order = self._agent.references.order(worker)
        rref._creation = creation
        self._send(call, worker.request_port, kind, order, packed)
        return rref

    def tell(self, workers: Iterable[Worker], function: Callable[..., object], args: tuple[Any, ...]) -> None:
        """An internal call with plain arguments, no reply and no record. Its errors are logged by the callee."""
        packed = self._wire.pack_plain((function, args, None))
        for worker in workers:
            if not worker.gone:
                self.last_number = next(self._numbers)
                self._wire.send(worker, worker.reply_port, CALL, 0, 0, None, packed)

    def on_reply(
        self, worker: Worker, kind: int, number: int, body: Any, manifest: Any, rider: Any, parts: list[Any]
    ) -> None:
        worker.window.remove(number)
        call = self._end(number)
        if call is None:
            self._wire.discard(worker, manifest)
            return
        assert call.result is not None
        try:
            value, error = self._read(worker, body, manifest, rider, parts), None
        except Exception as failure:
            value, error = None, copier(failure)
        if kind == FAILURE and not error:
            value, error = None, value
        call.result.fill(value, error)

    def lose(self, worker: Worker) -> None:
        """Fails the worker's calls, each by way of its port, so that a reply that is already there wins."""
        worker.window.clear()
        for number, call in self.pending.copy().items():
            if call.worker is worker:
                call.error = self._loss(call)
                if call.result is None:
                    self._engine.send_message(0, call.port, b"")
                else:
                    self._agent.callbacks.submit(functools.partial(self._fail, number, call.error))

    def close(self) -> None:
        self._closed = True
        for port in [*self._free_ports, *self._abandoned.copy()]:
            self._engine.close_port(port)

    def report(self) -> dict[str, Any]:
        keys = ("name", "peer", "site", "start_ns", "end_ns")
        pending = [(c.name, c.worker.name, c.site, c.start_ns, None) for c in self.pending.copy().values()]
        return {
            "name": self._agent.me.name,
            "pending": [dict(zip(keys, call, strict=True)) for call in pending],
            "recent": [dict(zip(keys, call, strict=True)) for call in self._recent.copy()],
        }

    def limit(self, timeout: float) -> float:
        """The seconds that a `timeout` argument stands for."""
        if timeout == UNSET_RPC_TIMEOUT:
            return self.timeout or math.inf
        if not isinstance(timeout, numbers.Real):
            raise TypeError(f"timeout must be a number of seconds, not {timeout!r}.")
        if not float(timeout) >= 0:
            raise ValueError(f"timeout must be a positive number of seconds, or 0 for no limit, not {timeout}.")
        return float(timeout) or math.inf

    def _send(self, call: Call, port: int, kind: int, order: Order | None, packed: Packed) -> None:
        worker, control = call.worker, self._agent.control
        number = self.last_number = next(self._numbers)
        call.deadline = time.monotonic() + call.timeout
        self.pending[number] = call
        if worker.gone:  # checked only now, so that either this or `lose` sees the call
            self._fail(number, self._loss(call))
            return
        body, _, _, packer = packed
        worker.window.add(number, packer.size + len(body or b""))
        try:
            self._wire.send(worker, port, kind, number, call.port, order, packed)
        except Exception:
            worker.window.remove(number)
            self._end(number)
            raise
        if call.deadline < control.alarm:
            control.set_alarm(call.deadline)

    def _hold_back(self, call: Call) -> MakeError | None:
        """Waits for room in the callee's window. Handlers do not: others' room may depend on their calls."""
        if this_thread.serves:
            return None
        worker, deadline = call.worker, time.monotonic() + call.timeout
        while not worker.gone and not worker.leaving:
            left = deadline - time.monotonic()
            if worker.window.wait(min(_STALL_S, left)):
                return None
            if left <= _STALL_S:
                return self._timeout(call, f"was never sent: {len(worker.window)} earlier calls wait there")
            self._probe(worker)
        return self._loss(call)

    def _probe(self, worker: Worker) -> None:
        """Opens the window once the callee has started every call in it: they may be waiting for more."""
        if worker in self._probed or self._engine.queued_bytes(worker.index):
            return
        self._probed.add(worker)

        def reopen(_: object) -> None:
            self._probed.discard(worker)
            worker.window.clear()

        answer: Future[Any] = Future()
        answer.add_done_callback(reopen)
        call = Call(worker, "backpressure", math.inf, self._agent.me.reply_port, answer)
        self._send(call, worker.request_port, CALL, None, self._wire.pack_plain((int, (), None)))

    def _read(self, worker: Worker, body: Any, manifest: Any, rider: Any, parts: list[Any]) -> Any:
        attachments = self._wire.open(worker, manifest, rider, parts)[0] if manifest or rider else ()
        return self._wire.load(worker, body, parts, attachments)

    def _end(self, number: int) -> Call | None:
        """The call, for the one thread that gets to complete it."""
        call = self.pending.pop(number, None)
        if call:
            self._recent.append((call.name, call.worker.name, call.site, call.start_ns, time.time_ns()))
        return call

    def _fail(self, number: int, error: MakeError) -> None:
        if (call := self._end(number)) and call.result is not None:
            call.result.fill(None, error)

    def _confirm(self, worker: Worker, confirmed: Iterable[int]) -> None:
        for number in confirmed:
            worker.window.remove(number)
            if (call := self._end(number)) and call.result is not None:
                call.result.fill(None)

    def _expire(self, now: float) -> float:
        """Fails the calls whose time is up, and returns when to look again."""
        alarm = math.inf
        for number, call in self.pending.copy().items():
            if call.deadline > now:
                alarm = min(alarm, call.deadline)
            elif self._end(number) and call.result is not None:
                self._agent.callbacks.submit(functools.partial(call.result.fill, None, self._timeout(call)))
        for port, worker in self._abandoned.copy().items():
            message = self._engine.receive_message(port, 0)
            if message and message[1]:
                *_, manifest, _ = pickle.loads(message[1])
                self._wire.discard(worker, manifest)
                self._free_ports.append(port)
                del self._abandoned[port]
            elif worker.gone:
                self._engine.close_port(port)
                del self._abandoned[port]
            else:
                alarm = min(alarm, now + _SWEEP_S)
        return alarm

    def _timeout(self, call: Call, fate: str = "has not returned, and may still be running") -> MakeError:
        message = (
            f"RPC ran for more than {call.timeout:g} s: {call.name} on {call.worker}, called at {call.site}, "
            f"{fate}. Pass a longer `timeout`, or 0 for no limit."
        )
        return functools.partial(Timeout, message, [call.worker.info.id])

    def _loss(self, call: Call) -> MakeError:
        consequence = f"{call.name}, called at {call.site}, has no result"
        if self._closed:
            return functools.partial(Error, f"RPC was shut down on {self._agent.me}, so {consequence}.")
        return functools.partial(call.worker.lost, consequence)
