"""Starts an agent: in a world of fixed size, or in one that workers join and leave."""

import contextlib
import dataclasses
import itertools
import json
import secrets
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shoal._errors import Error, Timeout
from shoal._mesh.join import join, look_up, publish
from shoal._mesh.node import Node
from shoal._torch import rpc as torch_rpc
from shoal.rpc._agent import Agent
from shoal.rpc._workers import Profile, Worker
from shoal.rpc.options import TensorPipeRpcBackendOptions

_MIN_JOIN_S = 300.0  # a short `rpc_timeout` is meant for calls, not for processes that start slowly
_attempts = itertools.count()
# The latest store. It outlives its agent, as a peer that starts again at once may reach it before this does.
_store: dist.Store | None = None


def start(name: str, rank: int, world_size: int | None, options: TensorPipeRpcBackendOptions) -> None:
    global _store
    if world_size:
        _store, rank, world_size = next(dist.rendezvous(options.init_method, rank, world_size))
    else:
        _store, rank = torch_rpc.open_ended_store(options.init_method, rank)
    store = dist.PrefixStore(f"shoal/rpc/{next(_attempts)}", _store)
    mode = b"fixed" if world_size else b"open"
    if store.compare_set("mode", "", mode.decode()) != mode:
        raise Error(
            "RPC group mixes statically and dynamically initialized members which is not supported. Give "
            "every worker the same world_size, or give it to none."
        )
    profile = _describe(name, rank, options)
    timeout = min(max(options.rpc_timeout, _MIN_JOIN_S), timedelta(days=365).total_seconds())
    node, agent = Node.acquire(), None
    try:
        if world_size:
            roster = join(node, store, "RPC", rank, world_size, timeout, info=dataclasses.asdict(profile))
            roster.close()
            profiles = [Profile(**info) for info in roster.infos]
            _check_world(profiles)
            agent = Agent(node, rank, profile, options, fixed=True)
            for other, peer in zip(profiles, roster.peers, strict=True):
                if other.rank != rank:
                    agent.directory.list_publicly(agent.add(other.rank, other, peer))
            agent.start()
        else:
            _check_device_maps(profile, profile)
            register = _Register(node, _store)
            earlier = register.sign(profile)
            agent = Agent(node, len(earlier), profile, options, fixed=False)
            _Door(agent, register).enter(earlier, timeout)
    except BaseException:
        if agent:
            agent.stop("failed to join")
        else:
            node.release()
        raise


class _Register:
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
        return (
            {int(port) for port in self._store.get("left").split()} if self._store.check(["left"]) else set()
        )


class _Door:
    """Joining in two steps: all learn of the newcomer, and only then may any call it or send it RRefs."""

    def __init__(self, agent: Agent, register: _Register) -> None:
        self._agent = agent
        self._register = register
        self._answers: dict[str, set[Worker]] = {"hello": set(), "ready": set()}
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
        members = [member for member in members if not member.gone]
        for member in members:
            _check_pair(member.profile, agent.me.profile)
            agent.directory.list_publicly(member)
        for member in members:
            agent.control.send(member, "ready")
        self._await("ready", members, deadline)
        agent.control.send(agent.me, "inside")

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
            self._agent.control.send(sender, "answer", "hello")
        else:
            self._outside.append(sender)

    def _on_ready(self, sender: Worker) -> None:
        self._agent.directory.list_publicly(sender)
        self._agent.control.send(sender, "answer", "ready")

    def _on_answer(self, sender: Worker, step: str) -> None:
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


def _describe(name: str, rank: int, options: TensorPipeRpcBackendOptions) -> Profile:
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = [str(device) for device in options.devices]
    if absent := [device for device in devices if device not in present]:
        raise ValueError(f"The option devices names {absent}, and {name} has {len(present)} CUDA devices.")
    maps = {
        worker: {str(source): str(target) for source, target in pairs.items()}
        for worker, pairs in options.device_maps.items()
    }
    return Profile(name, rank, (1 << 62) | secrets.randbits(61), maps, ["cpu", *(devices or present)])


def _check_world(profiles: list[Profile]) -> None:
    """Every worker checks all, so that all raise the same error."""
    named: dict[str, Profile] = {}
    for profile in profiles:
        if profile.name in named:
            _check_pair(named[profile.name], profile)
        named[profile.name] = profile
    for profile in profiles:
        for name in profile.device_maps:
            if name not in named:
                raise ValueError(f"The device_maps of {profile.name} name {name!r}, which is not a worker.")
            _check_device_maps(profile, named[name])


def _check_pair(first: Profile, second: Profile) -> None:
    if first.name == second.name:
        raise Error(
            f'The worker name "{first.name}" is not unique: ranks {first.rank} and {second.rank} both have '
            "it. Give each worker its own."
        )
    if first.rank == second.rank:
        raise Error(
            f'Rank {first.rank} is not unique: "{first.name}" and "{second.name}" both have it. Give each '
            "worker its own."
        )
    _check_device_maps(first, second)
    _check_device_maps(second, first)


def _check_device_maps(caller: Profile, callee: Profile) -> None:
    for pair in caller.device_maps.get(callee.name, {}).items():
        for device, profile in zip(pair, (caller, callee), strict=True):
            if device not in profile.devices:
                raise ValueError(
                    f"The device_maps of {caller.name} map {pair[0]} to {pair[1]} of {callee.name}, and the "
                    f"devices of {profile.name} are {', '.join(profile.devices)}."
                )
