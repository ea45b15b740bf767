"""Exit, fork and signals, in fresh interpreters. None of this imports torch."""

import faulthandler
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from shoal._lifecycle import signals
from tests.support.ranks import run_ranks

PROGRAM = """
import atexit, multiprocessing, os, signal, sys, threading, time
from shoal._lifecycle import exits, forks, status
from shoal.checkpoint import _background

def say(word):
    os.write(1, f"{{word}} ".encode())

{top}

def main():
{body}

if __name__ == "__main__":
    if sys.argv[1] == "script":
        main()
    else:
        child = multiprocessing.get_context(sys.argv[1]).Process(target=main)
        child.start()
        child.join()
        sys.exit(child.exitcode)
"""
STAGES = """
for stage in reversed(exits.Stage):
    exits.at_exit(stage, lambda name=stage.name: say(name))
"""
AT_EXIT = """
ending = threading.Event()
def start(work):
    with _background.exclusive():
        future = _background.start(lambda: (ending.wait(), work()), "the-place")
    exits.at_exit(exits.Stage.SAVES, ending.set)
    return future
"""
TELL = "exits.at_exit(exits.Stage.MESH, lambda: say(repr(exits.exception_in_flight())))"
ENDINGS = {"pass": 0, "sys.exit(0)": 0, "sys.exit(3)": 3, "raise ValueError('bug')": 1}
ALWAYS = ["SAVES", "CALLS", "MESH", "STORES"]

every_start = pytest.mark.parametrize("start", ["script", "fork", "forkserver", "spawn"])


@pytest.fixture
def run(tmp_path):
    def run(*parts, start="script", top=""):
        """The words that the program says, its exit status, and its stderr."""
        body = textwrap.indent("\n".join(map(textwrap.dedent, parts)), "    ")
        (tmp_path / "main.py").write_text(PROGRAM.format(top=top, body=body))
        done = subprocess.run([sys.executable, tmp_path / "main.py", start], capture_output=True, text=True, timeout=60)
        return done.stdout.split(), done.returncode, done.stderr

    return run


@every_start
@pytest.mark.parametrize("ending", ENDINGS)
def test_the_stages_run_in_order_however_the_process_ends(run, start, ending):
    said, code, _ = run(STAGES, ending, start=start)
    ran = list(dict.fromkeys(said))
    assert ran[:4] == ALWAYS and code == ENDINGS[ending]
    if code == 0 or start in ("script", "spawn"):
        assert ran[4:] == (["GLOO", "SERVERS"] if start.startswith("fork") else [])


def test_within_a_stage_the_last_clean_up_runs_first_and_one_that_raises_stops_no_other(run):
    body = """
    exits.at_exit(exits.Stage.MESH, lambda: say("later"))
    for cleanup in (lambda: say("first"), lambda: 1 / 0, lambda: say("last")):
        exits.at_exit(exits.Stage.CALLS, cleanup)
    """
    said, _, errors = run(body)
    assert said == ["last", "first", "later"] and "ZeroDivisionError" in errors and "Traceback" not in errors


@every_start
def test_a_thread_that_outlives_the_main_one_can_still_communicate(run, start):
    body = 'threading.Thread(target=lambda: (threading.main_thread().join(), say("thread"))).start()'
    said, _, _ = run(STAGES, body, start=start)
    assert list(dict.fromkeys(said))[:3] == ["SAVES", "thread", "CALLS"]


@every_start
def test_peers_hear_of_a_fatal_exception_before_python_waits_for_its_threads(run, start):
    body = """
    told = threading.Event()
    exits.at_exit(exits.Stage.MESH, lambda: (say(repr(exits.exception_in_flight())), told.set()))
    threading.Thread(target=told.wait).start()
    raise KeyError(7)
    """
    assert run(body, start=start)[0][0] == "KeyError(7)"


