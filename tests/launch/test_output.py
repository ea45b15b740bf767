"""The ranks' output where it goes to files and pipes."""

import signal
import subprocess

from hypothesis import given
from hypothesis import strategies as st

from shoal._launch.line_buffer import MAX_LINE_BYTES, LineBuffer
from tests.support.ranks import wait_until

UP = b"\x1b[A"


def test_lines_stay_whole_and_in_order_however_the_ranks_write_them(launchers):
    job = launchers.run(
        "-n 4",
        """
        import random
        text = "".join(f"{rank} {line} {'é' * (line * 37 % 5000)}\\n" for line in range(300)).encode()
        while text:
            text = text[os.write(1, text[: random.randint(1, 3000)]) :]
        print("no newline", end="")
        print("to stderr", file=sys.stderr)
        """,
    ).succeeded()
    for rank in range(4):
        wanted = [f"[{rank}] {rank} {line} {'é' * (line * 37 % 5000)}" for line in range(300)]
        found = [line for line in job.out.splitlines() if line.startswith(f"[{rank}]")]
        assert found == [*wanted, f"[{rank}] no newline"]
    assert len(job.out.splitlines()) == 4 * 301
    assert sorted(job.err.splitlines()) == [f"[{rank}] to stderr" for rank in range(4)]


def test_stdout_and_stderr_keep_their_order_when_they_go_to_one_place(launchers):
    source = "for line in range(200): print(line, file=(sys.stdout, sys.stderr)[line % 2])"
    job = launchers.run("", source, stderr=subprocess.STDOUT).succeeded()
    assert job.out.splitlines() == [f"[0] {line}" for line in range(200)]


def test_a_progress_bar_leaves_a_few_lines_in_a_file(launchers):
    source = "from tqdm import trange\nfor _ in trange(300, mininterval=0, miniters=1): time.sleep(0.001)"
    job = launchers.run("", source).succeeded()
    assert "\r" not in job.err
    assert len(job.err.splitlines()) <= 3
    assert job.err.splitlines()[-1].startswith("[0] 100%")


def test_the_log_dir_keeps_each_ranks_own_bytes_and_traceback(launchers):
    job = launchers.run(
        "-n 2 --log-dir logs/new --rdzv-id ../a/b --local-ranks-filter 1 --max-restarts 1",
        """
        os.write(1, b"a\\rb \\xff %d\\n" % rank)
        Path(f"written{rank}").touch()
        wait_for("written0"), wait_for("written1")
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            raise ValueError(f"from {rank}")
        """,
    ).succeeded()
    [logs] = (launchers.folder / "logs/new").iterdir()
    for rank in range(2):
        assert (logs / f"attempt_1/{rank}/stdout.log").read_bytes() == b"a\rb \xff %d\n" % rank
        assert (logs / f"attempt_0/{rank}/stderr.log").read_text().endswith(f"ValueError: from {rank}\n")
    assert str(logs / "attempt_0") in job.err
    assert "[1]" in job.out
    assert "[0]" not in job.out


def test_streams_are_redirected_and_matching_lines_copied_under_the_users_prefix(launchers):
    flags = "-n 2 --role r --redirects 3 --tee 0:1,1:3 --duplicate-stdout-filters a,,b,loss"
    source = "print('loss 1\\na\\na,b'); print('warning', file=sys.stderr)"
    template = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "${role_name}${local_rank}/${rank}$other:"}
    job = launchers.run(flags, source, env=template).succeeded()
    lines = [f"r{rank}/{rank}$other:{line}" for rank in range(2) for line in ("a", "a,b", "loss 1")]
    assert sorted(job.out.splitlines()) == lines
    [logs] = launchers.folder.glob("shoal-logs-*/*/attempt_0")
    assert str(logs.parents[1]) in job.err.splitlines()[0]
    assert job.err.splitlines()[1:] == ["r1/1$other:warning"]
    assert (logs / "0/stderr.log").read_text() == "warning\n"
    assert sorted((logs / "filtered_stdout.log").read_text().splitlines()) == lines[1:3] + lines[4:]


def test_the_job_ends_when_the_reader_of_its_output_does(launchers):
    job = launchers.run("-n 2", "while True: print('more')", stdout=subprocess.PIPE)
    job.process.stdout.readline()
    job.process.stdout.close()
    assert job.code == 128 + signal.SIGPIPE
    assert "Traceback" not in job.err


def test_a_stuck_reader_holds_the_ranks_back_but_not_a_signal(launchers):
    source = """
        import threading
        flood = lambda: [os.write(1, b"x" * 999 + b"\\n") for _ in range(10**4)]
        threading.Thread(target=flood, daemon=True).start()
        signal.signal(signal.SIGTERM, lambda *_: (Path("saved").touch(), os._exit(0)))
        time.sleep(0.5)
        Path("threads").write_text(str(threading.active_count()))
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(60)
    """
    job = launchers.run("", source, stdout=subprocess.PIPE)
    wait_until((launchers.folder / "saved").exists)
    assert (launchers.folder / "threads").read_text() == "2"
    job.process.communicate()
    assert job.code == 128 + signal.SIGTERM


def test_a_full_disk_under_the_output_does_not_stop_the_job(launchers):
    with open("/dev/full", "wb") as full:
        job = launchers.run("", "print('a'); wait_for('go'); print('done', file=sys.stderr)", stdout=full)
    job.expect("cannot write to stdout (No space left on device)")
    (launchers.folder / "go").touch()
    assert job.succeeded().err.endswith("[0] done\n")


def test_a_debugger_takes_its_commands_from_a_pipe(launchers):
    job = launchers.run("", "x = 6\nbreakpoint()\nprint('after')", stdin=subprocess.PIPE)
    job.expect("(Pdb)").process.communicate(b"p x * 7\nc\n")
    assert "42" in job.succeeded().out
    assert job.out.endswith("after\n")


def fed(*pieces):
    buffer, lines = LineBuffer(), []
    for piece in pieces:
        buffer.feed(piece)
        lines += buffer.take_lines()
    return buffer, lines


@given(
    st.lists(st.sampled_from([b"a", b"bc", b"\n", b"\r", b"\r\n", b"\x08", b"\x1b[K", b"\x1b[31m"])),
    st.data(),
)
def test_lines_do_not_depend_on_where_the_bytes_were_cut(words, data):
    text = b"".join(words) + b"\n"
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    assert fed(*(text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)))[1] == fed(text)[1]


@given(st.lists(st.binary(max_size=8) | st.sampled_from([UP, b"\x1b[9B", b"\x1b[999999999999A", b"\x1b[J", b"\n"])))
def test_any_bytes_leave_a_line_buffer_able_to_print_the_next_line(pieces):
    buffer, lines = fed(*pieces, b" \n\r\x1b[Jlast\n")
    buffer.finish()
    assert b"last" in lines + buffer.take_lines()


def test_nested_bars_stay_live_and_become_lines_when_they_end():
    steps = [b"\n\rinner %d" % step + UP + b"\router %d" % step for step in range(5)]
    buffer, lines = fed(b"\router" + steps[0], *steps[1:])
    assert (lines, buffer.live_rows()) == ([], [b"outer 4", b"inner 4"])
    buffer.feed(b"\n\r       " + UP + b"\router done\n")
    buffer.settle()
    assert (buffer.take_lines(), buffer.live_rows()) == ([b"outer done"], [])


def test_an_endless_line_is_passed_on_in_parts():
    assert fed(b"x" * MAX_LINE_BYTES, b"yz", b"rest\n")[1] == [b"x" * MAX_LINE_BYTES + b"yz", b"rest"]
