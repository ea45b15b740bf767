"""The caller's side: sends requests, and matches replies, timeouts and deaths to them."""

import functools
import itertools
import math
import numbers
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from shoal._core.engine import Engine, call_site
from shoal._diagnosis.reports import RpcRecord, RpcReport
from shoal._diagnosis.totals import RpcTotals, Tally
from shoal._errors import Error, Timeout
from shoal.rpc import _call_context
from shoal.rpc._control import Control
from shoal.rpc._failure import MakeError, copier
from shoal.rpc._future import Future, Slot
from shoal.rpc._messages import RemoteDone
from shoal.rpc._pool import Pool, this_thread
from shoal.rpc._references import References
from shoal.rpc._wire import CALL, FAILURE, Header, Packed, Wire, read_header
from shoal.rpc._workers import Worker
from shoal.rpc.constants import UNSET_RPC_TIMEOUT

_RECENT_CALLS = 1024
_STALL_S = 1.0  # how long a window may stay full before the callee is probed
_PROMPT_S = 1.0  # a `remote` with a shorter timeout gets a reply of its own, in place of a batched `RemoteDone`
_SWEEP_S = 0.25  # how often to look for replies that came after their `rpc_sync` gave up


class PendingRpc(msgspec.Struct):
    worker: Worker
    name: str
    timeout: float
    port: int  # where the reply goes; 0 for a batched `RemoteDone`
    result: Future[Any] | Slot | None  # None if a thread waits on the port
    site: str = msgspec.field(default_factory=call_site)
    start_ns: int = msgspec.field(default_factory=time.time_ns)
    deadline: float = math.inf
    error: MakeError | None = None


