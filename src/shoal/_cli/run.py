"""`shoal run`: torchrun's command line, checked and turned into a Spec."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from shoal import _drop_in, _host, _settings
from shoal._launch import devices, guard, options, without_effect
from shoal._launch.options import add_arguments, label
from shoal._launch.spec import STDERR, STDOUT, Binding, Output, Spec
from shoal._net import addresses, names
from shoal._net.addresses import LOOPBACK_V4, split_endpoint

__all__ = ["add_arguments", "main"]

MAX_RANKS_PER_HOST = 4096

_RENDEZVOUS_PORT = 29400
_LOOKUP_S = 10
_YES, _NO = ("1", "true", "t", "yes", "y"), ("0", "false", "f", "no", "n")  # torchrun's
_WITHOUT_A_LAUNCHER = ("command", "words", "drop_in", "module", "no_python", "run_path", "nnodes", "standalone")


class _Hub(NamedTuple):
    address: str = LOOPBACK_V4
    port: int = 0
    port_may_change: bool = False


def main(args: argparse.Namespace) -> int:
    _settings.check()
    if args.print_completion:
        raise ValueError("--print-completion is torchrun's: shoal has no completion script. Use --help.")
    if args.drop_in and args.nproc_per_node is None and max(args.nnodes or [1]) == 1:
        _become_the_script(args)
    spec = to_spec(args)
    without_effect.say_of_the_rest(args)
    _drop_in.pass_to_ranks(asked=args.drop_in)
    # asyncio imports ssl if it can, which is nearly a tenth of the launcher's start. The launcher has no use for it.
    sys.modules.setdefault("ssl", None)  # type: ignore[arg-type]
    from shoal._launch.job import launch

    return launch(spec)


def _become_the_script(args: argparse.Namespace) -> None:
    """It starts its own ranks, which a launcher's RANK and store would mislead."""
    why = "without -n, --drop-in leaves the job to the script"
    if args.summary:
        raise ValueError(f"--summary needs -n: {why}.")
    python, command = _command(args)
    without_effect.say_if_given(args, why, *(dest for dest in vars(args) if dest not in _WITHOUT_A_LAUNCHER))
    _drop_in.pass_to_ranks(asked=True)
    command = [python, *command] if python else command
    os.execvp(command[0], command)


def to_spec(args: argparse.Namespace) -> Spec:
    python, command = _command(args)
    ranks = _count_ranks(args.nproc_per_node or "1")
    min_hosts, max_hosts = args.nnodes or (1, 1)
    hub = _hub(args, one_host=max_hosts == 1)
    conf = dict(args.rdzv_conf or {})
    is_host = _is_host(conf.pop("is_host", None))
    join_timeout_s = args.join_timeout or _take_seconds(conf, "join_timeout") or _take_seconds(conf, "timeout")
    last_call_s = _take_seconds(conf, "last_call_timeout")
    without_effect.say_of_rendezvous_keys(conf)
    return Spec(
        command=command,
        python=python,
        ranks=ranks,
        min_hosts=min_hosts,
        max_hosts=max_hosts,
        host_index=_host_index(args, max_hosts, is_host),
        may_be_host_0=is_host is not False,
        address=hub.address,
        port=hub.port,
        port_may_change=hub.port_may_change,
        interface=_interface(args, one_host=max_hosts == 1),
        run_id=args.rdzv_id,
        role="default" if args.role is None else args.role,
        max_restarts=args.max_restarts or 0,
        min_ranks=args.min_ranks or 0,
        join_timeout_s=join_timeout_s or 600,
        last_call_s=30 if last_call_s is None else last_call_s,
        shutdown_timeout_s=_shutdown_timeout_s(args),
        stop_signals=_stop_signals(args),
        summary=args.summary,
        binding=_bind(args.numa_binding, ranks) if args.numa_binding else None,
        gpus=_visible_gpus(ranks) if args.virtual_local_rank else None,
        output=_output(args, ranks),
        log_dir=_log_dir(args),
    )


