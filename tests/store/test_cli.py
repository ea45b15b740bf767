"""`shoal store`."""

import contextlib
import signal
import subprocess

import pytest

import shoal
from tests.support.programs import SHOAL
from tests.support.ranks import Job, free_port

COMMAND = [*SHOAL, "store"]


def run(*words, **options):
    return subprocess.run([*COMMAND, *words], capture_output=True, timeout=30, **options)


@contextlib.contextmanager
def started(*words):
    with subprocess.Popen([*COMMAND, *words], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_serve_prints_its_url_and_serves_until_it_is_told_to_stop(ending):
    with started("serve", "--port", "0") as server:
        with shoal.open_store(server.stdout.readline().strip()) as store:
            assert store.add("n", 1) == 1
        server.send_signal(ending)
        assert server.wait(20) == 0


@pytest.mark.parametrize("kind", ["shoal", "file", "etcd"])
def test_set_get_ls_and_watch_work_on_any_store(url, store):
    assert run("set", url, "job/a", "text").returncode == 0
    with started("watch", url, "job/") as watch:
        assert watch.stdout.readline() == "set job/a = text\n"
        assert run("set", url, "job/\x1b[2J", input=b"\xff\n").returncode == 0
        store.set("other", "")
        store.delete_key("job/a")
        assert [watch.stdout.readline() for _ in range(2)] == [
            "set job/\\x1b[2J = \\xff\\n\n",
            "deleted job/a\n",
        ]
    assert run("get", url, "job/\x1b[2J").stdout == b"\xff\n"
    assert run("ls", url, "job/").stdout == b"job/\\x1b[2J\n"


def test_ls_leaves_a_crashed_jobs_file_as_it_is(tmp_path):
    url = f"file://{tmp_path}/store"
    with Job(1, lambda _: [shoal.open_store(url).set("evidence", ""), 1 / 0]) as job:
        job.processes[0].join(30)
    assert run("ls", url).stdout == run("ls", url).stdout == b"evidence\n"


def test_a_failure_is_one_line_and_status_1(server, tmp_path):
    for words, complaint in [
        (["get", f"127.0.0.1:{server.port}", "absent", "--timeout", "0.05"], "still lacks 'absent'"),
        (["ls", f"127.0.0.1:{free_port()}", "--timeout", "0.05"], "connection refused"),
        (["ls", f"file://{tmp_path}/absent"], "There is no file"),
        (["ls", "memory://"], "inside one process"),
        (["serve", "--port", str(server.port)], "address already in use"),
    ]:
        result = run(*words, text=True)
        assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
        assert complaint in result.stderr