class Client:
    def __init__(
        self,
        engine: Engine,
        me: Worker,
        control: Control,
        wire: Wire,
        refs: References,
        pool: Pool,
        tally: Tally,
        timeout: float,
    ) -> None:
        self._engine, self._me, self._control = engine, me, control
        self._wire, self._references, self._callbacks = wire, refs, pool
        self._totals = tally.rpcs
        self.timeout = timeout
        self.pending: dict[int, PendingRpc] = {}
        self.last_number = 0
        self._numbers = itertools.count(1)
        self._recent: deque[RpcRecord] = deque(maxlen=_RECENT_CALLS)
        self._new_ports = itertools.count(me.control_port + 1)
        self._free_ports: list[int] = []
        self._abandoned: dict[int, Worker] = {}  # ports on which a reply may still come, after a timeout or Ctrl-C
        self._probed: set[Worker] = set()
        self._closed = False
        control.on(RemoteDone, self._on_remote_done)
        control.timers.append(self._expire)

    def sync(self, worker: Worker, kind: int, name: str, value: object, timeout: float, subject: Any = None) -> Any:
        """Waits for the reply on a port of its own, so that no other thread is woken."""
        timeout = self.limit(timeout)
        if worker.leaving and not this_thread.serves:
            raise worker.lost(f"{name} was not sent")
        packed = self._wire.pack(worker, kind, value, _call_context.current.get(), subject)
        try:
            port = self._free_ports.pop()
        except IndexError:
            port = next(self._new_ports)
        call = PendingRpc(worker, name, timeout, port, None)
        number = self.last_number = next(self._numbers)
        self.pending[number] = call
        pool, message = this_thread.pool, None
        try:
            if worker.gone:
                raise self._lost(call)()
            self._wire.send(worker, worker.request_port, packed, number, port)
            # The bookkeeping comes now, while the callee works.
            totals, record = self._count(call, packed), RpcRecord(name, worker.name, call.site, call.start_ns, None)
            del packed
            if pool:
                pool.begin_wait()
            try:
                # An empty message says that a call has failed, which may be the port's previous one.
                while (message := self._engine.receive_message(port, timeout)) and not message[1]:
                    if call.error:
                        raise call.error()
            finally:
                record.end_ns = end_ns = time.time_ns()
                totals.waiting_s += (end_ns - call.start_ns) / 1e9
                self._recent.append(record)
                if pool:
                    pool.end_wait()
        finally:
            del self.pending[number]
            if message and message[1]:
                self._free_ports.append(port)
            elif not self._closed:
                self._abandoned[port] = worker
                self._control.set_alarm(time.monotonic() + _SWEEP_S)
        if message is None:
            raise (call.error or self._timed_out(call))()
        header = read_header(message[1])
        size = len(header.body or b"") + (sum(map(len, message[2])) if message[2] else 0)
        totals.bytes += size
        reply = self._wire.unpack(worker, header, message[2])[0]
        if header.kind == FAILURE:
            raise reply()
        return reply

    def start(self, worker: Worker, kind: int, name: str, value: object, timeout: float, subject: Any = None) -> Any:
        """Returns a future of the result."""
        future: Future[Any] = Future()
        call = PendingRpc(worker, name, self.limit(timeout), self._me.reply_port, future)
        if (worker.window.full or worker.leaving) and (error := self._wait_for_room(call)):
            future.fill(None, error)
        else:
            packed = self._wire.pack(worker, kind, value, _call_context.current.get(), subject)
            self._send(call, worker.request_port, packed)
        return future

    def remote(self, worker: Worker, kind: int, name: str, value: object, timeout: float, subject: Any = None) -> Any:
        """Returns an RRef to the result, which stays on the worker."""
        timeout, creation = self.limit(timeout), Slot()
        call = PendingRpc(worker, name, timeout, self._me.reply_port if timeout < _PROMPT_S else 0, creation)
        if (worker.window.full or worker.leaving) and (error := self._wait_for_room(call)):
            raise error()
        header, _ = packed = self._wire.pack(worker, kind, value, _call_context.current.get(), subject)
        rref, header.new_rref = self._references.new_remote(worker)
        rref._creation = creation
        self._send(call, worker.request_port, packed)
        return rref

    def call_internal(self, worker: Worker, name: str, function: Any, args: Any, timeout: float) -> Future[Any]:
        """Skips backpressure, and runs in the callee's callback pool, so it waits behind no request."""
        future: Future[Any] = Future()
        call = PendingRpc(worker, name, self.limit(timeout), self._me.reply_port, future)
        self._send(call, worker.reply_port, self._wire.pack(worker, CALL, (function, args, None), None))
        return future

    def call_one_way(self, workers: Iterable[Worker], function: Callable[..., object], args: tuple[Any, ...]) -> None:
        """An internal call with plain arguments, no reply and no record. The callee logs its errors."""
        packed = self._wire.pack_plain(function, args)
        for worker in workers:
            if not worker.gone:
                self.last_number = next(self._numbers)
                self._wire.send(worker, worker.reply_port, packed)

    def on_reply(self, worker: Worker, header: Header, parts: list[Any]) -> None:
        worker.window.remove(header.number)
        call = self._end(header.number)
        if call is None:
            self._wire.discard(worker, header)
            return
        assert call.result is not None
        size = len(header.body or b"") + (sum(map(len, parts)) if parts else 0)
        self._totals[call.site, call.name].bytes += size
        try:
            value, error = self._wire.unpack(worker, header, parts)[0], None
        except Exception as failure:
            value, error = None, copier(failure)
        if header.kind == FAILURE and not error:
            value, error = None, value
        call.result.fill(value, error)

    def lose(self, worker: Worker) -> None:
        """Fails the worker's calls, each through its port, so that a reply that has already arrived wins."""
        worker.window.clear()
        for number, call in self.pending.copy().items():
            if call.worker is worker:
                call.error = self._lost(call)
                if call.result is None:
                    self._engine.send_message(0, call.port, b"")
                else:
                    self._callbacks.submit(functools.partial(self._fail, number, call.error))

    def close(self) -> None:
        self._closed = True
        for port in [*self._free_ports, *self._abandoned.copy()]:
            self._engine.close_port(port)

    def report(self) -> RpcReport:
        pending = [RpcRecord(c.name, c.worker.name, c.site, c.start_ns, None) for c in self.pending.copy().values()]
        return RpcReport(self._me.name, pending, list(self._recent.copy()))

    def limit(self, timeout: float) -> float:
        """The seconds that a `timeout` argument stands for."""
        if timeout == UNSET_RPC_TIMEOUT:
            return self.timeout or math.inf
        if not isinstance(timeout, numbers.Real):
            raise TypeError(f"timeout must be a number of seconds, not {timeout!r}.")
        if not float(timeout) >= 0:
            raise ValueError(f"timeout must be a positive number of seconds, or 0 for no limit, not {timeout}.")
        return float(timeout) or math.inf

    def _send(self, call: PendingRpc, port: int, packed: Packed) -> None:
        worker, (header, packer) = call.worker, packed
        number = self.last_number = next(self._numbers)
        call.deadline = time.monotonic() + call.timeout
        self.pending[number] = call
        if worker.gone:  # checked only now, so that either this or `lose` sees the call
            self._fail(number, self._lost(call))
            return
        worker.window.add(number, packer.size + len(header.body or b""))
        try:
            self._wire.send(worker, port, packed, number, call.port)
        except Exception:
            worker.window.remove(number)
            self._end(number)
            raise
        if call.deadline < self._control.alarm:
            self._control.set_alarm(call.deadline)
        totals = self._count(call, packed)
        if type(call.result) is Future:
            call.result._totals = totals

    def _count(self, call: PendingRpc, packed: Packed) -> RpcTotals:
        totals = self._totals[call.site, call.name]
        size = packed[1].size + len(packed[0].body or b"")
        totals.calls += 1
        totals.bytes += size
        return totals

    def _wait_for_room(self, call: PendingRpc) -> MakeError | None:
        """Waits for room in the callee's window. Handlers never wait: their calls may be what makes room."""
        if this_thread.serves:
            return None
        worker, deadline = call.worker, time.monotonic() + call.timeout
        while not worker.gone and not worker.leaving:
            left = deadline - time.monotonic()
            if worker.window.wait(min(_STALL_S, left)):
                return None
            if left <= _STALL_S:
                return self._timed_out(call, f"was never sent: {len(worker.window)} earlier calls wait there")
            self._probe(worker)
        return self._lost(call)

    def _probe(self, worker: Worker) -> None:
        """Empties the window once the callee has started every call in it, as they may be waiting for later ones."""
        if worker in self._probed or self._engine.queued_bytes(worker.index):
            return
        self._probed.add(worker)

        def reopen(_: object) -> None:
            self._probed.discard(worker)
            worker.window.clear()

        answer: Future[Any] = Future()
        answer.add_done_callback(reopen)
        call = PendingRpc(worker, "backpressure", math.inf, self._me.reply_port, answer)
        self._send(call, worker.request_port, self._wire.pack_plain(int, ()))

    def _end(self, number: int) -> PendingRpc | None:
        """Returns the call to only one thread, which must complete it."""
        call = self.pending.pop(number, None)
        if call:
            self._recent.append(RpcRecord(call.name, call.worker.name, call.site, call.start_ns, time.time_ns()))
        return call

    def _fail(self, number: int, error: MakeError) -> None:
        if (call := self._end(number)) and call.result is not None:
            call.result.fill(None, error)

    def _on_remote_done(self, worker: Worker, message: RemoteDone) -> None:
        for number in message.numbers:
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
                self._callbacks.submit(functools.partial(call.result.fill, None, self._timed_out(call)))
        for port, worker in self._abandoned.copy().items():
            message = self._engine.receive_message(port, 0)
            if message and message[1]:
                self._wire.discard(worker, read_header(message[1]))
                self._free_ports.append(port)
                del self._abandoned[port]
            elif worker.gone:
                self._engine.close_port(port)
                del self._abandoned[port]
            else:
                alarm = min(alarm, now + _SWEEP_S)
        return alarm

    def _timed_out(self, call: PendingRpc, fate: str = "has not returned, and may still be running") -> MakeError:
        message = (
            f"RPC ran for more than {call.timeout:g} s: {call.name} on {call.worker}, called at {call.site}, "
            f"{fate}. Pass a longer `timeout`, or 0 for no limit."
        )
        return functools.partial(Timeout, message, [call.worker.info.id])

    def _lost(self, call: PendingRpc) -> MakeError:
        consequence = f"{call.name}, called at {call.site}, has no result"
        if self._closed:
            return functools.partial(Error, f"RPC was shut down on {self._me}, so {consequence}.")
        return functools.partial(call.worker.lost, consequence)