@pytest.mark.parametrize("start", ["fork", "forkserver", "spawn"])
@pytest.mark.parametrize(
    ("ending", "told"),
    [
        ("raise KeyError(7)", "KeyError(7)"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt()"),
        ("sys.exit(3)", "SystemExit(3)"),
        ("try: {}[7]\nexcept KeyError: sys.exit(1)", "KeyError(7)"),  # as torch's spawn does
        ("try: {}[7]\nexcept KeyError: sys.exit(0)", "None"),
        ("try: {}[7]\nexcept KeyError: pass", "None"),
    ],
)
def test_peers_hear_what_ended_a_child_of_multiprocessing(run, start, ending, told):
    assert set(run(TELL, ending, start=start)[0]) == {told}


def test_they_hear_it_from_a_child_that_used_shoal_while_it_imported_the_main_module(run):
    said, _, _ = run(TELL, "raise KeyError(7)", start="spawn", top="exits.at_exit(exits.Stage.STORES, int)")
    assert set(said) == {"KeyError(7)"}


def test_an_exception_that_the_parent_was_handling_is_not_the_childs(run):
    body = f"""
    try:
        raise KeyError(7)
    except KeyError:
        child = multiprocessing.get_context("fork").Process(target=lambda: {TELL})
        child.start()
        child.join()
    """
    assert set(run(body)[0]) == {"None"}


@every_start
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_background_save_ends_first_and_its_failure_turns_only_0_into_1(run, start, ending):
    work = 'start(lambda: (time.sleep(0.05), say("saving"), 1 / 0))'
    said, code, errors = run(
        AT_EXIT, 'exits.at_exit(exits.Stage.CALLS, lambda: say("CALLS"))', work, ending, start=start
    )
    assert said[:2] == ["saving", "CALLS"] and code == (ENDINGS[ending] or 1)
    assert ("exiting with status 1, because the background save to the-place failed" in errors) != bool(ENDINGS[ending])


@pytest.mark.parametrize("start", ["script", "fork"])
@pytest.mark.parametrize(
    ("then", "code"),
    [
        ("future.exception()", 0),
        ("try: future.result()\nexcept ZeroDivisionError: pass", 0),
        ("future.add_done_callback(lambda done: done.exception())", 0),
        ("_background.wait(); start(lambda: None).result()", 1),
        ("import concurrent.futures; concurrent.futures.wait([future])", 1),
    ],
)
def test_a_failure_counts_until_the_future_has_handed_it_over(run, start, then, code):
    assert run(AT_EXIT, "future = start(lambda: 1 / 0); ending.set()", then, start=start)[1] == code


def test_a_child_does_not_inherit_its_parents_failure(run):
    body = """
    status.add_failure("key", "of the parent")
    if not os.fork():
        sys.exit(0)
    say(os.wait()[1])
    """
    assert run(body)[:2] == (["0"], 1)


@pytest.mark.parametrize(("work", "said", "code"), [('say("saved")', ["saved"], 0), ("1 / 0", [], 1)])
def test_a_save_that_starts_in_an_exit_handler_is_finished(run, work, said, code):
    body = f'atexit.register(_background.start, lambda: (time.sleep(0.1), {work}), "the-place")'
    assert run(body)[:2] == (said, code)


def test_an_exit_that_gives_up_on_a_save_is_no_success(run):
    body = """
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(0))
    signal.setitimer(signal.ITIMER_REAL, 0.5, 0.2)
    _background.start(threading.Event().wait, "the-place")
    """
    _, code, errors = run(body)
    assert code == 1 and "was interrupted" in errors


def test_a_forked_child_closes_sockets_and_then_runs_every_callback_in_order(run):
    body = """
    import socket
    sock = forks.new_socket(socket.AF_UNIX)
    for callback in (lambda: say(sock.fileno()), lambda: 1 / 0, lambda: say("last")):
        forks.in_child(callback)
    if not os.fork():
        forks.close(forks.new_socket(socket.AF_UNIX))  # the lock is free
        os._exit(0)
    os.wait()
    say(sock.fileno() > 0)
    """
    assert run(body)[0] == ["-1", "last", "True"]


def test_deferred_handlers_each_run_at_the_end_even_if_one_raises():
    def main(rank):
        events = []
        signal.signal(signal.SIGUSR1, lambda *_: (events.append("first"), 1 / 0))
        signal.signal(signal.SIGUSR2, second := lambda *_: events.append("second"))
        with pytest.raises(ZeroDivisionError), signals.deferred():
            with signals.deferred():
                for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGUSR1):
                    signal.raise_signal(number)
            events.append("end")
        assert signal.getsignal(signal.SIGUSR2) is second
        return events

    assert run_ranks(1, main) == [["end", "first", "second"]]


@pytest.mark.parametrize(
    ("stop", "calls"),
    [
        (lambda: None, 3),
        (lambda: signal.signal(signal.SIGALRM, signal.SIG_IGN), 1),
        (lambda: signal.setitimer(signal.ITIMER_REAL, 0), 1),
    ],
)
def test_a_deferred_handler_runs_as_often_as_it_would_have(stop, calls):
    def main(rank):
        callers = []
        signal.signal(signal.SIGALRM, lambda _, frame: (callers.append(frame.f_code.co_name), stop()))
        signal.setitimer(signal.ITIMER_REAL, 600, 600)
        with signals.deferred():
            for _ in range(3):
                signal.raise_signal(signal.SIGALRM)
        return callers

    assert run_ranks(1, main) == [["main"] * calls]


def test_ctrl_c_and_a_forked_childs_signals_are_not_deferred():
    def main(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
        with signals.deferred():
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
            if not (child := os.fork()):
                signal.raise_signal(signal.SIGTERM)
                os._exit(0)
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert run_ranks(1, main) == [7]


def test_deferring_leaves_a_native_handler_in_place(tmp_path):
    def main(rank):
        signal.signal(signal.SIGUSR1, lambda *_: None)
        with open(tmp_path / "stacks", "w") as file:
            faulthandler.register(signal.SIGUSR1, file, chain=True)
            with signals.deferred():
                pass
            signal.raise_signal(signal.SIGUSR1)

    run_ranks(1, main)
    assert "most recent call first" in (tmp_path / "stacks").read_text()
