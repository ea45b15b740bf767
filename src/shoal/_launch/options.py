"""The options of `shoal run`: torchrun's, in every spelling that torchrun takes, and a few of shoal's own."""

import argparse
import math
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shoal import _settings

MASTER_PORT = 29500

# Abbreviations are torchrun's alone. Those of its newer options give way to the ones that worked before.
_OWN = ("--drop-in", "--min-ranks", "--summary", "--join-timeout")
_SINCE_TORCH_2_14 = ("--log-line-prefix-template", "--print-completion")
# Spaces around these values count.
_FREE_TEXT = ("--log-line-prefix-template", "--duplicate-stdout-filters", "--duplicate-stderr-filters")
_CANNOT_STOP = ("KILL", "STOP", "TSTP", "CONT", "CHLD", "PIPE", "SEGV", "BUS", "FPE", "ILL")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """An option that is not given is None, or False."""
    parser.usage = "shoal run [-n RANKS] [options] (script | -m module) [arguments]"
    actions = {"--help": parser._option_string_actions["--help"]}

    def option(group: Any, name: str, *aliases: str, parse: Callable[[str], Any] = str, **details: Any) -> None:
        dest = name[2:].replace("-", "_")
        if details.get("action") == "store_true":
            details["default"] = _settings.switch(variable(dest))
        else:
            text = os.environ.get(variable(dest), "")
            details["default"] = preset = (text if name in _FREE_TEXT else text.strip()) or None
            details["type"] = _naming(variable(dest), preset, parse)
        actions[name] = group.add_argument(*aliases, name, dest=dest, **details)

    def switch(group: Any, name: str, *aliases: str, help: str) -> None:
        option(group, name, *aliases, action="store_true", help=help)

    job = parser.add_argument_group("the job")
    option(job, "--nproc-per-node", "-n", "--nproc", metavar="RANKS", help="a number, cpu, gpu or auto")
    switch(job, "--module", "-m", help="run a module, as `python -m` does")
    switch(job, "--drop-in", help="run gloo and torch's RPC on shoal; with no -n, the script starts its own ranks")
    switch(job, "--no-python", help="run any program")
    switch(job, "--run-path", help="run a script with this Python, whatever else is given")
    option(job, "--max-restarts", parse=_whole(0), metavar="N", help="after a failure, start all again")
    option(job, "--min-ranks", parse=_whole(1), metavar="N", help="go on while N ranks live, and replace the others")
    option(job, "--shutdown-timeout", parse=seconds, metavar="S", help="from SIGTERM to SIGKILL (30)")
    option(job, "--signals-to-handle", parse=_signals, metavar="SIGUSR1,...", help="more signals that stop the job")
    modes = _one_of("node", "socket", "exclusive", "core-complex")
    option(job, "--numa-binding", parse=modes, metavar="MODE", help="pin ranks: node, socket, exclusive, core-complex")
    switch(job, "--virtual-local-rank", help="each rank sees only its own GPU, and has LOCAL_RANK=0")
    option(job, "--role", help="the value of ROLE_NAME")

    output = parser.add_argument_group("output")
    switch(output, "--summary", help="end with a table of where the time went")
    option(output, "--log-dir", parse=_folder, metavar="DIR", help="also keep each rank's output in files")
    option(output, "--local-ranks-filter", parse=_numbers, metavar="0,1", help="show only these ranks' output")
    option(output, "--redirects", "-r", parse=_streams, metavar="STREAMS", help="to files alone: 1, 2, 3, or 0:1,1:3")
    option(output, "--tee", "-t", parse=_streams, metavar="STREAMS", help="to files, and shown too")
    for stream in ("stdout", "stderr"):
        summary = f"copy lines with these texts to filtered_{stream}.log"
        option(output, f"--duplicate-{stream}-filters", parse=_texts, metavar="A,B", help=summary)
    option(output, "--log-line-prefix-template", metavar="TEXT", help="such as '${hostname}:${rank}: '")

    hosts = parser.add_argument_group("several hosts")
    option(hosts, "--nnodes", parse=_host_range, metavar="HOSTS", help="a number, or MIN:MAX")
    option(hosts, "--node-rank", parse=_whole(0), metavar="I", help="this host's number; left out, shoal picks one")
    option(hosts, "--master-addr", metavar="HOST", help="the name or address of host 0")
    option(hosts, "--master-port", parse=_whole(0, 65535), metavar="PORT", help=f"its port ({MASTER_PORT})")
    option(hosts, "--rdzv-endpoint", metavar="HOST:PORT", help="both in one")
    option(hosts, "--rdzv-id", metavar="ID", help="the job's name, the same on every host")
    option(hosts, "--rdzv-backend", metavar="NAME", help="static, or c10d, which ignores --node-rank")
    option(hosts, "--rdzv-conf", parse=_pairs, metavar="K=V,...", help="is_host, join_timeout, last_call_timeout")
    option(hosts, "--local-addr", metavar="HOST", help="the address at which other hosts reach this one's ranks")
    option(hosts, "--join-timeout", parse=seconds, metavar="S", help="how long to wait for the other hosts (600)")
    switch(hosts, "--standalone", help="this host alone, on any free port")

    unused = parser.add_argument_group("torchrun's, with no effect here")
    for name in ("--monitor-interval", "--start-method", "--event-log-handler", "--logs-specs", "--print-completion"):
        option(unused, name, metavar="X")

    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    # Not allow_abbrev, with which argparse refuses the script's own arguments if they look like ambiguous ones.
    for spelling, name in _spellings(list(actions)).items():
        parser._option_string_actions.setdefault(spelling, actions[name])


