"""A worker's RPC, from start to stop: its parts, and what they do when another worker goes."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from shoal._diagnosis.monitor import Monitor
from shoal._mesh.node import Node
from shoal.rpc import _context, _state
from shoal.rpc._calls import Calls
from shoal.rpc._control import Control
from shoal.rpc._gather import Gatherings
from shoal.rpc._leaving import Leaving
from shoal.rpc._pool import Pool, lock_timeout, waiting
from shoal.rpc._references import References
from shoal.rpc._serving import Server
from shoal.rpc._wire import Wire
from shoal.rpc._workers import Directory, Profile, Worker, WorkerInfo
from shoal.rpc.options import TensorPipeRpcBackendOptions

_log = logging.getLogger("shoal")

_GRACE_S = 2.0  # how long a stop waits for handlers whose results nobody can receive any more


class Agent:
    def __init__(
        self, node: Node, serial: int, profile: Profile, options: TensorPipeRpcBackendOptions, fixed: bool
    ) -> None:
        self.node = node
        self.engine = node.engine
        self.is_static_group = fixed
        self.options = options
        self.me = me = Worker(serial, profile, node.peers[0], profile)
        self.directory = Directory()
        self.directory.add(me)
        self.directory.list_publicly(me)
        self.before_stop: Callable[[], None] | None = None
        self._changed = threading.Condition()
        self._stopping = threading.Lock()

        self.control = Control(self.engine, me, self.directory)
        self.references = References(self)
        self.wire = Wire(self)
        self.calls = Calls(self, options.rpc_timeout)
        self.server = Server(self)
        self.gatherings = Gatherings(self)
        self.leaving = Leaving(self)
        # Replies and their callbacks have a pool of their own, so they never wait behind requests.
        size, handle = options.num_worker_threads, self.server.handle
        self.handlers = Pool("shoal-rpc-handler", size, self.engine, me.request_port, handle)
        self.callbacks = Pool("shoal-rpc-callback", size, self.engine, me.reply_port, handle)
        self.control.on("goodbye", self.lose)
        self.control.on("departure", self._check_peers)
        self._unsubscribe = node.on_departure(lambda peer: self.control.send(me, "departure"))

    def add(self, serial: int, profile: Profile, peer: Any) -> Worker:
        worker = Worker(serial, profile, peer, self.me.profile)
        self.directory.add(worker)
        self.node.connect(peer)  # at once, or its death would go unseen
        self.references.meet(worker)
        if peer.departure:
            self.control.send(self.me, "departure")
        return worker

    def remember(self, serial: int, profile: Profile, cause: str) -> None:
        """Adds a worker that went before this one came, and that old RRefs may still name."""
        worker = Worker(serial, profile, self.me.peer, self.me.profile)
        worker.gone = cause
        self.directory.add(worker)
        self.references.lose(worker, cause)

    def start(self) -> None:
        _state.agent = self
        Monitor.of(self.node)  # answers `shoal status` and `shoal trace`
        self.node.reporters["rpc"] = self.calls.report
        self.control.start()
        self.callbacks.start()
        self.handlers.start()

    def lose(self, worker: Worker, cause: str, job_ended: bool = False) -> None:
        """Runs on the control thread. When the whole job ends, nobody needs its references sorted out."""
        if worker.gone:
            return
        if not job_ended:
            if not worker.peer.departure:  # it may live, and must not wait for answers that will not come
                self.control.send(worker, "goodbye", "has lost touch with this worker")
            self.references.lose(worker, cause[:200])
        worker.gone = cause
        self.calls.lose(worker)
        for callback in _context.on_worker_gone:
            self.callbacks.submit(callback)
        self.notify()

    def wait_until(self, condition: Callable[[], object], timeout: float) -> bool:
        """For a condition that changes only with a `notify` or a worker's going."""
        with waiting, self._changed:
            return bool(self._changed.wait_for(condition, lock_timeout(timeout)))

    def notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def stop(self, cause: str, job_ended: bool = False) -> None:
        """Tells the others why, fails this worker's calls, and ends its threads."""
        if not self._stopping.acquire(blocking=False):
            return
        try:
            if self.before_stop:
                self.before_stop()
            self._unsubscribe()
            self.control.close()
            self.calls.close()
            for worker in self.directory.present():
                self.control.send(worker, "goodbye", cause, job_ended)
                worker.gone = cause
                self.calls.lose(worker)
            self.notify()
            self.references.close()
            self._end_threads()
        finally:
            _state.agent = None
            self.node.reporters.pop("rpc", None)
            self.node.release()
        for callback in _context.on_shutdown:
            callback()

    def get_worker_info(self, worker: str | int | None = None) -> WorkerInfo:
        return (self.me if worker is None else self.directory.find(worker)).info

    def get_worker_infos(self) -> list[WorkerInfo]:
        return [worker.info for worker in self.directory.listed() if not worker.gone and not worker.leaving]

    def get_debug_info(self) -> dict[str, str]:
        return {
            "agent.thread_pool_size": str(self.handlers.size),
            "agent.client_active_calls": str(len(self.calls.pending)),
            "agent.server_active_calls": str(len(self.handlers.working_for())),
        }

    def _check_peers(self, _: Worker) -> None:
        for worker in self.directory.present():
            if departure := worker.peer.departure:
                self.lose(worker, departure.describe())

    def _end_threads(self) -> None:
        self.handlers.close()
        self.callbacks.close()
        deadline = time.monotonic() + _GRACE_S
        left = self.callbacks.join(deadline) + self.handlers.join(deadline) + self.server.loop.close(deadline)
        if left:
            _log.warning("RPC has stopped on %s, and %d of its threads still run your code.", self.me, left)
