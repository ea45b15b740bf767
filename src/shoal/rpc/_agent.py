"""A worker's RPC from start to stop: builds its parts, and tells them when another worker is gone."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from shoal._diagnosis.monitor import Monitor
from shoal._errors import Error
from shoal._lifecycle import forks
from shoal._mesh.node import Node
from shoal.rpc import _call_context
from shoal.rpc._client import Client
from shoal.rpc._config import WorkerConfig
from shoal.rpc._control import Control
from shoal.rpc._messages import Goodbye
from shoal.rpc._pool import Pool
from shoal.rpc._references import Reference, References
from shoal.rpc._server import Server
from shoal.rpc._shutdown import GracefulShutdown
from shoal.rpc._wire import Wire
from shoal.rpc._workers import Directory, Worker, WorkerInfo

_log = logging.getLogger("shoal")

_GRACE_S = 2.0  # how long `stop` waits for handlers that are still running


class Agent:
    def __init__(
        self, node: Node, me: Worker, threads: int, timeout: float, rref_class: type[Reference], *, static: bool
    ) -> None:
        self.node = node
        self.engine = engine = node.engine
        self.me = me
        self.is_static_group = static
        self.before_stop: Callable[[], None] | None = None
        self._stopping = threading.Lock()

        self.directory = directory = Directory(me)
        self.control = control = Control(engine, me, directory)
        self.handlers = Pool("shoal-rpc-handler", threads, engine, me.request_port)
        # Replies and their callbacks have a pool of their own, so they never wait behind requests.
        self.callbacks = Pool("shoal-rpc-callback", threads, engine, me.reply_port)
        self.references = references = References(me, directory, control, self.callbacks, rref_class, self.lose)
        wire = Wire(engine, me, references)
        tally = Monitor.of(node).reporter.tally
        self.client = Client(engine, me, control, wire, references, self.callbacks, tally, timeout)
        self.server = Server(engine, me, directory, control, wire, references, self.handlers, self.client.on_reply)
        self.shutdown = GracefulShutdown(me, directory, control, self.client, self.handlers, self.callbacks)
        control.on(Goodbye, lambda sender, goodbye: self.lose(sender, goodbye.cause, goodbye.job_ended))
        self._unsubscribe = node.on_departure(lambda peer: control.submit(self._check_peers))

    def add(self, serial: int, config: WorkerConfig, peer: Any) -> Worker:
        worker = self.directory.by_serial[serial] = Worker(serial, config, peer, self.me.config)
        self.node.connect(peer)  # at once, or its death would go unseen
        self.references.add_worker(worker)
        if peer.departure:
            self.control.submit(self._check_peers)
        return worker

    def add_departed(self, serial: int, config: WorkerConfig, cause: str) -> None:
        """Adds a worker that left before this one joined. Old RRefs may still name it."""
        worker = self.directory.by_serial[serial] = Worker(serial, config, self.me.peer, self.me.config, cause)
        self.references.lose(worker, cause)

    def start(self) -> None:
        global current
        current = self
        Monitor.of(self.node).reporter.rpc = self.client.report  # for `shoal status` and `shoal trace`
        Monitor.of(self.node).reporter.start_clock()
        self.control.start()
        self.callbacks.start(self.server.handle)
        self.handlers.start(self.server.handle)

    def lose(self, worker: Worker, cause: str, job_ended: bool = False) -> None:
        """Runs on the control thread. When the whole job has ended, reference counts need no repair."""
        if worker.gone:
            return
        if not job_ended:
            if not worker.peer.departure:  # it may be alive, and must not wait for replies that will not come
                self.control.send(worker, Goodbye("has lost touch with this worker"))
            self.references.lose(worker, cause[:200])
        worker.gone, worker.peer = cause, self.me.peer  # so that the mesh can forget its process
        self.client.lose(worker)
        for callback in _call_context.on_worker_gone:
            self.callbacks.submit(callback)
        self.control.notify()

    def stop(self, cause: str, job_ended: bool = False) -> None:
        """Tells the others why, fails this worker's calls, and ends its threads."""
        if not self._stopping.acquire(blocking=False):
            return
        try:
            if self.before_stop:
                self.before_stop()
            self._unsubscribe()
            self.control.close()
            self.client.close()
            for worker in self.directory.present():
                self.control.send(worker, Goodbye(cause, job_ended))
                worker.gone = cause
                self.client.lose(worker)
            self.control.notify()
            self.references.close()
            self.handlers.close()
            self.callbacks.close()
            deadline = time.monotonic() + _GRACE_S
            if left := self.callbacks.join(deadline) + self.handlers.join(deadline) + self.server.loop.close(deadline):
                _log.warning("RPC has stopped on %s, and %d of its threads still run your code.", self.me, left)
        finally:
            _forget_current()
            Monitor.of(self.node).reporter.rpc = None
            self.node.release()
        for callback in _call_context.on_shutdown:
            callback()

    def get_worker_info(self, worker: str | int | None = None) -> WorkerInfo:
        return (self.me if worker is None else self.directory.find(worker)).info

    def get_worker_infos(self) -> list[WorkerInfo]:
        return [worker.info for worker in self.directory.listed() if not worker.gone and not worker.leaving]

    def get_debug_info(self) -> dict[str, str]:
        return {
            "agent.thread_pool_size": str(self.handlers.size),
            "agent.client_active_calls": str(len(self.client.pending)),
            "agent.server_active_calls": str(len(self.handlers.working_for())),
        }

    def _check_peers(self) -> None:
        for worker in self.directory.present():
            if departure := worker.peer.departure:
                self.lose(worker, departure.describe())


current: Agent | None = None  # this process's agent, between `init_rpc` and `shutdown`


def require_agent() -> Agent:
    if (agent := current) is None:
        raise Error("RPC has not been initialized. Call init_rpc first, and shutdown last.")
    return agent


@forks.in_child
def _forget_current() -> None:
    global current
    if current:
        current.references.is_current, current = False, None
