"""Membership of a job with no world size."""

import contextlib
import dataclasses
import json
import time
from typing import Any

import torch.distributed as dist

from shoal._errors import PeerLost, Timeout
from shoal._mesh.join.open_ended import look_up, publish
from shoal._mesh.node import Node
from shoal.rpc._agent import Agent
from shoal.rpc._profiles import check_pair
from shoal.rpc._workers import Profile, Worker

_NEWS_S = 2.0  # how long the members may take to learn of a death that the newcomer ran into first


class Register:
    """The store's list of every worker that has ever joined an open world. A place in it is a serial."""

    def __init__(self, node: Node, store: dist.Store) -> None:
        self._node = node
        self._store: Any = dist.PrefixStore("shoal/rpc/open", store)
        self.hosted_by_rank_0 = isinstance(store, dist.TCPStore)

    def sign(self, profile: Profile) -> list[Profile]:
        """Returns those who came before."""
        publish(self._node, self._store, f"card/{profile.port}")
        self._store.append("joined", json.dumps(dataclasses.asdict(profile)) + "\n")
        profiles = [Profile(**json.loads(line)) for line in self._store.get("joined").splitlines()]
        return profiles[: profiles.index(profile)]

    def peer_of(self, profile: Profile) -> Any:
        return look_up(self._node, self._store, f"card/{profile.port}")

    def sign_out(self, profile: Profile) -> None:
        """A process can outlive its agent, and its links then do not show that the worker left."""
        self._store.append("left", f"{profile.port} ")

    def left(self) -> set[int]:
        return {int(port) for port in self._store.get("left").split()} if self._store.check(["left"]) else set()


class Door:
    """Joining in two steps: all learn of the newcomer, and only then may any call it or send it RRefs."""

    def __init__(self, agent: Agent, register: Register) -> None:
        self._agent = agent
        self._register = register
        self._answers: dict[str, set[Worker]] = {"hello": set(), "ready": set()}
        self._vouched_for: set[int] = set()  # the serials that a member counts as present
        self._outside: list[Worker] | None = []  # those kept waiting until this worker is in itself
        agent.control.on_stranger(self._on_stranger)
        agent.control.on("hello", self._on_hello)
        agent.control.on("ready", self._on_ready)
        agent.control.on("answer", self._on_answer)
        agent.control.on("inside", self._on_inside)
        agent.control.on("signed out", self._on_signed_out)
        agent.before_stop = self._sign_out

    def enter(self, earlier: list[Profile], timeout: float) -> None:
        agent, left = self._agent, self._register.left()
        # A newcomer that cannot reach a member must not tell the others that the member is dead.
        agent.references.hushed = True
        members = []
        for serial, profile in enumerate(earlier):
            if profile.port in left:
                agent.remember(serial, profile, "has left the job")
            else:
                members.append(agent.add(serial, profile, self._register.peer_of(profile)))
        for member in members:  # before the control thread sends them anything else
            agent.control.send(member, "hello", dataclasses.asdict(agent.me.profile))
        agent.start()
        deadline = time.monotonic() + timeout
        self._await("hello", members, deadline)
        self._check_reach(members)
        agent.references.hushed = False
        agent.control.flush_soon()
        members = [member for member in members if not member.gone]
        for member in members:
            check_pair(member.profile, agent.me.profile)
            agent.directory.list_publicly(member)
        for member in members:
            agent.control.send(member, "ready")
        self._await("ready", members, deadline)
        agent.control.send(agent.me, "inside")

    def _check_reach(self, members: list[Worker]) -> None:
        """Raises for a member that this worker cannot reach, unless the others do not have it either."""

        def unexplained() -> list[Worker]:
            failed = [member for member in members if member.peer.departure]
            cut_off = [member for member in failed if member.peer.departure.kind in ("unreachable", "silent")]
            alive = self._vouched_for - self._agent.references.reported_gone
            return [member for member in cut_off if member.serial in alive or not self._answers["hello"]]

        deadline = time.monotonic() + _NEWS_S
        while cut_off := unexplained():
            if time.monotonic() > deadline or not self._answers["hello"]:
                raise PeerLost(
                    f"{self._agent.me} could not join: {cut_off[0]} {cut_off[0].peer.departure.describe()}. "
                    "If that worker belongs to a job that has ended, use a fresh store.",
                    [member.info.id for member in cut_off],
                )
            time.sleep(0.02)

    def _await(self, step: str, members: list[Worker], deadline: float) -> None:
        def silent() -> list[Worker]:
            return [member for member in members if member not in self._answers[step] and not member.gone]

        while not self._agent.wait_until(lambda: not silent(), 0.25):
            self._agent.control.send(self._agent.me, "signed out", self._register.left())
            if time.monotonic() > deadline and (late := silent()):
                message = f"{self._agent.me} could not join: {', '.join(map(str, late))} did not answer."
                raise Timeout(message, [member.info.id for member in late])

    def _on_stranger(self, index: int, serial: int, subject: str, fields: tuple[Any, ...]) -> None:
        if subject == "hello":
            self._agent.add(serial, Profile(**fields[0]), self._agent.node.peers[index])

    def _on_hello(self, sender: Worker, _: object) -> None:
        if self._outside is None:
            self._agent.control.send(sender, "answer", "hello", [w.serial for w in self._agent.directory.present()])
        else:
            self._outside.append(sender)

    def _on_ready(self, sender: Worker) -> None:
        self._agent.directory.list_publicly(sender)
        self._agent.control.send(sender, "answer", "ready", [])

    def _on_answer(self, sender: Worker, step: str, present: list[int]) -> None:
        self._vouched_for.update(present)
        self._answers[step].add(sender)
        self._agent.notify()

    def _on_inside(self, _: Worker) -> None:
        outside, self._outside = self._outside or [], None
        for worker in outside:
            self._on_hello(worker, None)

    def _on_signed_out(self, _: Worker, ports: set[int]) -> None:
        for worker in self._agent.directory.present():
            if worker.profile.port in ports and worker is not self._agent.me:
                self._agent.lose(worker, "has left the job")

    def _sign_out(self) -> None:
        hosts = [worker for worker in self._agent.directory.listed() if worker.info.id == 0]
        if self._register.hosted_by_rank_0 and not any(not host.gone for host in hosts):
            return  # the store has most likely gone with it, and torch is loud about that
        with contextlib.suppress(RuntimeError):
            self._register.sign_out(self._agent.me.profile)
