"""Joining a dynamic group: one with no world size, which workers may join and leave at any time."""

import contextlib
import functools
import time
from typing import Any

import torch.distributed as dist

from shoal._errors import PeerLost, Timeout
from shoal._mesh import shortage
from shoal._mesh.join.open_ended import look_up, publish
from shoal._mesh.node import Node
from shoal._net import records
from shoal.rpc._agent import Agent
from shoal.rpc._config import WorkerConfig, check_pair
from shoal.rpc._messages import Hello, JoinAck, Ready
from shoal.rpc._workers import Worker

_NEWS_S = 2.0  # how long the members may take to learn of a death that the newcomer saw first


class JoinLog:
    """The store's list of every worker that has ever joined. A worker's serial is its position in the list."""

    def __init__(self, node: Node, store: dist.Store) -> None:
        self._node = node
        self._store: Any = dist.PrefixStore("shoal/rpc/open", store)
        self.hosted_by_rank_0 = isinstance(store, dist.TCPStore)

    def append(self, config: WorkerConfig) -> list[WorkerConfig]:
        """Returns the workers that joined earlier."""
        publish(self._node, self._store, f"card/{config.port}")
        self._store.append("joined", records.encode(config).decode() + "\n")
        configs = [records.decode(line, WorkerConfig) for line in self._store.get("joined").splitlines()]
        return configs[: configs.index(config)]

    def peer_of(self, config: WorkerConfig) -> Any:
        return look_up(self._node, self._store, f"card/{config.port}")

    def mark_left(self, config: WorkerConfig) -> None:
        """A process can outlive its agent, and its links then do not show that the worker left."""
        self._store.append("left", f"{config.port} ")

    def left(self) -> set[int]:
        return {int(port) for port in self._store.get("left").split()} if self._store.check(["left"]) else set()


class JoinProtocol:
    """Both sides of a join. Every member acknowledges the newcomer's `Hello`, and only after its `Ready` may any
    of them call it or send it RRefs. It drives the agent, which knows nothing of it."""

    def __init__(self, agent: Agent, log: JoinLog) -> None:
        self._agent, self._control, self._log = agent, agent.control, log
        self._acked: set[Worker] = set()  # the members that have acknowledged the current step
        self._seen_alive: set[int] = set()  # the serials that some member counts as alive
        self._deferred: list[Worker] | None = []  # later newcomers, who wait until this worker has joined
        agent.control.add_newcomer = lambda serial, hello, peer: agent.add(serial, hello.config, agent.node.peers[peer])
        agent.control.on(Hello, self._on_hello)
        agent.control.on(Ready, self._on_ready)
        agent.control.on(JoinAck, self._on_ack)
        agent.before_stop = self._mark_left

    def join(self, earlier: list[WorkerConfig], timeout: float) -> None:
        agent, control, left = self._agent, self._control, self._log.left()
        # A newcomer that cannot reach a member must not tell the others that the member is dead.
        agent.references.paused = True
        members = []
        for serial, config in enumerate(earlier):
            if config.port in left:
                agent.add_departed(serial, config, "has left the job")
            else:
                members.append(agent.add(serial, config, self._log.peer_of(config)))
        peers = {member: member.peer for member in members}
        for member in members:  # before the control thread sends them anything else
            control.send(member, Hello(agent.me.config))
        agent.start()
        deadline = time.monotonic() + timeout
        self._await_acks(members, deadline)
        self._check_reach(peers)
        agent.references.paused = False
        control.flush_soon()
        members = [member for member in members if not member.gone]
        for member in members:
            check_pair(member.config, agent.me.config)
            agent.directory.list_publicly(member)
        self._acked = set()
        for member in members:
            control.send(member, Ready())
        self._await_acks(members, deadline)
        control.submit(self._answer_deferred)

    def _check_reach(self, peers: dict[Worker, Any]) -> None:
        """Raises for a member that this worker cannot reach, unless the others have lost it too."""
        deadline = time.monotonic() + _NEWS_S
        while True:
            failed = [
                m for m, peer in peers.items() if (d := peer.departure) and (d.never_linked or d.kind == "silent")
            ]
            alive = self._seen_alive - self._agent.references.reported_gone
            if not (cut_off := [member for member in failed if member.serial in alive or not self._acked]):
                return
            if time.monotonic() > deadline or not self._acked:
                departure = peers[cut_off[0]].departure
                if departure.kind == "forgone":
                    raise shortage.Shortage(departure.detail)
                stale = "If that worker belongs to a job that has ended, use a fresh store."
                raise PeerLost(
                    f"{self._agent.me} could not join: {cut_off[0]} {departure.describe()}. "
                    f"{shortage.CURE if departure.kind == 'exhausted' else stale}",
                    [member.info.id for member in cut_off],
                )
            time.sleep(0.02)

    def _await_acks(self, members: list[Worker], deadline: float) -> None:
        def silent() -> list[Worker]:
            return [member for member in members if member not in self._acked and not member.gone]

        while not self._control.wait_until(lambda: not silent(), 0.25):
            self._control.submit(functools.partial(self._lose_leavers, self._log.left()))
            if time.monotonic() > deadline and (late := silent()):
                message = f"{self._agent.me} could not join: {', '.join(map(str, late))} did not answer."
                raise Timeout(message, [member.info.id for member in late])

    def _on_hello(self, sender: Worker, _: object) -> None:
        if self._deferred is None:
            self._control.send(sender, JoinAck([worker.serial for worker in self._agent.directory.present()]))
        else:
            self._deferred.append(sender)

    def _on_ready(self, sender: Worker, _: Ready) -> None:
        self._agent.directory.list_publicly(sender)
        self._control.send(sender, JoinAck([]))

    def _on_ack(self, sender: Worker, ack: JoinAck) -> None:
        self._seen_alive.update(ack.present)
        self._acked.add(sender)
        self._control.notify()

    def _answer_deferred(self) -> None:
        deferred, self._deferred = self._deferred or [], None
        for worker in deferred:
            self._on_hello(worker, None)

    def _lose_leavers(self, ports: set[int]) -> None:
        for worker in self._agent.directory.present():
            if worker.config.port in ports and worker is not self._agent.me:
                self._agent.lose(worker, "has left the job")

    def _mark_left(self) -> None:
        if self._log.hosted_by_rank_0 and all(w.gone for w in self._agent.directory.listed() if w.info.id == 0):
            return  # the store has most likely gone with rank 0, and torch logs loudly when it is used then
        with contextlib.suppress(RuntimeError):
            self._log.mark_left(self._agent.me.config)
