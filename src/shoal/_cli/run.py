"""`shoal run`: torchrun's command line, checked and turned into a Spec."""

import argparse
import math
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shoal import _host, _settings
from shoal._launch import devices
from shoal._launch.spec import Binding, Spec
from shoal._net.addresses import LOOPBACK_V4, split_endpoint

MAX_RANKS_PER_HOST = 4096

_MASTER_PORT, _RENDEZVOUS_PORT = 29500, 29400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "shoal run [-n RANKS] [options] (script | -m module) [arguments]"

    def option(group: Any, name: str, *aliases: str, **details: Any) -> None:
        """As in torchrun, an option is also spelled with underscores, and its default is PET_<NAME>."""
        underscored = name[2:].replace("-", "_")
        variable = f"PET_{underscored.upper()}"
        if preset := os.environ.get(variable, "").strip():
            details["default"] = _settings.switch(variable) if details.get("action") == "store_true" else preset
        action = group.add_argument(*aliases, name, dest=underscored, **details)
        if "-" in name[2:]:
            hidden = {**details, "help": argparse.SUPPRESS, "default": argparse.SUPPRESS}
            group.add_argument(f"--{underscored}", dest=action.dest, **hidden)

    job = parser.add_argument_group("the job")
    option(job, "--nproc-per-node", "-n", "--nproc", metavar="RANKS", help="a number, cpu, gpu or auto")
    option(job, "--module", "-m", action="store_true", help="run a module, as `python -m` does")
    option(
        job,
        "--drop-in",
        action="store_true",
        help="make gloo and torch's RPC resolve to shoal; with no -n, the script starts its own ranks",
    )
    option(job, "--no-python", action="store_true", help="run any program")
    option(job, "--max-restarts", type=_whole(0), default=0, metavar="N", help="after a failure, start all again")
    option(job, "--min-ranks", type=_whole(1), metavar="N", help="go on while N ranks live, and replace the others")
    option(job, "--shutdown-timeout", type=_seconds, default=30, metavar="S", help="from SIGTERM to SIGKILL (30)")
    option(job, "--summary", action="store_true", help="end with a table of where the time went")
    option(job, "--log-dir", type=Path, metavar="DIR", help="also keep each rank's output in files")
    option(job, "--local-ranks-filter", type=_numbers, metavar="0,1", help="show only these ranks' output")
    option(job, "--numa-binding", choices=("node", "socket", "exclusive", "core-complex"), help="pin each rank")
    option(job, "--role", default="default", help="the value of ROLE_NAME")

    hosts = parser.add_argument_group("several hosts")
    option(hosts, "--nnodes", type=_host_range, default="1", metavar="HOSTS", help="a number, or MIN:MAX")
    option(hosts, "--node-rank", type=_whole(0), metavar="I", help="this host's number; left out, shoal picks one")
    option(hosts, "--master-addr", metavar="HOST", help="the name or address of host 0")
    option(hosts, "--master-port", type=_whole(0, 65535), metavar="PORT", help=f"its port ({_MASTER_PORT})")
    option(hosts, "--rdzv-endpoint", metavar="HOST:PORT", help="both in one")
    option(hosts, "--rdzv-id", metavar="ID", help="the job's name, the same on every host")
    option(hosts, "--rdzv-backend", choices=("static", "c10d"), help="c10d ignores --node-rank")
    option(hosts, "--rdzv-conf", type=_pairs, default="", metavar="K=V,...", help="join_timeout, last_call_timeout")
    option(hosts, "--join-timeout", type=_seconds, metavar="S", help="how long to wait for the other hosts (600)")
    option(hosts, "--standalone", action="store_true", help="this host alone, on any free port")

    for without_effect in ("--monitor-interval", "--start-method"):
        option(parser, without_effect, help=argparse.SUPPRESS)
    option(parser, "--tee", "-t", help=argparse.SUPPRESS)
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def main(args: argparse.Namespace) -> int:
    _settings.check()
    spec = to_spec(args)
    if args.drop_in:
        from shoal._drop_in import announce

        announce(launching=True)
        if args.nproc_per_node is None and spec.one_host:
            if spec.summary:
                raise ValueError("--summary needs -n: without it, --drop-in leaves the job to the script.")
            # The script starts its own ranks, which a launcher's RANK and store would mislead.
            command = [spec.python, *spec.command] if spec.python else spec.command
            os.execvp(command[0], command)
    # asyncio imports ssl if it can, which is nearly a tenth of the launcher's start. The launcher has no use for it.
    sys.modules.setdefault("ssl", None)  # type: ignore[arg-type]
    from shoal._launch.job import launch

    return launch(spec)


