"""`shoal doctor`: checks this host and, given a peer, the link to it."""

import argparse
import asyncio
import math
import os
import platform
import re
import resource
import socket
from collections.abc import Iterator
from importlib import metadata

import psutil

from shoal import _host, _settings
from shoal._core import engine
from shoal._launch import link_check
from shoal._launch.link_check import Finding
from shoal._net import addresses, dialing, sockets
from shoal._net.addresses import endpoint, is_loopback
from shoal._version import __version__

_ENOUGH_OPEN_FILES = 4096
_ENOUGH_PROCESSES = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    side = parser.add_mutually_exclusive_group()
    side.add_argument("peer", nargs="?", metavar="HOST[:PORT]", help="where `shoal doctor --listen` runs")
    side.add_argument(
        "--listen",
        nargs="?",
        type=int,
        const=link_check.PORT,
        metavar="PORT",
        help="wait for another host's check",
    )
    parser.add_argument("--timeout", type=float, default=10, metavar="S", help="for each step of a link's check")


def main(args: argparse.Namespace) -> int:
    if not 0 < args.timeout < math.inf:
        raise ValueError(f"--timeout is {args.timeout}. Give a positive number of seconds.")
    if args.listen is not None and not 0 <= args.listen <= 65535:
        raise ValueError(f"--listen is {args.listen}. Give a port from 0 to 65535.")
    peer = addresses.split_endpoint(args.peer, link_check.PORT) if args.peer else None
    return asyncio.run(_examine(peer, args.listen, args.timeout))


async def _examine(peer: tuple[str, int] | None, listen: int | None, timeout_s: float) -> int:
    levels = set()

    def show(finding: Finding) -> None:
        levels.add(finding.level)
        print(f"{finding.level:<5} {finding.topic:<12} {finding.text}", flush=True)

    settings = _check_settings()
    for finding in (*_check_software(), _check_cores(), _check_memory(), *_check_limits(), settings):
        show(finding)
    show(await _check_name())
    show(_check_interfaces())
    versions = f"shoal {__version__}, torch {_torch_version()}"
    if peer and settings.level == "ok":
        async for finding in link_check.check(*peer, versions, timeout_s):
            show(finding)
    if listen is not None and settings.level == "ok":
        with sockets.listen(None, listen) as listener:
            print(f"On the other host, run: shoal doctor {_own_endpoint(listener)}", flush=True)
            await link_check.answer(listener, versions, timeout_s, lambda text: print(text, flush=True))
    return int("FAIL" in levels)


def _check_software() -> Iterator[Finding]:
    system = f"{platform.system()} {platform.release()} on {platform.machine()}"
    yield Finding("ok", "shoal", f"{__version__}, Python {platform.python_version()}, {system}")
    yield _check_torch(_torch_version())
    try:
        from shoal._core import engine
    except ImportError as error:
        yield Finding("FAIL", "vector path", f"the native core does not load ({error}). Install shoal again.")
    else:
        yield Finding("ok", "vector path", engine.vector_path())


def _torch_version() -> str | None:
    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:
        return None


def _check_torch(version: str | None) -> Finding:
    wanted = next(line for line in metadata.requires("shoal") or () if re.match(r"torch\b", line))
    least, beyond = (_release(wanted.partition(sign)[2]) for sign in (">=", "<"))
    if version is None or not least <= _release(version) < beyond:
        return Finding("FAIL", "torch", f"{version or 'not installed'}. Run: pip install '{wanted}'")
    return Finding("ok", "torch", version)


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _check_cores() -> Finding:
    cores, quota = _host.real_cores(), _host.cpu_quota()
    text = f"{cores} ({len(_host.cpus())} of {os.cpu_count()} CPUs allowed, "
    text += "no quota)" if quota == math.inf else f"a quota of {quota:g})"
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if threads.isdecimal() and int(threads) > _host.cores():
        return Finding("warn", "cores", f"{text}, but OMP_NUM_THREADS is {threads}. Unset it for `shoal run`.")
    return Finding("ok", "cores", text)


def _check_memory() -> Finding:
    memory = psutil.virtual_memory()
    try:
        os.close(engine.make_link_memory())
    except OSError as error:
        return Finding("FAIL", "memory", f"memfd_create fails ({error.strerror}). Set SHOAL_TRANSPORT=tcp.")
    text = f"{memory.available / 2**30:.1f} of {memory.total / 2**30:.1f} GiB free; shared memory works"
    return Finding("ok", "memory", text)


def _check_limits() -> Iterator[Finding]:
    for topic, limit, enough, flag in (
        ("open files", resource.RLIMIT_NOFILE, _ENOUGH_OPEN_FILES, "-n"),
        ("processes", resource.RLIMIT_NPROC, _ENOUGH_PROCESSES, "-u"),
    ):
        soft, hard = (math.inf if value < 0 else value for value in resource.getrlimit(limit))
        if soft >= enough:
            yield Finding("ok", topic, "no limit" if soft == math.inf else str(soft))
        elif hard >= enough and flag == "-n":
            yield Finding("ok", topic, f"{soft}, which `shoal run` raises (the hard limit is {hard})")
        else:
            yield Finding("warn", topic, f"{soft} may be too few for a large job. Try: ulimit {flag} {enough}")


def _check_settings() -> Finding:
    try:
        _settings.check()
    except ValueError as error:
        return Finding("FAIL", "settings", str(error))
    interface = _settings.interface()
    if interface and not addresses.interface_name(interface):
        known = ", ".join(addresses.interfaces())
        return Finding("FAIL", "settings", f"SHOAL_INTERFACE is {interface!r}. Set it to one of {known}.")
    secret = "is set" if _settings.secret() else "is not set: a job over several hosts should have one"
    return Finding("ok", "settings", f"SHOAL_SECRET {secret}")


async def _check_name() -> Finding:
    name = socket.gethostname()
    cure = "If this is host 0, give the others its address, not its name."
    try:
        found = await asyncio.wait_for(dialing.resolve(name), 2)
    except OSError:
        return Finding("ok", "host name", f"{name} does not resolve here, which shoal does not need. {cure}")
    note = ", which is loopback; shoal does not mind" if all(map(is_loopback, found)) else ""
    return Finding("ok", "host name", f"{name} is {', '.join(found)}{note}")


def _check_interfaces() -> Finding:
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    found = {name: own for name, own in addresses.interfaces().items() if name in up}
    if not any(map(is_loopback, (address for own in found.values() for address in own))):
        return Finding("FAIL", "interfaces", "loopback is down. Run: ip link set lo up")
    return Finding("ok", "interfaces", "; ".join(f"{name} {' '.join(own)}" for name, own in found.items()))


def _own_endpoint(listener: socket.socket) -> str:
    usable = addresses.outward()
    return endpoint(usable[0] if len(usable) == 1 else "THIS_HOST", listener.getsockname()[1])
