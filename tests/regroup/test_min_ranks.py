"""`shoal run --min-ranks`: real launchers, ranks and replacements."""

import os
import random
import signal
import time

import psutil
import pytest

from tests.launch.launchers import is_alive
from tests.support.docs import examples
from tests.support.hosts import network
from tests.support.ranks import free_port, wait_until

# Counts steps, and takes the count from a peer. It ends when a file says so.
COUNTER = """
    import torch, torch.distributed as dist, shoal
    replaces = os.environ["SHOAL_RUN_SEAT"].endswith("replacement")
    dist.init_process_group(backend := os.environ.get("BACKEND", "shoal"), init_method=os.environ.get("INIT"))
    dist.new_group(backend="gloo")  # which a replacement must not wait in
    step, size = 0, None
    while True:
        try:
            if shoal.regroup(if_needed=True) or size is None:
                dist.all_reduce(newest := torch.tensor(step), dist.ReduceOp.MAX)
                step, size = int(newest), dist.get_world_size()
                assert dist.get_backend() == dist.group.WORLD.name() == backend
                print(f"rank {dist.get_rank()} of {size} is pid {os.getpid()}.")
            dist.all_reduce(end := torch.tensor(int(Path("end").exists())))
            if end:
                break
            time.sleep(0.01)
            step += 1
        except shoal.PeerLost:
            size = None
            shoal.regroup()
    print(json.dumps([step, dist.get_rank(), int(os.environ["LOCAL_RANK"]), replaces]))
"""

# Reports a world as shoal would, and so tests the launcher's own rules without the seconds that torch takes.
PRETENDER = """
    from shoal._mesh.membership_file import MembershipFile, WorldView
    from shoal._mesh.peer import PeerInfo
    membership_file = MembershipFile.take()
    def report(*members, epoch=0):
        peers = [PeerInfo(str(member), "", 0) for member in members]
        membership_file.write(WorldView(str(rank), 1, 1, epoch, peers, [], ""))
"""


def pid_of(launcher, rank, size):
    text = f"rank {rank} of {size} is pid "
    return int(launcher.expect(text).out.rpartition(text)[2].partition(".")[0])


@pytest.mark.parametrize(("backend", "init"), [("shoal", "shoal://"), ("gloo", "env://")])
def test_killed_and_frozen_ranks_are_replaced_and_the_job_succeeds(launchers, backend, init):
    variables = {"SHOAL_PEER_TIMEOUT": "2", "INIT": init, "BACKEND": backend}
    job = launchers.run(f"-n 3 --min-ranks 2 --log-dir {launchers.folder}/logs", COUNTER, env=variables)
    job.expect(" of 3 is", 3)
    os.kill(pid_of(job, 0, 3), signal.SIGKILL)
    job.expect(" of 3 is", 6)
    os.kill(frozen := pid_of(job, 0, 3), signal.SIGSTOP)
    job.expect(" of 3 is", 9)
    (launchers.folder / "end").touch()
    ends = job.succeeded().values()
    step = ends[0][0]
    assert ends == {2: [step, 0, 2, False], 0: [step, 1, 0, True], 1: [step, 2, 1, True]}
    assert "failed: it was killed by SIGKILL" in job.err
    assert f"rank 1 (pid {frozen}) failed: it was left out by the others" in job.err
    assert not is_alive(frozen)
    assert len(list(launchers.folder.glob("logs/*/attempt_0/*/stdout.log"))) == 5


def test_an_exception_that_follows_a_regroup_is_shown_in_full_as_the_ranks_own(launchers):
    source = """
        import torch.distributed as dist, shoal
        if os.environ["SHOAL_RUN_SEAT"].endswith("replacement"):
            time.sleep(60)
        dist.init_process_group("shoal")
        dist.barrier()
        if rank == 2:
            os.kill(os.getpid(), 9)
        try:
            dist.barrier()
        except shoal.PeerLost:
            shoal.regroup()
            if rank == 1:
                raise ValueError("bad state")
            dist.barrier()
    """
    job = launchers.run("-n 3 --min-ranks 1", source)
    assert job.code == 1
    assert 'raise ValueError("bad state")' in job.err.partition("failed: it raised ValueError")[2].split("shoal: ")[0]


@pytest.mark.long
@pytest.mark.parametrize("backend", ["shoal", "gloo"])
def test_the_job_survives_second_kills_that_strike_while_a_replacement_starts_and_joins(launchers, backend):
    job = launchers.run("-n 4 --min-ranks 2", COUNTER, env={"BACKEND": backend})
    chance = random.Random(0)

    def full_world():
        assert job.process.poll() is None, job.err
        pids = [pid_of(job, rank, 4) for rank in range(4)]
        return len(set(pids)) == 4 and all(map(is_alive, pids)) and pids

    for _ in range(15):
        first = psutil.Process(chance.choice(wait_until(full_world, 60)))
        supervisor = first.parent()
        fork_servers = [child for child in supervisor.children() if "fork_server_main" in str(child.cmdline())]
        fork_server = min(fork_servers, key=psutil.Process.create_time).pid  # the others are its forks
        first.kill()
        time.sleep(chance.uniform(0, 0.3))
        second = chance.choice([p for p in supervisor.children() if p.pid not in (fork_server, first.pid)])
        second.kill()
        psutil.wait_procs([first, second])
    wait_until(full_world, 60)
    (launchers.folder / "end").touch()
    ends = job.succeeded().values().values()
    assert sorted(end[:2] for end in ends) == [[next(iter(ends))[0], rank] for rank in range(4)]


