"""Several launchers make one job. These are all on loopback; test_networks.py gives each a network."""

import argparse
import signal
import socket
import time
from types import SimpleNamespace

import pytest

from shoal._cli import run
from shoal._launch.failures import Failure
from shoal._launch.hub_state import Host, HubState, terms
from shoal._launch.messages import Failed, Join
from shoal._net import records
from tests.launch.launchers import is_alive
from tests.support.ranks import free_port

PLACE = """
    names = "GROUP_RANK", "LOCAL_RANK", "WORLD_SIZE", "GROUP_WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT"
    print([int(os.environ[name]) for name in names])
"""
SLEEP = "print([os.getpid()]); time.sleep(60)"


@pytest.fixture
def host(launchers):
    port = free_port()

    def start(flags, source=PLACE, **options):
        return launchers.run(f"--rdzv-endpoint 127.0.0.1:{port} {flags}", source, **options)

    start.port = port
    return start


def test_hosts_start_in_any_order_and_say_who_is_missing(host):
    last = host("--nnodes 3 --node-rank 2 -n 1")
    last.expect(f"waiting for host 0 at 127.0.0.1:{host.port} (127.0.0.1:{host.port} from 127.0.0.1: connection ref")
    first = host("--nnodes 3 --node-rank 0 -n 2")
    for launcher in (first, last):
        launcher.expect("shoal: waiting for host 1 (2 of 3 are here)")
    middle = host("--nnodes 3 --node-rank 1 -n 3")
    assert first.succeeded().values() == {0: [0, 0, 6, 3, 0], 1: [0, 1, 6, 3, 0]}
    assert middle.succeeded().values() == {2: [1, 0, 6, 3, 0], 3: [1, 1, 6, 3, 0], 4: [1, 2, 6, 3, 0]}
    assert last.succeeded().values() == {5: [2, 0, 6, 3, 0]}


def test_hosts_with_one_command_line_are_numbered_for_themselves(host):
    hosts = [host("--nnodes 3 -n 2 --rdzv-backend c10d --rdzv-id job --node-rank 0") for _ in range(3)]
    assert sorted(sorted(one.succeeded().values()) for one in hosts) == [[0, 1], [2, 3], [4, 5]]


def test_the_wait_ends_at_the_timeout_with_the_missing_hosts(host):
    alone = host("--nnodes 4 --node-rank 0 --rdzv-conf join_timeout=0.3,read_timeout=5")
    assert (alone.code, alone.out) == (1, "")
    assert "waited 0.3 s for hosts 1-3 (1 of 4 are here)" in alone.err


def test_a_signal_ends_the_wait(host):
    alone = host("--nnodes 2 --node-rank 1").expect("waiting for")
    alone.process.terminate()
    assert alone.code == 128 + signal.SIGTERM


def test_a_launcher_that_does_not_fit_is_refused_and_the_job_goes_on(host):
    secret = {"env": {"SHOAL_SECRET": "right"}}
    hosts = [host(f"--nnodes 3 --node-rank {index}", **secret) for index in (0, 1)]
    hosts[0].expect("2 of 3")
    misfits = {
        "--nnodes is 4 on": host("--nnodes 4 --node-rank 2", **secret),
        "--rdzv-id is other on": host("--nnodes 3 --node-rank 2 --rdzv-id other", **secret),
        "have --node-rank 1": host("--nnodes 3 --node-rank 1", **secret),
        "is in use": host("--nnodes 3 --node-rank 0", **secret),
        "SHOAL_SECRET differs": host("--nnodes 3 --node-rank 2", env={"SHOAL_SECRET": "wrong"}),
    }
    for complaint, misfit in misfits.items():
        assert (misfit.code, misfit.out) == (1, "")
        assert complaint in misfit.err
    hosts.append(host("--nnodes 3 --node-rank 2", **secret))
    assert [list(one.succeeded().values()) for one in hosts] == [[0], [1], [2]]


def test_host_0_says_that_a_caller_has_another_version(host):
    first = host("--nnodes 2 --node-rank 0")
    first.expect("1 of 2")
    with socket.create_connection(("127.0.0.1", host.port)) as caller:
        caller.sendall(b"shoal 2\n")
        first.expect("refused a launcher: 127.0.0.1 has another version of shoal")


def test_every_host_prints_the_same_first_cause_and_exits_with_its_code(host):
    source = """
        import atexit, shoal
        if rank == 0:
            atexit.register(Path("noticed").touch)
            raise shoal.PeerLost("rank 2 is gone", [2])
        wait_for("noticed" if rank == 2 else "never")
        sys.exit(42)
    """
    hosts = [host(f"--nnodes 3 --node-rank {index}", source) for index in range(3)]
    assert [one.code for one in hosts] == [42] * 3
    assert len({one.err.splitlines()[-1] for one in hosts}) == 1
    assert "shoal: rank 2 (pid" in hosts[0].err


def test_host_0_keeps_the_store_up_until_the_others_finish(host):
    source = "if rank: wait_for('go')"
    first, second = (host(f"--nnodes 2 --node-rank {index}", source) for index in range(2))
    first.expect("waiting for host 1 to finish")
    (first.folder / "go").touch()
    assert (first.code, second.code) == (0, 0)


