"""Tests the link between two hosts as a job would use it, for `shoal doctor`."""

import asyncio
import contextlib
import socket
import statistics
import time
from collections.abc import AsyncIterator, Callable
from typing import Literal, NamedTuple

import msgspec

from shoal._launch import network
from shoal._launch.control import ControlConnection, Refused
from shoal._net import dialing, sockets
from shoal._net.addresses import advertised, endpoint

PORT = 29500  # the one that `shoal run` will use

_ROUND_TRIPS = 50
_BLOCK = bytes(1 << 20)
_SENDING_S = 0.5


class Finding(NamedTuple):
    level: str  # "ok", "warn" or "FAIL"
    topic: str
    text: str


class _Request(msgspec.Struct):
    """The reply is a string: the versions or, for "call back", its error if any. "block" has data and no reply."""

    kind: Literal["ping", "call back", "block", "last"]
    address: str = ""
    port: int = 0
    timeout_s: float = 0


async def answer(listener: socket.socket, versions: str, timeout_s: float, say: Callable[[str], None]) -> None:
    """Answers until one other host has finished its check."""
    done = asyncio.Event()

    async def on_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(ControlConnection(reader, writer)) as control:
            try:
                await control.admit()
                await _answer(control, versions, timeout_s)
                say(f"{control.peer_address} has checked the link, and shows the result")
                done.set()
            except Refused as error:
                say(f"refused a caller: {error}")
            except (OSError, EOFError):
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
    with contextlib.closing(await ControlConnection.over(connection)) as control:
        try:
            await asyncio.wait_for(control.introduce(), timeout_s)
            yield Finding("ok", "peer", f"{endpoint(control.peer_address, port)} from {control.own_address}")
            yield await _compare_versions(control, versions, timeout_s)
            yield await _call_back(control, timeout_s)
            yield await _round_trip(control, timeout_s)
            yield await _bandwidth(control, timeout_s)
        except Refused as error:
            yield Finding("FAIL", "peer", str(error))
        except (OSError, EOFError):
            where = endpoint(control.peer_address, port)
            problem = f"what listens at {where} does not answer as `shoal doctor --listen` of this version"
            yield Finding("FAIL", "peer", problem)


async def _answer(control: ControlConnection, versions: str, timeout_s: float) -> None:
    while True:
        request = await control.receive(_Request)
        if request.kind == "call back":
            try:
                (await network.connect([request.address], request.port, min(timeout_s, request.timeout_s))).close()
                control.send("")
            except OSError as error:
                control.send(str(error))
        elif request.kind == "block":
            await control.reader.readexactly(len(_BLOCK))
        else:
            control.send(versions)
            if request.kind == "last":
                return


async def _ask(control: ControlConnection, request: _Request, timeout_s: float) -> str:
    control.send(request)
    return await asyncio.wait_for(control.receive(str), timeout_s)


async def _compare_versions(control: ControlConnection, ours: str, timeout_s: float) -> Finding:
    theirs = await _ask(control, _Request("ping"), timeout_s)
    if theirs == ours:
        return Finding("ok", "versions", "the same on both hosts")
    level = "warn" if theirs.partition(",")[0] == ours.partition(",")[0] else "FAIL"
    return Finding(level, "versions", f"{ours} here, but {theirs} there. Install the same on every host.")


async def _call_back(control: ControlConnection, timeout_s: float) -> Finding:
    """Ranks connect to each other in both directions, on ports that the kernel picks."""
    address = advertised(control.peer_address)[0]
    with sockets.listen(address, 0) as listener:
        error = await _ask(control, _Request("call back", address, listener.getsockname()[1], timeout_s), timeout_s + 2)
    if not error:
        return Finding("ok", "way back", f"the peer reaches this host at {address}, on a random port")
    cure = "Set SHOAL_INTERFACE here to an interface that the peer can reach, or open the firewall to it."
    return Finding("FAIL", "way back", f"the peer cannot reach this host: {error}. {cure}")


async def _round_trip(control: ControlConnection, timeout_s: float) -> Finding:
    seconds = []
    for _ in range(_ROUND_TRIPS):
        start = time.perf_counter()
        await _ask(control, _Request("ping"), timeout_s)
        seconds.append(time.perf_counter() - start)
    return Finding("ok", "round trip", f"{statistics.median(seconds) * 1000:.2f} ms")


async def _bandwidth(control: ControlConnection, timeout_s: float) -> Finding:
    start, sent = time.perf_counter(), 0
    try:
        while time.perf_counter() - start < _SENDING_S:
            control.send(_Request("block"))
            control.writer.write(_BLOCK)
            await asyncio.wait_for(control.writer.drain(), timeout_s)
            sent += len(_BLOCK)
        await _ask(control, _Request("last"), timeout_s)
    except OSError:
        return Finding("FAIL", "bandwidth", "small messages arrive, but large ones stall. Check each link's MTU.")
    return Finding("ok", "bandwidth", f"{sent * 8 / (time.perf_counter() - start) / 1e9:.2f} Gbit/s to the peer")
