"""The first cause, restarts, signals, and what is left running afterwards."""

import os
import signal

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal import _wording
from tests.launch.launchers import is_alive
from tests.support.ranks import wait_until

# Rank 2 leaves only after the others have failed for want of it, which is the order that misleads.
PEERS_FAIL_FIRST = """
    import atexit, logging, shoal
    if rank != 2:
        atexit.register(Path(f"gone{rank}").touch)
        logging.getLogger("shoal").warning("the trace is in trace.json")
        try:
            raise shoal.PeerLost("rank 2 is gone", [2])
        except shoal.PeerLost as error:
            %s
    wait_for("gone0"), wait_for("gone1")
    %s
"""
FAMILY = """
    daemon = "import os, time; os.setsid(); os.fork() and os._exit(0); print([os.getpid()]); time.sleep(60)"
    child = subprocess.Popen(["sleep", "60"])
    orphan = subprocess.Popen([sys.executable, "-uc", daemon], stdout=subprocess.PIPE).stdout.readline()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print(json.dumps({"rank": os.getpid(), "child": child.pid, "daemon": json.loads(orphan)[0]}))
    wait_for("go")
"""


def test_the_first_cause_is_printed_once_and_last(launchers):
    job = launchers.run("-n 3", PEERS_FAIL_FIRST % ("raise", "raise KeyError('the cause')"))
    assert job.code == 1
    assert job.err.count("Traceback") == 1
    assert job.err.count("the trace is in trace.json") == 2
    assert "shoal: later, ranks 0-1 raised shoal.PeerLost\nshoal: rank 2 (pid" in job.err
    assert job.err.endswith("    raise KeyError('the cause')\nKeyError: 'the cause'\n")
    assert "rank_main" not in job.err


@pytest.mark.parametrize(
    ("peers", "cause", "code", "words"),
    [
        ("raise OSError('wrapped') from error", "sys.exit(7)", 7, "it exited with code 7"),
        ("sys.exit(1)", "os._exit(9)", 9, "it exited with code 9"),
        ("raise", "sys.exit('no data')", 1, "it exited with code 1\nno data\n"),
        ("raise", "os.kill(os.getpid(), signal.SIGKILL)", 137, "killed by SIGKILL\nIf nobody killed it"),
        ("raise", "import ctypes; ctypes.string_at(0)", 139, 'script0.py", line 17 in <module>'),
    ],
)
def test_the_launcher_exits_with_the_code_of_the_rank_that_failed_first(launchers, peers, cause, code, words):
    job = launchers.run("-n 3", PEERS_FAIL_FIRST % (peers, cause), under=["prlimit", "--core=0"])
    assert job.code == code
    assert words in job.err.partition("shoal: rank 2 (pid")[2]
    assert "Traceback" not in job.err


def test_an_error_on_every_rank_is_shown_once_and_a_different_one_in_a_line(launchers):
    source = """
        import atexit
        atexit.register(Path("raised").touch)
        if rank == 3:
            wait_for("raised")
        raise ValueError("rare" if rank == 3 else "same" + " everywhere")
    """
    job = launchers.run("-n 4", source)
    assert job.code == 1
    assert job.err.count("same everywhere") == 1
    assert "shoal: later, rank 3 raised ValueError: rare\n" in job.err


def test_a_traceback_that_the_script_prints_itself_is_shown_at_once(launchers):
    source = "import traceback\ntry: 1 / 0\nexcept Exception: traceback.print_exc()\nwait_for('go')"
    job = launchers.run("", source).expect("[0] ZeroDivisionError")
    (launchers.folder / "go").touch()
    job.succeeded()


def test_the_scripts_own_excepthook_still_runs(launchers):
    job = launchers.run("", "sys.excepthook = lambda *error: print('hook saw', error[1])\nraise OSError('it')")
    assert (job.code, job.out) == (1, "[0] hook saw it\n")
    assert job.err.endswith("OSError: it\n")


def test_an_error_in_a_forked_child_is_not_the_ranks(launchers):
    job = launchers.run("", "if os.fork() == 0: raise OSError('in the child')\nos.wait()").succeeded()
    assert job.err.endswith("[0] OSError: in the child\n")


@pytest.mark.parametrize(("words", "ending"), [("bad.py", "SyntaxError: "), ("-m absent", "No module named absent")])
def test_a_script_that_cannot_start_says_so_once(launchers, words, ending):
    launchers.script("def (", "bad.py")
    job = launchers.shoal("run", "-n", 3, *words.split())
    assert job.code == 1
    assert ending in job.err.splitlines()[-1]
    assert job.err.count(ending) == 1


