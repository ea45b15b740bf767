"""Progress bars, debuggers and keys, under a shell on a terminal whose screen pyte keeps."""

import fcntl
import os
import re
import select
import shlex
import subprocess
import termios
import time

import psutil
import pyte
import pytest

from tests.launch.launchers import clean_environment
from tests.support.programs import SHOAL
from tests.support.ranks import wait_until

CTRL_C, CTRL_Z = "\x03", "\x1a"


class Terminal:
    def __init__(self, launchers):
        self._launchers = launchers
        self._screen = pyte.Screen(100, 50)
        self._stream = pyte.ByteStream(self._screen)
        self.fd, theirs = os.openpty()
        termios.tcsetwinsize(self.fd, (50, 100))
        self.shell = subprocess.Popen(
            ["sh", "-i"],
            **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
            cwd=launchers.folder,
            env=clean_environment(TERM="xterm", PS1="exit $?> ", ENV=""),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(theirs)
        self.expect("exit 0>")

    def run(self, flags, source):
        self.type(f"printf '\\033c'; {shlex.join(SHOAL)} run {flags} {self._launchers.script(source)}\n")

    def type(self, keys):
        os.write(self.fd, keys.encode())

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self._screen.display).rstrip()

    def expect(self, pattern):
        deadline = time.monotonic() + 30
        while not (match := re.search(pattern, self.text, re.MULTILINE)):
            ready, _, _ = select.select([self.fd], [], [], max(0, deadline - time.monotonic()))
            assert ready, f"{pattern!r} is not on the screen:\n{self.text}"
            self._stream.feed(os.read(self.fd, 1 << 16))
        return match

    def exit_code(self):
        return int(self.expect(r"exit (\d+)>\Z")[1])


@pytest.fixture
def terminal(launchers):
    opened = Terminal(launchers)
    yield opened
    for launcher in psutil.Process(opened.shell.pid).children():
        launcher.kill()
    opened.shell.kill()
    opened.shell.wait()
    os.close(opened.fd)


def test_each_rank_has_a_live_bar_below_the_lines(terminal, tmp_path):
    source = """
        from tqdm import tqdm
        with tqdm(total=10, mininterval=0, miniters=1) as bar:
            for step in range(10):
                bar.update()
                if step == 3 + rank:
                    bar.write(f"paused at {step}")
                    wait_for("go")
    """
    terminal.run("-n 2", source)
    terminal.expect(r"\A(\[\d\] paused at \d\n){2}\[0\]  40%.*\]\n\[1\]  50%.*\]\Z")
    (tmp_path / "go").touch()
    terminal.expect(r"\A(\[\d\] paused at \d\n){2}(\[\d\] 100%.{80,}\]\n){2}exit 0>\Z")


def test_nested_bars_do_not_scroll(terminal, tmp_path):
    source = """
        from tqdm import trange
        for epoch in trange(3, desc="epoch", mininterval=0):
            for step in trange(20, desc="step", leave=False, mininterval=0, miniters=1):
                time.sleep(0.003)
                if (epoch, step) == (2, 10):
                    wait_for("go")
    """
    terminal.run("", source)
    terminal.expect(r"^\[0\] epoch:  67%.*\n\[0\] step:  50%.*\Z")
    (tmp_path / "go").touch()
    terminal.expect(r"^\[0\] epoch: 100%.*\nexit 0>\Z")
    assert len(terminal.text.splitlines()) <= 3


def test_ranks_follow_the_terminals_width(terminal):
    source = """
        signal.signal(signal.SIGWINCH, lambda *_: sys.exit(print("now", os.get_terminal_size().columns)))
        print("first", os.get_terminal_size().columns)
        time.sleep(60)
    """
    terminal.run("", source)
    terminal.expect(r"\[0\] first 96")
    termios.tcsetwinsize(terminal.fd, (50, 60))
    terminal.expect(r"\[0\] now 56")


def test_ranks_at_a_breakpoint_take_turns_at_the_terminal(terminal):
    terminal.run("-n 2", "mine = 100 + rank\nbreakpoint()\nprint('went on')")
    first = int(terminal.expect(r"^\[(\d)\] \(Pdb\)\Z")[1])
    for rank in (first, 1 - first):
        terminal.expect(rf"^\[{rank}\] \(Pdb\)\Z")
        terminal.type("p minx\x7fe\n")
        terminal.expect(rf"^\[{rank}\] \(Pdb\) p mine\n(.*\n)*\[{rank}\] {100 + rank}\n(.*\n)*\[{rank}\] \(Pdb\)\Z")
        terminal.type("c\n")
        terminal.expect(rf"\[{rank}\] went on")
    assert terminal.exit_code() == 0


def test_a_debugger_survives_ctrl_c_and_the_failure_of_another_rank(terminal, tmp_path):
    terminal.run("-n 2", "if rank: wait_for('go'); print('held back'); sys.exit(3)\nbreakpoint()\npass")
    terminal.expect(r"\(Pdb\)\Z")
    terminal.type("half a command")
    terminal.expect("half a command")
    terminal.type(CTRL_C)
    terminal.expect(r"KeyboardInterrupt.*\n\[0\] \(Pdb\)\Z")
    (tmp_path / "go").touch()
    time.sleep(1.5)  # past the time at which a rank that is not being debugged is stopped
    terminal.type("p 6 * 7\n")
    terminal.expect(r"\(Pdb\) p 6 \* 7\n\[0\] 42\n\[0\] \(Pdb\)\Z")
    terminal.type("c\n")
    assert terminal.exit_code() == 3
    assert "(Pdb) c\n[1] held back" in terminal.text


def test_the_terminal_echoes_again_after_a_rank_dies_at_a_prompt(terminal):
    terminal.run("", "import readline; print(os.getpid()); input('name? ')")
    pid = int(terminal.expect(r"\[0\] (\d+)\n\[0\] name\?\Z")[1])
    assert not termios.tcgetattr(terminal.fd)[3] & termios.ECHO
    os.kill(pid, 9)
    assert terminal.exit_code() == 137
    terminal.type("cat\n")
    wait_until(lambda: termios.tcgetattr(terminal.fd)[3] & termios.ECHO)


def test_ctrl_c_interrupts_each_rank_once_and_shows_one_traceback(terminal):
    source = """
        try:
            print("ready")
            time.sleep(60)
        finally:
            time.sleep(0.3)
            print("tidied")
    """
    terminal.run("-n 3 --max-restarts 2", source)
    terminal.expect(r"(.*ready\n?){3}")
    terminal.type(CTRL_C)
    assert terminal.exit_code() == 130
    assert (terminal.text.count("tidied"), terminal.text.count("Traceback")) == (3, 1)


def test_a_second_ctrl_c_kills(terminal):
    terminal.run("", "signal.signal(2, lambda *_: print('no')); print('ready')\nwhile True: time.sleep(60)")
    terminal.expect("ready")
    terminal.type(CTRL_C)
    terminal.expect(r"\[0\] no")
    terminal.type(CTRL_C)
    assert terminal.exit_code() == 130
    assert "killing rank 0" in terminal.text


def test_ctrl_z_suspends_the_ranks_and_fg_resumes_them(terminal, tmp_path):
    terminal.run("", "print('pid', os.getpid()); wait_for('go'); print('went on')")
    rank = psutil.Process(int(terminal.expect(r"pid (\d+)")[1]))
    terminal.type(CTRL_Z)
    terminal.expect("Stopped")
    wait_until(lambda: rank.status() == psutil.STATUS_STOPPED)
    (tmp_path / "go").touch()
    terminal.type("fg\n")
    terminal.expect(r"went on\nexit 0>")