def test_sigterm_to_one_launcher_reaches_every_rank(host):
    source = f"signal.signal(signal.SIGTERM, lambda *_: sys.exit(print('saved'))); {SLEEP}"
    hosts = [host(f"--nnodes 2 --node-rank {index}", source) for index in range(2)]
    for one in hosts:
        one.expect("]\n")
    hosts[1].process.terminate()
    assert [(one.code, one.out.count("saved")) for one in hosts] == [(143, 1)] * 2


@pytest.mark.parametrize("lost", [0, 1])
def test_a_job_restarts_with_a_replacement_for_a_lost_host(host, lost):
    source = f"""{PLACE}
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        {SLEEP}
    """
    hosts = [host(f"--nnodes 2 --node-rank {index} --max-restarts 1", source) for index in range(2)]
    survivor = hosts[1 - lost]
    [[pid]] = survivor.expect("]\n", 2).values().values()
    hosts[lost].process.kill()
    replacement = host(f"--nnodes 2 --node-rank {lost} --max-restarts 1", source)
    assert replacement.succeeded().values() == {lost: [lost, 0, 2, 2, 1]}
    assert f"lost the launcher of host {lost}" in survivor.succeeded().err
    assert not is_alive(pid)


def test_a_range_of_hosts_starts_with_the_fewest_and_grows_without_using_a_restart(host):
    source = f"""{PLACE}
    if os.environ["WORLD_SIZE"] == "1":
        time.sleep(60)
    """
    flags = "--nnodes 1:2 --rdzv-conf last_call_timeout=0.2"
    first = host(flags, source).expect("[0, 0, 1, 1, 0]")
    second = host(flags, source)
    assert first.succeeded().values() == {0: [0, 0, 2, 2, 0]}
    assert second.succeeded().values() == {1: [1, 0, 2, 2, 0]}


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGXCPU], ids=lambda number: number.name)
def test_a_signal_to_handle_lets_every_rank_of_every_host_save_and_ends_the_job(host, number):
    source = f"""
        child = subprocess.Popen(["sleep", "60"])
        signal.signal({number}, lambda *_: (time.sleep(0.2), print("saved beside", child.poll()), sys.exit()))
        print("ready")
        time.sleep(60)
    """
    hosts = [host(f"--nnodes 2 --max-restarts 1 --signals-to-handle {number.name}", source) for _ in range(2)]
    for one in hosts:
        one.expect("ready")
    hosts[0].process.send_signal(number)
    for one in hosts:
        one.expect("saved beside None").expect(f"got {number.name}")
    assert hosts[0].code == 128 + number


def test_each_role_numbers_its_own_ranks(host):
    source = "print([int(os.environ[name]) for name in ('ROLE_RANK', 'ROLE_WORLD_SIZE')])"
    flags = ["--role trainer -n 2", "--role reader", "--role trainer"]
    hosts = [host(f"--nnodes 3 --node-rank {index} {own}", source) for index, own in enumerate(flags)]
    assert [one.succeeded().values() for one in hosts] == [{0: [0, 3], 1: [1, 3]}, {2: [0, 1]}, {3: [2, 3]}]


def test_is_host_chooses_host_0_among_those_that_the_address_names(host):
    guest = host("--nnodes 2 --rdzv-backend c10d --rdzv-conf is_host=false").expect("waiting for host 0")
    first = host("--nnodes 2 --rdzv-backend c10d --rdzv-conf is_host=1")
    assert [list(one.succeeded().values()) for one in (first, guest)] == [[0], [1]]


def test_ctrl_c_on_one_host_ends_the_job_though_restarts_are_left(host):
    hosts = [host(f"--nnodes 2 --node-rank {index} --max-restarts 3", SLEEP) for index in range(2)]
    for one in hosts:
        one.expect("]\n")
    hosts[1].process.send_signal(signal.SIGINT)
    assert [one.code for one in hosts] == [130, 130]


@pytest.mark.parametrize("stopped", [False, True])
def test_a_late_host_makes_the_job_start_again_only_if_that_stopped_a_rank(stopped):
    parser = argparse.ArgumentParser()
    run.add_arguments(parser)
    spec = run.to_spec(parser.parse_args(["--nnodes=1:2", __file__]))
    sent = []
    control = SimpleNamespace(own_address="::1", peer_address="::1", send=sent.append)
    first, late = (Host(control, Join("name", index, 1, 0, terms(spec))) for index in (0, None))
    state = HubState(spec, "::1", 1)
    assert state.join(first)
    state.start()
    assert not state.join(late)
    state.finish(first, stopped=stopped)
    assert (sent[-1].code, sent[-1].grows) == (0, stopped)


def test_a_failure_keeps_its_age_and_its_text_on_a_host_with_another_clock():
    sent = Failed(Failure("raised OSError", at=1e9 - 100, detail="no file \udcff"), sent_at=1e9)
    before = time.monotonic()
    received = records.decode(records.encode(sent), Failed).on_local_clock()
    assert before <= received.at + 100 <= time.monotonic()
    assert received.detail == "no file \udcff"