def test_after_a_failure_the_others_get_sigterm_and_then_sigkill(launchers):
    source = """
        def save(*_):
            print("saved")
            sys.exit(5)
        signal.signal(signal.SIGTERM, [signal.SIG_DFL, save, signal.SIG_IGN, signal.SIG_DFL][rank])
        Path(f"ready{rank}").touch()
        if rank == 3:
            wait_for("ready1"), wait_for("ready2")
            sys.exit(3)
        time.sleep(60)
    """
    job = launchers.run("-n 4 --shutdown-timeout 1", source)
    assert (job.code, job.out) == (3, "[1] saved\n")
    assert "shoal: killing rank 2\n" in job.err


def test_a_job_restarts_until_it_succeeds_or_has_no_restart_left(launchers):
    source = """
        count = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        print(count)
        sys.exit(4 if rank == 1 and count < 2 else 0)
    """
    enough, too_few = (launchers.run(f"-n 2 --max-restarts {count}", source) for count in (5, 1))
    assert (enough.code, too_few.code) == (0, 4)
    assert [line for line in enough.out.splitlines() if line[1] == "1"] == ["[1] 0", "[1] 1", "[1] 2"]
    assert "restart 2 of 5" in enough.err
    assert too_few.err.endswith("it exited with code 4\n")


def test_sigterm_reaches_the_ranks_with_time_to_save_and_spares_their_loaders(launchers):
    source = """
        loader = subprocess.Popen(["sleep", "60"])
        def save(*_):
            time.sleep(1.2)
            print("saved", loader.poll())
            sys.exit(0)
        signal.signal(signal.SIGTERM, save)
        signal.signal(signal.SIGUSR1, lambda *_: print("warned"))
        print("ready")
        time.sleep(60)
    """
    job = launchers.run("-n 2 --max-restarts 3", source).expect("ready", 2)
    job.process.send_signal(signal.SIGUSR1)
    job.expect("warned", 2).process.terminate()
    assert job.code == 128 + signal.SIGTERM
    assert job.out.count("saved None") == job.out.count("ready") == 2
    assert job.err.endswith("shoal: the job stopped because the launcher got SIGTERM\n")


def test_an_error_while_saving_is_shown(launchers):
    source = "signal.signal(signal.SIGTERM, lambda *_: open('no/folder', 'w')); print('ready'); time.sleep(60)"
    job = launchers.run("-n 2", source).expect("ready", 2)
    job.process.terminate()
    assert job.code == 128 + signal.SIGTERM
    assert job.err.count("Traceback") == 1
    assert "FileNotFoundError" in job.err


def test_a_job_under_nohup_ignores_a_hangup(launchers):
    job = launchers.run("", "signal.signal(10, lambda *_: sys.exit()); print('ready'); time.sleep(60)", under=["nohup"])
    job.expect("ready").process.send_signal(signal.SIGHUP)
    job.process.send_signal(signal.SIGUSR1)
    job.succeeded()


@pytest.mark.parametrize("killed", ["launcher", "its group", "supervisor", "both", "nothing"])
def test_no_rank_and_no_child_of_one_outlives_the_launcher(launchers, killed):
    scratch = launchers.folder / "tmp"
    scratch.mkdir()
    job = launchers.run("-n 2", FAMILY, process_group=0, env={"TMPDIR": str(scratch)}).expect("daemon", 2)
    [supervisor] = psutil.Process(job.process.pid).children()
    families = job.values().values()
    pids = [supervisor.pid, *(pid for family in families for pid in family.values())]
    assert all(map(is_alive, pids))
    if killed == "launcher":
        job.process.kill()
    elif killed == "its group":
        os.killpg(job.process.pid, signal.SIGKILL)
    elif killed == "supervisor":
        supervisor.kill()
    elif killed == "both":  # nobody is left to find a daemon, but the kernel ends each rank's group
        job.process.send_signal(signal.SIGSTOP)
        supervisor.kill()
        job.process.kill()
        for family in families:
            os.kill(family["daemon"], signal.SIGKILL)
    else:
        (launchers.folder / "go").touch()
    assert job.code in ((0,) if killed == "nothing" else (-9, 137))
    wait_until(lambda: not any(map(is_alive, pids)), 10)
    assert killed == "both" or not list(scratch.iterdir())


def test_a_process_that_the_launcher_did_not_start_is_left_alone(launchers):
    shell = ["sh", "-c", 'sleep 60 & echo $! > sidecar; exec "$@"', "sh"]
    job = launchers.run("", "os.kill(os.getppid(), signal.SIGKILL)", under=shell)
    assert job.code == 137
    sidecar = int((launchers.folder / "sidecar").read_text())
    assert is_alive(sidecar)
    os.kill(sidecar, signal.SIGKILL)


@given(st.sets(st.integers(0, 30), min_size=1))
def test_a_list_of_ranks_reads_back_as_the_same_ranks(ranks):
    noun, _, listed = _wording.ranks(ranks).partition(" ")
    runs = [[int(end) for end in run.split("-")] for run in listed.split(", ")]
    assert [rank for run in runs for rank in range(run[0], run[-1] + 1)] == sorted(ranks)
    assert noun == ("rank" if len(ranks) == 1 else "ranks")