def test_the_manuals_script_survives_an_exception_on_one_rank(launchers):
    [script] = examples("docs/regroup.md")
    fault = """
plain_loss, steps = compute_loss, iter(range(1000))
def compute_loss(share):
    if next(steps) == 5 and rank == 0:
        raise ValueError("a bad batch")
    time.sleep(0.5 * (dist.get_world_size() == 1))
    return plain_loss(share)
losses = """
    [command] = examples("docs/regroup.md", "sh")
    flags = command.replace("-n 4 --min-ranks 2", "-n 2 --min-ranks 1").split()[1:]
    launchers.script(script.replace("\nlosses = ", fault), "evaluate.py")
    job = launchers.shoal(*flags).succeeded()
    total = float(sum((sample % 7) ** 2 for sample in range(4800)))
    lines = sorted(line.partition("] ")[2] for line in job.out.splitlines())
    assert lines == [f"rank {rank} has the total loss {total}" for rank in (0, 1)]
    assert 'raise ValueError("a bad batch")' in job.err


def test_a_replacement_joins_across_hosts_and_the_job_outlives_host_0(launchers):
    with network(3) as net:
        flags = f"--nnodes 3 --master-addr {net.addresses[0]} --min-ranks 2 --node-rank"
        hosts = [launchers.run(f"{flags} {host}", COUNTER, under=net.command(host)) for host in range(3)]
        os.kill(pid_of(hosts[1], 1, 3), signal.SIGKILL)
        hosts[1].expect("rank 2 of 3 is")
        hosts[0].process.kill()
        hosts[1].expect("rank 1 of 2 is")
        (launchers.folder / "end").touch()
        replacement, survivor = hosts[1].succeeded().values()[1], hosts[2].succeeded().values()[2]
    assert (survivor[1:], replacement) == ([0, 0, False], [survivor[0], 1, 0, True])
    assert "lost the launcher of host 0" in hosts[2].err


@pytest.mark.parametrize(("least", "code"), [(2, 0), (3, 1)])
def test_the_ranks_of_a_lost_host_count_against_the_minimum(launchers, least, code):
    source = """
    report(0, 1, 2)
    print("reported")
    wait_for("go")
    report(0, 1, epoch=1)
    """
    flags = f"--nnodes 3 --rdzv-endpoint 127.0.0.1:{free_port()} --min-ranks {least} --node-rank"
    hosts = [launchers.run(f"{flags} {host}", PRETENDER + source) for host in range(3)]
    for host in hosts:
        host.expect("reported")
    time.sleep(1)  # launchers read their ranks' reports five times a second
    hosts[2].process.kill()
    hosts[0].expect("lost the launcher of host 2")
    if not code:
        (launchers.folder / "go").touch()
    assert [host.code for host in hosts[:2]] == [code, code]


def test_too_few_ranks_stop_the_job_with_the_first_cause(launchers):
    source = """
    report(0, 1, 2) if not membership_file.is_replacement else time.sleep(60)
    if rank == 1:
        raise ValueError("the first")
    if rank == 0:
        wait_for("go")
        sys.exit(7)
    time.sleep(60)
    """
    job = launchers.run("-n 3 --min-ranks 2", PRETENDER + source).expect("starting a replacement for rank 1")
    (launchers.folder / "go").touch()
    assert job.code == 1
    assert "too few ranks are left: 1, and --min-ranks is 2" in job.err
    assert job.err.endswith("ValueError: the first\n")


def test_a_failure_that_no_regroup_follows_fails_the_job(launchers):
    source = """
    report(0, 1) if not membership_file.is_replacement else time.sleep(60)
    if rank == 0:
        raise OSError("the disk is full")
    """
    job = launchers.run("-n 2 --min-ranks 1", PRETENDER + source)
    assert job.code == 1
    assert job.err.endswith("OSError: the disk is full\n")


def test_a_failure_before_the_job_has_formed_is_an_ordinary_one(launchers):
    source = """
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        sys.exit(3) if rank else time.sleep(60)
    """
    job = launchers.run("-n 2 --min-ranks 1 --max-restarts 1", source).succeeded()
    assert "restart 1 of 1" in job.err
    assert "replacement" not in job.err


def test_replacements_that_keep_failing_are_given_up_and_the_job_goes_on(launchers):
    source = """
    if membership_file.is_replacement:
        sys.exit(f"no data for rank {rank} at local rank {os.environ['LOCAL_RANK']}")
    report(0, 1, 2)
    if rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    wait_for("go")
    report(1, 2, epoch=1)
    """
    job = launchers.run("-n 3 --min-ranks 2", PRETENDER + source).expect("starting no more")
    (launchers.folder / "go").touch()
    assert job.succeeded().err.count("no data for rank 2 at local rank 0") == 3


def test_a_signal_stops_the_ranks_and_a_waiting_replacement(launchers):
    source = """
    if membership_file.is_replacement:
        Path("pid").write_text(str(os.getpid()))
    else:
        report(0, 1)
    sys.exit(5) if rank == 0 else time.sleep(60)
    """
    job = launchers.run("-n 2 --min-ranks 1", PRETENDER + source)
    pid = int(wait_until(lambda: (launchers.folder / "pid").exists() and (launchers.folder / "pid").read_text()))
    job.process.terminate()
    assert job.code == 128 + signal.SIGTERM
    assert not is_alive(pid)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("-n 2 --min-ranks 3", "--min-ranks is 3, but the job has only 2 ranks"),
        ("--min-ranks 0", "whole number"),
    ],
)
def test_a_minimum_that_cannot_be_met_is_refused(launchers, flags, complaint):
    job = launchers.run(flags, "")
    assert job.code != 0
    assert complaint in job.err