def to_spec(args: argparse.Namespace) -> Spec:
    python = None if args.no_python else os.environ.get("PYTHON_EXEC") or sys.executable
    command = _command(args)
    min_hosts, max_hosts = args.nnodes
    if args.standalone and max_hosts > 1:
        raise ValueError("--standalone means one host. Leave it out to use --nnodes.")
    host_index = None if args.rdzv_backend == "c10d" or args.standalone else args.node_rank
    if host_index is not None and host_index >= max_hosts:
        raise ValueError(f"--node-rank is {host_index}, but with --nnodes {max_hosts} the last is {max_hosts - 1}.")
    address, port = _hub(args, one_host=max_hosts == 1)
    conf = args.rdzv_conf
    ranks = _count_ranks(args.nproc_per_node or "1")
    return Spec(
        command=command,
        python=python,
        ranks=ranks,
        min_hosts=min_hosts,
        max_hosts=max_hosts,
        host_index=host_index,
        address=address,
        port=port,
        port_may_change=max_hosts == 1 and bool(args.rdzv_endpoint),
        run_id=args.rdzv_id,
        role=args.role,
        max_restarts=args.max_restarts,
        min_ranks=args.min_ranks or 0,
        join_timeout_s=args.join_timeout or conf.get("join_timeout") or conf.get("timeout") or 600,
        last_call_s=conf.get("last_call_timeout", 30),
        shutdown_timeout_s=args.shutdown_timeout,
        log_dir=None if args.log_dir == Path(os.devnull) else args.log_dir,
        shown_ranks=args.local_ranks_filter,
        summary=args.summary,
        binding=_bind(args.numa_binding, ranks) if args.numa_binding else None,
    )


def _command(args: argparse.Namespace) -> list[str]:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        raise ValueError("name a script to run, as in `shoal run -n 4 train.py`.")
    if args.module and args.no_python:
        raise ValueError("-m runs a Python module, so it does not go with --no-python.")
    if args.module:
        return ["-m", *words]
    if args.no_python and not shutil.which(words[0]):
        raise ValueError(f"{words[0]} is not a program that can be run.")
    if not args.no_python and not os.path.exists(words[0]):
        raise ValueError(f"there is no script {words[0]}. A module needs -m, and another program --no-python.")
    return words


def _hub(args: argparse.Namespace, *, one_host: bool) -> tuple[str, int]:
    if args.standalone:
        return LOOPBACK_V4, 0
    if args.rdzv_endpoint:
        address, port = split_endpoint(args.rdzv_endpoint, _RENDEZVOUS_PORT)
    else:
        address = args.master_addr and args.master_addr.strip("[]")
        port = args.master_port if args.master_port is not None else 0 if one_host else _MASTER_PORT
        if address and address.count(":") == 1:
            raise ValueError(f"--master-addr takes no port. Use --rdzv-endpoint {address}.")
    if not one_host and port == 0:
        raise ValueError(f"several hosts must agree on a port, so it cannot be 0. Try {_MASTER_PORT}.")
    return address or LOOPBACK_V4, port


def _count_ranks(text: str) -> int:
    if text in ("gpu", "xpu", "auto"):
        if found := devices.count():
            return found
        if text != "auto":
            raise ValueError(f"-n is {text}, but torch finds no such device. Give a number, or cpu.")
    if text in ("cpu", "auto"):
        return _host.cores()
    if not text.isdecimal() or not 1 <= int(text) <= MAX_RANKS_PER_HOST:
        raise ValueError(f"-n is {text!r}. Give a number from 1 to {MAX_RANKS_PER_HOST}, or cpu, gpu or auto.")
    return int(text)


def _bind(mode: str, ranks: int) -> Binding:
    from shoal._launch import binding

    return binding.bind(mode, ranks, binding.topology(_host.cpus()), devices.numa_nodes())


def _whole(least: int, most: int = 1 << 20) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return parse


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return seconds


def _numbers(text: str) -> frozenset[int] | None:
    return frozenset(map(_whole(0), text.split(","))) if text else None


def _host_range(text: str) -> tuple[int, int]:
    least, colon, most = text.partition(":")
    fewest = _whole(1)(least)
    return fewest, _whole(fewest)(most) if colon else fewest


def _pairs(text: str) -> dict[str, float]:
    """The timeouts in a --rdzv-conf. torchrun's other keys tune machinery that shoal does not have."""
    pairs = dict(pair.strip().partition("=")[::2] for pair in text.split(",") if pair.strip())
    return {key: _seconds(pairs[key]) for key in ("join_timeout", "timeout", "last_call_timeout") if key in pairs}
