"""Tests the link between two hosts as a job would use it, for `shoal doctor`."""

import asyncio
import contextlib
import socket
import statistics
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from shoal._launch import network
from shoal._launch.channel import Channel, Refused
from shoal._net import dialing
from shoal._net.addresses import advertised, endpoint

PORT = 29500  # the one that `shoal run` will use

_ROUND_TRIPS = 50
_BLOCK = bytes(1 << 20)
_SENDING_S = 0.5


@dataclass(frozen=True)
class Finding:
    level: str  # "ok", "warn" or "FAIL"
    topic: str
    text: str


async def answer(listener: socket.socket, versions: str, timeout_s: float, say: Callable[[str], None]) -> None:
    """Answers until one other host has finished its check."""
    done = asyncio.Event()

    async def on_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(Channel(reader, writer)) as channel:
            try:
                await channel.admit()
                await _answer(channel, versions, timeout_s)
                say(f"{channel.peer_address} has checked the link, and shows the result")
                done.set()
            except Refused as error:
                say(f"refused a caller: {error}")
            except (OSError, EOFError, KeyError):
                pass

    server = await asyncio.start_server(on_connection, sock=listener)
    with contextlib.closing(server):
        await done.wait()


async def check(host: str, port: int, versions: str, timeout_s: float) -> AsyncIterator[Finding]:
    deadline = time.monotonic() + timeout_s
    try:
        found = await asyncio.wait_for(dialing.resolve(host), timeout_s)
    except OSError:
        yield Finding("FAIL", "peer", f"the name {host} does not resolve. Give its address instead.")
        return
    while True:  # either host may start first
        try:
            connection = await network.connect(found, port, max(0.5, deadline - time.monotonic()))
            break
        except OSError as error:
            if time.monotonic() >= deadline:
                cure = f"Run `shoal doctor --listen {port}` there, and check the firewall and the address."
                yield Finding("FAIL", "peer", f"{error}. {cure}")
                return
            await asyncio.sleep(0.2)
    with contextlib.closing(await Channel.over(connection)) as channel:
        try:
            await asyncio.wait_for(channel.introduce(), timeout_s)
            yield Finding("ok", "peer", f"{endpoint(channel.peer_address, port)} from {channel.own_address}")
            yield await _compare_versions(channel, versions, timeout_s)
            yield await _call_back(channel, timeout_s)
            yield await _round_trip(channel, timeout_s)
            yield await _bandwidth(channel, timeout_s)
        except Refused as error:
            yield Finding("FAIL", "peer", str(error))
        except (OSError, EOFError, KeyError):
            where = endpoint(channel.peer_address, port)
            problem = f"what listens at {where} does not answer as `shoal doctor --listen` of this version"
            yield Finding("FAIL", "peer", problem)


async def _answer(channel: Channel, versions: str, timeout_s: float) -> None:
    while True:
        kind, fields = await channel.receive()
        if kind == "call back":
            try:
                (await network.connect([fields["address"]], fields["port"], min(timeout_s, fields["s"]))).close()
                channel.send("called", error=None)
            except OSError as error:
                channel.send("called", error=str(error))
        elif kind == "block":
            await channel.reader.readexactly(len(_BLOCK))
        else:
            channel.send("versions", versions=versions)
            if kind == "last":
                return


async def _ask(channel: Channel, kind: str, timeout_s: float) -> str:
    channel.send(kind)
    return (await asyncio.wait_for(channel.receive(), timeout_s))[1]["versions"]


async def _compare_versions(channel: Channel, ours: str, timeout_s: float) -> Finding:
    theirs = await _ask(channel, "ping", timeout_s)
    if theirs == ours:
        return Finding("ok", "versions", "the same on both hosts")
    level = "warn" if theirs.partition(",")[0] == ours.partition(",")[0] else "FAIL"
    return Finding(level, "versions", f"{ours} here, but {theirs} there. Install the same on every host.")


async def _call_back(channel: Channel, timeout_s: float) -> Finding:
    """Ranks connect to each other in both directions, on ports that the kernel picks."""
    address = advertised(channel.peer_address)[0]
    with network.listen(address, 0) as listener:
        channel.send("call back", address=address, port=listener.getsockname()[1], s=timeout_s)
        error = (await asyncio.wait_for(channel.receive(), timeout_s + 2))[1]["error"]
    if error is None:
        return Finding("ok", "way back", f"the peer reaches this host at {address}, on a random port")
    cure = "Set SHOAL_INTERFACE here to an interface that the peer can reach, or open the firewall to it."
    return Finding("FAIL", "way back", f"the peer cannot reach this host: {error}. {cure}")


async def _round_trip(channel: Channel, timeout_s: float) -> Finding:
    seconds = []
    for _ in range(_ROUND_TRIPS):
        start = time.perf_counter()
        await _ask(channel, "ping", timeout_s)
        seconds.append(time.perf_counter() - start)
    return Finding("ok", "round trip", f"{statistics.median(seconds) * 1000:.2f} ms")


async def _bandwidth(channel: Channel, timeout_s: float) -> Finding:
    start, sent = time.perf_counter(), 0
    try:
        while time.perf_counter() - start < _SENDING_S:
            channel.send("block")
            channel.writer.write(_BLOCK)
            await asyncio.wait_for(channel.writer.drain(), timeout_s)
            sent += len(_BLOCK)
        await _ask(channel, "last", timeout_s)
    except OSError:
        return Finding("FAIL", "bandwidth", "small messages arrive, but large ones stall. Check each link's MTU.")
    return Finding("ok", "bandwidth", f"{sent * 8 / (time.perf_counter() - start) / 1e9:.2f} Gbit/s to the peer")
