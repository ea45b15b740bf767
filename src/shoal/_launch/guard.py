"""Ensures that no process of the job outlives the launcher.

The launcher is two processes. The one that the user started only passes signals on. Its child, the
supervisor, works in a session of its own, out of reach of a signal to the launcher's process group. Both
adopt orphans (as subreapers), so whichever survives the other finds every descendant and kills it.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from shoal._errors import Error
from shoal._launch.failures import signal_name

STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
PASSING = (signal.SIGUSR1, signal.SIGUSR2)
_RELAYED = (*PASSING, signal.SIGWINCH, signal.SIGTSTP, signal.SIGCONT)
_PR_SET_CHILD_SUBREAPER = 36
_KILL_TIMEOUT_S = 10  # a process that is stuck in the kernel may never end


def run_guarded(supervise: Callable[[int, Path], int], stop_signals: Sequence[int]) -> int:
    """Runs `supervise(signal_pipe, scratch_folder)` in the supervisor, and returns its exit code.

    The pipe carries a byte for each signal that the launcher gets, and closes when the launcher dies.
    """
    inherited = _children()  # such as the `tee` of `shoal run ... > >(tee log)`
    scratch = Path(tempfile.mkdtemp(prefix="shoal-run-"))
    signal_pipe, signals = os.pipe()
    _adopt_orphans()
    # One that is ignored, as under nohup, stays so.
    relayed = [number for number in (*stop_signals, *_RELAYED) if signal.getsignal(number) != signal.SIG_IGN]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, relayed)
    for number in relayed:
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, the ranks do not inherit this
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    supervisor = os.fork()
    if supervisor == 0:
        os.close(signals)
        os.setsid()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os._exit(_as_supervisor(lambda: supervise(signal_pipe, scratch), scratch))
    os.set_blocking(signals, False)
    signal.set_wakeup_fd(signals, warn_on_full_buffer=False)
    if signal.SIGTSTP in relayed:
        signal.signal(signal.SIGTSTP, lambda *_: os.kill(os.getpid(), signal.SIGSTOP))
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    code = os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1])
    if code >= 0:
        return code
    kill_descendants(lambda: {pid for pid in _children() - inherited if os.getsid(pid) != os.getsid(0)})
    shutil.rmtree(scratch, ignore_errors=True)
    print(f"shoal: the launcher was killed by {signal_name(-code)}, and its ranks with it", file=sys.stderr)
    return 128 - code


def spawn(
    command: list[str], variables: dict[str, str], out: int, err: int, passed: list[int], cpus: list[int] | None = None
) -> int:
    """Starts a child in a process group of its own, and returns its pid."""
    with contextlib.ExitStack() as undo:
        if cpus:  # the child inherits this thread's affinity, and so never runs or allocates elsewhere
            undo.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
            os.sched_setaffinity(0, cpus)
        process = subprocess.Popen(command, env=variables, stdout=out, stderr=err, pass_fds=passed, process_group=0)
    process.returncode = 0  # the launcher reaps its children itself, and Popen must not
    return process.pid


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def signal_children(number: int) -> None:
    for pid in _children():
        with contextlib.suppress(PermissionError):
            os.kill(pid, number)


def _as_supervisor(supervise: Callable[[], int], scratch: Path) -> int:
    try:
        try:
            _adopt_orphans()
            return supervise()
        finally:
            kill_descendants()
            shutil.rmtree(scratch, ignore_errors=True)
    except (Error, OSError) as error:
        with contextlib.suppress(OSError):
            print(f"shoal run: {error}", file=sys.stderr, flush=True)
    except BaseException:
        traceback.print_exc()
    return 1


def _adopt_orphans() -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot adopt the orphans of the ranks")


def _children() -> set[int]:
    if not has_children():
        return set()
    import psutil

    return {child.pid for child in psutil.Process().children()}


def kill_descendants(find: Callable[[], set[int]] = _children) -> None:
    """Kills generation after generation, since the children of each become this process's own.

    Only a child's pid is safe from reuse.
    """
    deadline = time.monotonic() + _KILL_TIMEOUT_S
    while (children := find()) and time.monotonic() < deadline:
        for pid in children:
            with contextlib.suppress(PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)
        for pid in children:
            os.waitpid(pid, os.WNOHANG)
