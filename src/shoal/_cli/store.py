"""`shoal store`: runs a store, and looks into any kind."""

import argparse
import os
import signal
import socket
import sys

from shoal._net import addresses
from shoal._store import urls
from shoal._store.base import Store
from shoal._store.errors import StoreError
from shoal._store.server import Server
from shoal._wording import printable

_SHOWN_BYTES = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def action(name: str, summary: str) -> argparse.ArgumentParser:
        subparser = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name != "serve":
            subparser.add_argument("url", help="shoal://host:port (or host:port), etcd://... or file:///path")
            subparser.add_argument(
                "--timeout",
                type=float,
                default=5,
                metavar="SECONDS",
                help="to connect and to wait (default: 5)",
            )
        return subparser

    serve = action("serve", "run a store until it is interrupted, and print its URL")
    serve.add_argument("--host", default="127.0.0.1", help="any but loopback opens every interface")
    serve.add_argument("--port", type=int, default=29400, help="0 takes a free one (default: 29400)")
    listing = action("ls", "list the keys")
    listing.add_argument("prefix", nargs="?", default="")
    get = action("get", "print a key's value, waiting for it if need be")
    get.add_argument("key")
    put = action("set", "set a key")
    put.add_argument("key")
    put.add_argument("value", nargs="?", help="read from standard input if left out")
    watch = action("watch", "print the keys under a prefix, and then each change")
    watch.add_argument("prefix", nargs="?", default="")


def main(args: argparse.Namespace) -> int:
    if args.action == "serve":
        return _serve(args.host, args.port)
    with _open(args.url, args.timeout, may_create=args.action == "set") as store:
        match args.action:
            case "ls":
                for key in store.list_keys():
                    if key.startswith(args.prefix):
                        print(printable(key))
            case "get":
                value = store.get(args.key)
                if sys.stdout.isatty():
                    print(printable(value.decode(errors="backslashreplace")))
                else:
                    sys.stdout.buffer.write(value)
            case "set":
                given = sys.stdin.buffer.read() if args.value is None else os.fsencode(args.value)
                store.set(args.key, given)
            case "watch":
                for key, change in store.watch(args.prefix):
                    print(_describe(key, change), flush=True)
    sys.stdout.flush()
    return 0


def _serve(host: str, port: int) -> int:
    endings = {signal.SIGINT, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, endings)
    with Server(host, port) as server:
        name = socket.gethostname() if host in ("", "::", "0.0.0.0") else host
        print(f"shoal://{addresses.endpoint(name, server.port)}", flush=True)
        signal.sigwait(endings)
    return 0


def _open(url: str, timeout_s: float, may_create: bool) -> Store:
    url = url if "://" in url else f"shoal://{url}"
    scheme, authority, path, _ = urls.split(url)
    if scheme == "memory":
        raise ValueError("A memory:// store lives inside one process, so this command cannot reach it.")
    if scheme == "file" and not authority and not may_create and not os.path.exists(path):
        raise StoreError(f"There is no file {path}.")
    return urls.open_url(url, timeout_s, guest=True)


def _describe(key: str, value: bytes | None) -> str:
    if value is None:
        return f"deleted {printable(key)}"
    rest = f"... ({len(value):,} bytes)" if len(value) > _SHOWN_BYTES else ""
    return f"set {printable(key)} = {printable(value[:_SHOWN_BYTES].decode(errors='backslashreplace'))}{rest}"