def _command(args: argparse.Namespace) -> tuple[str | None, list[str]]:
    """The interpreter, if any, and what it runs."""
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        raise ValueError("name a script to run, as in `shoal run -n 4 train.py`.")
    python = sys.executable if args.run_path else os.environ.get("PYTHON_EXEC") or sys.executable
    if args.run_path:
        without_effect.say_if_given(args, "--run-path runs a Python script", "module", "no_python")
    elif args.module and args.no_python:
        raise ValueError("-m runs a Python module, so it does not go with --no-python.")
    elif args.module:
        return python, ["-m", *words]
    elif args.no_python:
        if not shutil.which(words[0]):
            raise ValueError(f"{words[0]} is not a program that can be run.")
        return None, words
    if not os.path.exists(words[0]):
        raise ValueError(f"there is no script {words[0]}. A module needs -m, and another program --no-python.")
    return python, words


def _hub(args: argparse.Namespace, *, one_host: bool) -> _Hub:
    if args.standalone and not one_host:
        raise ValueError(f"{label('standalone')} means one host. Leave it out to use --nnodes.")
    is_foreign = args.rdzv_backend not in (None, "", "static", "c10d")
    if is_foreign and not one_host:
        raise ValueError(
            f"{label('rdzv_backend')} is {args.rdzv_backend!r}, but shoal's launchers meet at host 0. Use c10d, with "
            "one of the job's hosts as the --rdzv-endpoint. The ranks can still meet in etcd, by the init method etcd://."
        )
    if args.standalone or is_foreign:
        unused = ["rdzv_backend"] * is_foreign + ["rdzv_endpoint", "master_addr", "master_port"]
        without_effect.say_if_given(args, "this host runs alone, on a free port", *unused)
        return _Hub()
    if args.rdzv_endpoint:
        address, port = split_endpoint(args.rdzv_endpoint.strip(), _RENDEZVOUS_PORT)
        agree = {"master_addr": args.master_addr == address, "master_port": args.master_port == port}
        without_effect.say_if_given(args, "--rdzv-endpoint overrides it", *(dest for dest in agree if not agree[dest]))
    else:
        address = args.master_addr and args.master_addr.strip("[]")
        port = args.master_port if args.master_port is not None else 0 if one_host else options.MASTER_PORT
        if address and address.count(":") == 1:
            raise ValueError(f"{label('master_addr')} takes no port. Use --rdzv-endpoint {address}.")
    if not one_host and port == 0:
        raise ValueError(f"several hosts must agree on a port, so it cannot be 0. Try {options.MASTER_PORT}.")
    return _Hub(address or LOOPBACK_V4, port, one_host and bool(args.rdzv_endpoint))


def _is_host(text: str | None) -> bool | None:
    if text is not None and text.lower() not in _YES + _NO:
        raise ValueError(f"is_host in {label('rdzv_conf')} is {text!r}. Set it to 1 on one host, and to 0 on the rest.")
    return None if text is None else text.lower() in _YES


def _host_index(args: argparse.Namespace, hosts: int, is_host: bool | None) -> int | None:
    index: int | None = args.node_rank
    if args.standalone or args.rdzv_backend not in (None, "", "static"):
        if index:
            without_effect.say(label("node_rank"), "only the static --rdzv-backend lets hosts choose their numbers")
        index = None
    if index is not None and index >= hosts:
        raise ValueError(f"{label('node_rank')} is {index}, but with --nnodes {hosts} the last is {hosts - 1}.")
    if hosts == 1 and is_host is False:
        without_effect.say(f"is_host in {label('rdzv_conf')}", "the job has no other host")
    elif is_host is not None and index is not None and is_host != (index == 0):
        raise ValueError(
            f"is_host in {label('rdzv_conf')} is {int(is_host)}, but {label('node_rank')} is {index}. Host 0 is the "
            "one that hosts the rendezvous, so leave one of the two out."
        )
    return 0 if is_host else index


