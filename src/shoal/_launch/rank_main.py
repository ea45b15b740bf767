"""Runs a rank's script as `python script` would, and tells the launcher how it ends.

The launcher runs this file by its path, as `rank_main.py EVENTS TERMINAL script args`. The first two are
file descriptors: a socket to the launcher, and the launcher's own stdout. An event (`RankEvent` in rank.py) is a
line of JSON and not a frame, because faulthandler writes its plain text to the same socket.
Imports here slow down every rank's start, and must not include shoal: the rank's interpreter may not have it.
"""

import _thread
import builtins
import faulthandler
import os
import sys
import time
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType

# How gloo, NCCL, torch's RPC and torch's store say that a peer is gone.
_LOST_PEER_WORDS = (
    "Connection closed by peer",
    "Connection reset by peer",
    "Broken pipe",
    "remote process exited",
    "Connection was likely closed",
    "eof (this error originated at tensorpipe",
)
_MAX_DETAIL_CHARACTERS = 100_000
_MAX_MESSAGE_CHARACTERS = 300


class _Launcher:
    """This rank's connection to its launcher. A forked child inherits it, and does not use it."""

    def __init__(self, events: int, terminal: int) -> None:
        self._events = events
        self._terminal = terminal
        self._pid = os.getpid()
        self._main_thread = _thread.get_ident()
        self._prefix = f"[{os.environ['RANK']}] "
        self._plain_input = builtins.input
        self._reported: BaseException | None = None
        os.set_inheritable(events, False)
        os.set_inheritable(terminal, False)
        faulthandler.enable(events, all_threads=False)
        os.register_at_fork(after_in_child=self._dump_crashes_to_stderr)

    def report_end(self, error: BaseException) -> bool:
        """Returns whether the launcher has the error, and so will print it."""
        at = time.monotonic()
        if isinstance(error, SystemExit):
            code = error.code or 0
            code, detail = (code & 0xFF, "") if isinstance(code, int) else (1, str(code))
            what, message = f"exited with code {code}", detail
        else:
            code = 130 if isinstance(error, KeyboardInterrupt) else 1
            what, (message, detail) = f"raised {_class_name(error)}", _describe(error)
        if code == 0:
            return False
        if exits := sys.modules.get("shoal._lifecycle.exits"):
            exits.finish_saves()  # the report has every rank killed, which would destroy a background checkpoint
        if len(detail) > _MAX_DETAIL_CHARACTERS:
            half = _MAX_DETAIL_CHARACTERS // 2
            detail = f"{detail[:half]}\n[cut]\n{detail[-half:]}"
        message = message.strip().partition("\n")[0]
        message = message if len(message) <= _MAX_MESSAGE_CHARACTERS else f"{message[:_MAX_MESSAGE_CHARACTERS]}..."
        failure = {"what": what, "code": code, "at": at, "message": message, "detail": detail}
        if self._send("Failure", **failure, **_side(error), consequence=_follows_a_lost_peer(error)):
            self._reported = error
        return self._reported is error

    def excepthook(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if error is not self._reported:
            sys.__excepthook__(kind, error, trace)

    def input(self, prompt: object = "", /) -> str:
        """Replaces `input`, which pdb's prompt also calls, so that one rank at a time gets the terminal."""
        debugger = sys._getframe(1).f_globals.get("__name__") in ("cmd", "pdb")
        interactive = (bool(prompt) or os.isatty(0)) and _thread.get_ident() == self._main_thread
        if not (debugger or interactive) or not self._send("PromptStarts", debugger=debugger):
            return self._plain_input(prompt)
        try:
            os.read(self._events, 1)
            return self._input_on_the_terminal(f"{self._prefix}{prompt}")
        finally:
            self._send("PromptEnds")

    def _input_on_the_terminal(self, prompt: str) -> str:
        relayed = {stream: os.dup(stream) for stream in (1, 2)}
        try:
            for stream in relayed:
                os.dup2(self._terminal, stream)
            return self._plain_input(prompt)
        finally:
            for stream, copy in relayed.items():
                os.dup2(copy, stream)
                os.close(copy)

    def _send(self, kind: str, **fields: object) -> bool:
        import json

        if os.getpid() != self._pid:
            return False
        line = json.dumps({"type": kind, **fields}).encode() + b"\n"
        try:
            while line:
                line = line[os.write(self._events, line) :]
        except OSError:
            return False
        return True

    @staticmethod
    def _dump_crashes_to_stderr() -> None:
        if faulthandler.is_enabled():
            faulthandler.enable(2, all_threads=False)


def _class_name(error: BaseException) -> str:
    kind = type(error)
    return kind.__name__ if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}.{kind.__name__}"