def variable(dest: str) -> str:
    """The variable that holds an option's default."""
    return f"PET_{dest.upper()}"


def label(dest: str) -> str:
    """How a message names an option, which the user may never have typed."""
    name = f"--{dest.replace('_', '-')}"
    return f"{name} ({variable(dest)})" if os.environ.get(variable(dest), "").strip() else name


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return value


def _spellings(names: list[str]) -> dict[str, str]:
    """Each option with underscores, and each start of one of torchrun's that fits no other."""
    full = {spelling: name for name in names for spelling in (name, f"--{name[2:].replace('-', '_')}")}
    found: dict[str, str] = {}
    for left_out in (_OWN, _OWN + _SINCE_TORCH_2_14):
        fits: dict[str, set[str]] = {}
        for spelling, name in full.items():
            for end in range(3, len(spelling)) if name not in left_out else ():
                fits.setdefault(spelling[:end], set()).add(name)
        found |= {start: fitting.pop() for start, fitting in fits.items() if len(fitting) == 1}
    return found | full


def _naming(source: str, preset: str | None, parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Makes the error for a bad default name its variable."""

    def checked(text: str) -> Any:
        try:
            return parse(text)
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentTypeError(f"in {source}, {error}" if text == preset else error) from None

    return checked


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
        return text

    return parse


def _whole(least: int, most: int = 1 << 20) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return parse


def _folder(text: str) -> Path | None:
    return Path(text) if text else None


def _numbers(text: str) -> frozenset[int] | None:
    return frozenset(map(_whole(0), text.split(","))) if text else None


def _host_range(text: str) -> tuple[int, int]:
    least, colon, most = text.partition(":")
    fewest = _whole(1)(least)
    return fewest, _whole(fewest)(most) if colon else fewest


def _pairs(text: str) -> dict[str, str]:
    pairs = (pair.partition("=") for pair in text.split(",") if pair.strip())
    return {key.strip(): value.strip() for key, _, value in pairs}


def _streams(text: str) -> dict[int | None, int]:
    """By local rank, or under None for all: the sum of 1 for stdout and 2 for stderr."""
    if ":" not in text:
        return {None: _whole(0, 3)(text or "0")}
    pairs = (pair.partition(":") for pair in text.split(","))
    return {_whole(0)(rank): _whole(0, 3)(streams) for rank, _, streams in pairs}


def _texts(text: str) -> list[str]:
    """Two commas stand for one within a text."""
    return [each.replace("\0", ",") for each in text.replace(",,", "\0").split(",") if each]


def _signals(text: str) -> list[signal.Signals]:
    names = [name.strip().upper().removeprefix("SIG") for name in text.split(",") if name.strip()]
    for name in names:
        if f"SIG{name}" not in signal.Signals.__members__ or name in _CANNOT_STOP:
            raise argparse.ArgumentTypeError(f"SIG{name} is not a signal that can stop a job, as SIGUSR1 is")
    return [signal.Signals[f"SIG{name}"] for name in names]
