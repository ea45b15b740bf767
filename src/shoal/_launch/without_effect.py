"""What torchrun would act on and shoal does not. The launcher says so of each, and drops nothing in silence."""

import argparse
import os
import sys

from shoal._launch import options
from shoal._wording import printable

_NO_POLLING = "nothing is polled"
_HEARTBEATS = "SHOAL_PEER_TIMEOUT sets how long a host may be silent"

# Each with why, and with the value that describes what shoal does anyway.
_OPTIONS = {
    "monitor_interval": (_NO_POLLING, None),
    "start_method": ("each rank is a new process", "spawn"),
    "event_log_handler": ("shoal records no torchelastic events", "null"),
    "logs_specs": ("the launcher loads no plug-ins; see --log-dir", "default"),
}
_RENDEZVOUS_KEYS = {
    **dict.fromkeys(("read_timeout", "heartbeat_timeout"), _HEARTBEATS),
    **dict.fromkeys(("keep_alive_interval", "keep_alive_max_attempt"), _HEARTBEATS),
    **dict.fromkeys(("join_timeout", "timeout"), "another option sets the same timeout"),
    "close_timeout": "launchers wait for each other for as long as a rank runs",
    "store_type": "launchers always meet over TCP",
    "rank": "use --node-rank",
}
_VARIABLES = {
    "TORCH_ELASTIC_WORKER_IDENTICAL": "host 0 numbers all ranks in one step",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "the launcher always serves the env:// store",
    "TORCHELASTIC_ERROR_FILE": "each rank gets a file of its own, and the first cause goes to stderr",
    **dict.fromkeys(("TORCHELASTIC_ENABLE_FILE_TIMER", "TORCHELASTIC_TIMER_FILE"), "the launcher serves no timers"),
    "TORCHELASTIC_HEALTH_CHECK_PORT": "the launcher serves no health check",
    "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT": _NO_POLLING,
}
_READ = ("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
# An outer launcher sets these for its ranks. They are not settings, and torchrun too replaces them.
_INHERITED = ("RESTART_COUNT", "MAX_RESTARTS", "RUN_ID", "USE_AGENT_STORE", "SIGNALS_TO_HANDLE")


def say(what: str, why: str) -> None:
    print(f"shoal: {printable(what)} has no effect: {why}", file=sys.stderr, flush=True)


def say_if_given(args: argparse.Namespace, why: str, *dests: str) -> None:
    for dest in dests:
        if (value := getattr(args, dest)) is not None and value is not False and value != "":
            say(options.label(dest), why)


def say_of_rendezvous_keys(conf: dict[str, str]) -> None:
    """`conf` is what nothing has used. A value is never shown, as it may be a secret."""
    for key, value in conf.items():
        if (key, value.lower()) != ("store_type", "tcp"):
            why = _RENDEZVOUS_KEYS.get(key, "shoal reads is_host, join_timeout, timeout and last_call_timeout")
            say(f"{key} in {options.label('rdzv_conf')}", why)


def say_of_the_rest(args: argparse.Namespace) -> None:
    """The options and variables that never have an effect."""
    for dest, (why, usual) in _OPTIONS.items():
        if getattr(args, dest) != usual:
            say_if_given(args, why, dest)
    known = {*map(options.variable, vars(args)), *_READ, *(f"TORCHELASTIC_{name}" for name in _INHERITED)}
    for name, value in sorted(os.environ.items()):
        is_torchruns = name in _VARIABLES or name.startswith(("PET_", "TORCH_ELASTIC_", "TORCHELASTIC_"))
        if is_torchruns and name not in known and value.strip():
            say(name, _VARIABLES.get(name, "`shoal run` has no such setting"))