def _describe(error: BaseException) -> tuple[str, str]:
    """The error's message, and its traceback from the script's first frame on."""
    import traceback

    described = traceback.TracebackException(type(error), error, _from_the_script(error))
    return str(described), "".join(described.format())


def _side(error: BaseException) -> dict[str, object]:
    """For an error that every rank of a group raises: where this one was, and whether it is among the odd ones."""
    import traceback

    shared = next((each for each in _chain(error) if _class_name(each) in ("shoal.Mismatch", "shoal.Deadlock")), None)
    if shared is None:
        return {}
    stack = "".join(traceback.format_tb(_from_the_script(shared)))[-_MAX_DETAIL_CHARACTERS:]
    return {"stack": stack, "odd": os.environ.get("RANK", "") in map(str, getattr(shared, "ranks", ()))}


def _from_the_script(error: BaseException) -> TracebackType | None:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>"):
        trace = trace.tb_next
    return trace


def _chain(error: BaseException | None) -> list[BaseException]:
    """An error and its causes, as far as one that a regroup has dealt with."""
    found: list[BaseException] = []
    while error is not None and not any(error is each for each in found) and not getattr(error, "_overcome", False):
        found.append(error)
        error = error.__cause__ or error.__context__
    return found


def _follows_a_lost_peer(error: BaseException) -> bool:
    for each in _chain(error):
        if any(kind.__name__ == "PeerLost" for kind in type(each).__mro__):
            return True
        message = each.args[0] if isinstance(each, RuntimeError) and each.args else None
        if isinstance(message, str) and any(words in message for words in _LOST_PEER_WORDS):
            return True
    return False


def _run(words: list[str]) -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    if sys.version_info < (3, 14):  # later ones compute them on demand, unless they are set
        main.__annotations__ = {}
    if words[0] == "-m":
        sys.argv[:] = ["-m", *words[2:]]
        _search_first(os.getcwd())
        _run_module(words[1], alter_argv=True)
        return
    sys.argv[:] = words
    path = os.path.abspath(words[0])
    if os.path.isdir(path) or path.endswith((".zip", ".pyz")):
        sys.path.insert(0, path)
        _run_module("__main__", alter_argv=False)
        return
    _search_first(os.path.dirname(os.path.realpath(path)))
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _run_module(name: str, *, alter_argv: bool) -> None:
    """What the interpreter itself calls. runpy's public functions would leave another module as __main__."""
    import runpy

    runpy._run_module_as_main(name, alter_argv)  # type: ignore[attr-defined]


def _search_first(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path.insert(0, folder)


def main() -> None:
    if not sys.flags.safe_path:
        del sys.path[0]  # this file's folder
    launcher = _Launcher(int(sys.argv[1]), int(sys.argv[2]))
    sys.excepthook = launcher.excepthook
    builtins.input = launcher.input
    try:
        _run(sys.argv[3:])
    except BaseException as error:
        if launcher.report_end(error) and isinstance(error, SystemExit) and not isinstance(error.code, int):
            raise SystemExit(1) from None  # or every rank would print the message
        raise


if __name__ == "__main__":
    main()
