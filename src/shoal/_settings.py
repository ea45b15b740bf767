"""Reads and checks the SHOAL_* environment variables. Spaces around a value do not count, and empty is unset."""

import math
import os

_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def transport() -> str:
    """SHOAL_TRANSPORT: "auto" (shared memory within a host) or "tcp"."""
    return _choice("SHOAL_TRANSPORT", ("auto", "tcp"))


def deadlock() -> str:
    """SHOAL_DEADLOCK: "raise" or "warn"."""
    return _choice("SHOAL_DEADLOCK", ("raise", "warn"))


def checks_lines() -> bool:
    """SHOAL_CHECK: "calls", or "lines" if the ranks must also agree on each collective's line and shapes."""
    return _choice("SHOAL_CHECK", ("calls", "lines")) == "lines"


def watch(default: str = "off") -> str:
    """SHOAL_WATCH: "off", "warn" or "stop", for gloo and NCCL groups."""
    return _choice("SHOAL_WATCH", ("off", "warn", "stop")) if _text("SHOAL_WATCH") else default


def interface() -> str | None:
    """SHOAL_INTERFACE: the network interface, or one of its addresses, by which other hosts reach this one."""
    return _text("SHOAL_INTERFACE")


def secret() -> bytes | None:
    """SHOAL_SECRET: what each TCP connection of the job must prove that it knows."""
    return os.environb.get(b"SHOAL_SECRET", b"").strip() or None


def etcd_password() -> str:
    """SHOAL_ETCD_PASSWORD: that of the user in an etcd:// URL."""
    return _text("SHOAL_ETCD_PASSWORD") or ""


def peer_timeout_s() -> float:
    """SHOAL_PEER_TIMEOUT: how long a peer may be silent before it counts as lost."""
    text = _text("SHOAL_PEER_TIMEOUT") or "60"
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 1:
        raise ValueError(f"SHOAL_PEER_TIMEOUT is {text!r}. Set it to a number of seconds, 1 or more, such as 60.")
    return seconds


def drop_in() -> bool:
    """SHOAL_DROP_IN: how `shoal.drop_in()` and `shoal run --drop-in` reach the processes that they start."""
    return switch("SHOAL_DROP_IN")


def run_port() -> int | None:
    """SHOAL_RUN_PORT: how `shoal run` tells the ranks of a job on one host that the store there is its own."""
    text = _text("SHOAL_RUN_PORT")
    return int(text) if text and text.isdecimal() else None


def membership_file() -> str | None:
    """SHOAL_RUN_SEAT: how `shoal run --min-ranks` tells a rank where to report who is in the job."""
    return os.environ.get("SHOAL_RUN_SEAT") or None


def run_hub() -> str | None:
    """SHOAL_RUN_HUB: how `shoal run --min-ranks` tells the ranks that more hosts may come, and to which address."""
    return _text("SHOAL_RUN_HUB")


def summary_folder() -> str | None:
    """SHOAL_RUN_SUMMARY: how `shoal run --summary` tells a rank where to keep its totals."""
    return os.environ.get("SHOAL_RUN_SUMMARY") or None


def check() -> None:
    """Raises ValueError for the first setting with a bad value."""
    transport()
    deadlock()
    checks_lines()
    watch()
    peer_timeout_s()
    drop_in()


def switch(name: str) -> bool:
    """A variable that is on or off, and off if it is unset."""
    return _choice(name, _OFF + _ON) in _ON


def _text(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _choice(name: str, choices: tuple[str, ...]) -> str:
    """The variable's value, or the first choice if it is unset."""
    value = (_text(name) or choices[0]).lower()
    if value not in choices:
        allowed = f"{', '.join(choices[:-1])} or {choices[-1]}"
        raise ValueError(f"{name} is {os.environ[name]!r}. Set it to {allowed}, or unset it.")
    return value