def _interface(args: argparse.Namespace, *, one_host: bool) -> str | None:
    """The address in --local-addr, if the ranks can listen there for other hosts."""
    if not args.local_addr:
        return None
    if one_host or _settings.interface():
        why = "the job has no other host" if one_host else "SHOAL_INTERFACE overrides it"
    else:
        try:
            for address in names.resolve(args.local_addr.strip().strip("[]"), _LOOKUP_S):
                if not addresses.is_loopback(address) and addresses.is_own(address):
                    return address
            why = f"{args.local_addr!r} is no outward address of this host, so the ranks use their route to host 0"
        except OSError as error:
            why = f"{error}, so the ranks use their route to host 0"
    without_effect.say(label("local_addr"), why)
    return None


def _take_seconds(conf: dict[str, str], key: str) -> float | None:
    return _seconds(conf.pop(key), f"{key} in {label('rdzv_conf')}") if key in conf else None


def _shutdown_timeout_s(args: argparse.Namespace) -> float:
    if args.shutdown_timeout is not None:
        return float(args.shutdown_timeout)
    name = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
    return _seconds(os.environ.get(name, "").strip() or "30", name)


def _seconds(text: str, source: str) -> float:
    try:
        return options.seconds(text)
    except argparse.ArgumentTypeError as error:
        raise ValueError(f"{source}: {error}.") from None


def _stop_signals(args: argparse.Namespace) -> list[signal.Signals]:
    """Left out of torchrun's list, a usual one would kill the launcher. Here it still stops the job in good order."""
    return list(dict.fromkeys([*guard.STOPPING, *(args.signals_to_handle or ())]))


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


def _visible_gpus(ranks: int) -> list[str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = list(map(str, range(ranks))) if visible is None else [gpu.strip() for gpu in visible.split(",")]
    if len(gpus) < ranks:
        raise ValueError(
            f"{label('virtual_local_rank')} gives each of the {ranks} ranks a GPU of its own, but "
            f"CUDA_VISIBLE_DEVICES is {visible!r}. List more there, or start fewer ranks."
        )
    return gpus


def _output(args: argparse.Namespace, ranks: int) -> Output:
    def streams(setting: dict[int | None, int] | None, local_rank: int) -> int:
        return setting.get(local_rank, setting.get(None, 0)) if setting else 0

    has_files = args.log_dir != Path(os.devnull)
    shown = []
    for local_rank in range(ranks):
        hidden = streams(args.redirects, local_rank) & ~streams(args.tee, local_rank) if has_files else 0
        is_shown = args.local_ranks_filter is None or local_rank in args.local_ranks_filter
        shown.append({stream for stream in (STDOUT, STDERR) if is_shown and not hidden & stream})
    filters = {STDOUT: args.duplicate_stdout_filters or [], STDERR: args.duplicate_stderr_filters or []}
    prefix = args.log_line_prefix_template or os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
    return Output(shown, filters, prefix or None)


def _log_dir(args: argparse.Namespace) -> Path | None:
    """As in torchrun, the options that need files get a temporary folder if none is given."""
    needy = [dest for dest in ("redirects", "tee") if any((getattr(args, dest) or {}).values())]
    needy += [dest for dest in ("duplicate_stdout_filters", "duplicate_stderr_filters") if getattr(args, dest)]
    folder: Path | None = args.log_dir
    if folder == Path(os.devnull):
        without_effect.say_if_given(args, f"--log-dir is {os.devnull}", *needy)
        return None
    if needy and not folder:
        folder = Path(tempfile.mkdtemp(prefix="shoal-logs-"))
        print(f"shoal: the ranks' output is kept in {folder}; --log-dir chooses the place", file=sys.stderr, flush=True)
    return folder
