"""`shoal run --min-ranks`: launchers that come to a running job, in network namespaces."""

import contextlib
import os
import signal
import sys
import time

import pytest

from tests.launch.launchers import is_alive
from tests.regroup.test_min_ranks import COUNTER
from tests.support.hosts import ip, network
from tests.support.programs import ROOT
from tests.support.ranks import free_port

# COUNTER's loop on the agreement alone, which saves the seconds that torch takes in each process.
WITHOUT_TORCH = """
    import shoal
    from tests.regroup.bare import Member
    member = Member(f"file://{os.getcwd()}/store", rank, int(os.environ["WORLD_SIZE"]))
    shown = None
    while True:
        try:
            if member.any(member.membership.newcomer()):
                member.regroup()
                continue
            if shown is not (shown := member.group):
                print(f"rank {shown.rank} of {shown.size} is pid {os.getpid()}.")
            if member.any(Path("end").exists()):
                break
            time.sleep(0.02)
        except shoal.PeerLost:
            member.regroup()
"""


class Cluster:
    def __init__(self, launchers, net, flags, source, env):
        self.launchers, self.net, self.flags, self.source, self.env = launchers, net, flags, source, env

    def start(self, host, flags="", hub=0, source=None, **env):
        words = f"{self.flags} --master-addr {self.net.addresses[hub]} {flags}"
        return start(self.launchers, words, source or self.source, under=self.net.command(host), env=self.env | env)

    def end(self, *hosts):
        (self.launchers.folder / "end").touch()
        for host in hosts:
            host.succeeded()


def start(launchers, flags, source, env=None, **options):
    """With --no-python the launcher starts no server that imports torch."""
    script = launchers.script(source, f"bare{os.urandom(4).hex()}.py")
    env = {"PYTHONPATH": str(ROOT), **(env or {})}
    return launchers.shoal("run", *flags.split(), "--no-python", sys.executable, "-u", script, env=env, **options)


@pytest.fixture
def cluster(launchers):
    with contextlib.ExitStack() as stack:

        def make(count, flags, source=WITHOUT_TORCH, **env):
            return Cluster(launchers, stack.enter_context(network(count)), flags, source, env)

        yield make


def pid_in(host):
    return int(host.out.rpartition(" is pid ")[2].partition(".")[0])


def numbered(numbers, host):
    return f"--node-rank {host}" if numbers else ""


@pytest.mark.parametrize(
    ("lost", "numbers"),
    [(2, True), (0, False), *(pytest.param(*case, marks=pytest.mark.long) for case in [(2, False), (0, True)])],
)
def test_the_same_command_again_takes_the_place_of_a_lost_host(cluster, numbers, lost):
    job = cluster(3, "--nnodes 3 --min-ranks 2", SHOAL_SECRET="known to all" * numbers)
    hosts = [job.start(host, numbered(numbers, host)) for host in range(3)]
    first = [pid_in(host.expect(" of 3 is")) for host in hosts]
    hosts.pop(lost).process.kill()
    first.pop(lost)
    hosts[0].expect(" of 2 is")
    new = job.start(lost, numbered(numbers, lost)).expect("rank 2 of 3 is")
    assert [pid_in(host.expect(" of 3 is", 2)) for host in hosts] == first
    assert f"joining the running job as host {lost}" in new.err and f"[{lost}] rank 2" in new.out
    assert f"host {lost} joins the job" in hosts[0].err
    os.kill(pid_in(new), signal.SIGKILL)  # it is a host like any other
    new.expect("rank 2 of 3 is", 2)
    job.end(new, *hosts)


def test_a_new_host_0_at_another_address_joins_where_the_survivors_say_and_the_job_outlives_that_hub_too(cluster):
    job = cluster(4, "--nnodes 3 --min-ranks 2", SHOAL_PEER_TIMEOUT="3")
    hosts = [job.start(host, f"--node-rank {host}") for host in range(3)]
    hosts[2].expect(" of 3 is")
    time.sleep(1)  # launchers read their ranks' reports five times a second
    job.net.unplug(0)
    hosts[1].expect(f"a new host can join the job at {job.net.addresses[1]}:29500")
    new = job.start(3, "--node-rank 0", hub=1).expect("rank 2 of 3 is")
    assert hosts[0].code == 1
    hosts[1].process.kill()
    new.expect(f"a new host can join the job at {job.net.addresses[3]}:29500").expect("rank 1 of 2 is")
    again = job.start(1, "--node-rank 1", hub=3).expect("rank 2 of 3 is")
    job.end(new, again, hosts[2])


def test_a_host_waits_while_the_job_is_full_and_takes_the_first_free_place(cluster):
    job = cluster(4, "--nnodes 3 --min-ranks 2")
    hosts = [job.start(host) for host in range(3)]
    hosts[2].expect(" of 3 is")
    impatient = job.start(3, "--join-timeout 2")
    assert impatient.code == 1
    assert "already has its hosts" in impatient.err and "once the job has room" in impatient.err
    spare = job.start(3).expect("already has its hosts")
    hosts.pop(1).process.kill()
    spare.expect("rank 2 of 3 is")
    job.end(spare, *hosts)


def test_a_job_that_began_on_one_host_grows_and_no_bad_host_harms_it(cluster):
    job = cluster(2, "--nnodes 1:3 --min-ranks 1 --rdzv-conf last_call_timeout=0", SHOAL_SECRET="known to all")
    first = job.start(0, "--node-rank 0").expect("rank 0 of 1 is")
    refusals = {
        "SHOAL_SECRET differs": job.start(1, SHOAL_SECRET="another"),
        "--min-ranks is 2 on": job.start(1, "--min-ranks 2"),
        "still has a host with --node-rank 0": job.start(1, "--node-rank 0 --join-timeout 3"),
        "none of this host's ranks could join": job.start(1, source="sys.exit('no data here')"),
    }
    for words, host in refusals.items():
        assert (host.code, words in host.err) == (1, True), host.err
    mistaken = job.start(1, source="print('idle'); time.sleep(60)").expect("idle")
    mistaken.process.terminate()
    assert mistaken.code == 128 + signal.SIGTERM
    new = job.start(1, "-n 2").expect(" of 3 is", 2)
    assert is_alive(pid_in(first)) and first.out.count(f"pid {pid_in(first)}.") == first.out.count("pid")
    job.end(first, new)
    assert "has another SHOAL_SECRET" in first.err


def test_a_new_host_0_with_another_secret_is_told_so_and_gets_no_part_of_the_job(cluster):
    job = cluster(3, "--nnodes 3 --min-ranks 2", SHOAL_SECRET="known to all")
    hosts = [job.start(host) for host in range(3)]
    hosts[2].expect(" of 3 is")
    hosts.pop(0).process.kill()
    wrong = job.start(0, SHOAL_SECRET="another").expect("has another SHOAL_SECRET")
    hosts[0].expect("cannot join this job: SHOAL_SECRET differs").expect(" of 2 is")
    job.end(*hosts)
    assert not wrong.out


@pytest.mark.long
def test_a_host_that_cannot_reach_one_rank_does_not_get_that_rank_excluded(cluster):
    job = cluster(3, "--nnodes 2:3 --min-ranks 2 --rdzv-conf last_call_timeout=0")
    hosts = [job.start(host) for host in range(2)]
    hosts[1].expect(" of 2 is")
    ip("-n", job.net.names[2], "route", "add", "unreachable", job.net.addresses[1])
    new = job.start(2).expect("waits until the job has only ranks that it can reach")
    ip("-n", job.net.names[2], "route", "delete", "unreachable", job.net.addresses[1])
    new.expect("rank 2 of 3 is")
    job.end(new, *hosts)
    assert "rank 1 of 3" in hosts[1].out


def test_a_host_whose_network_comes_back_sends_new_ranks(cluster):
    job = cluster(3, "--nnodes 3 --min-ranks 1", SHOAL_PEER_TIMEOUT="3")
    hosts = [job.start(host, f"--node-rank {host}") for host in range(3)]
    hosts[2].expect(" of 3 is")
    job.net.unplug(2)
    hosts[0].expect(" of 2 is")
    hosts[2].expect("lost the launcher of host 0")
    job.net.plug(2)
    hosts[2].expect("rank 2 of 3 is", 2)
    job.end(*hosts)


@pytest.mark.long
def test_launchers_on_one_machine_replace_host_0(launchers):
    flags = f"--nnodes 3 --min-ranks 2 --rdzv-endpoint 127.0.0.1:{free_port()} --node-rank"
    hosts = [start(launchers, f"{flags} {host}", WITHOUT_TORCH) for host in range(3)]
    hosts[2].expect(" of 3 is")
    hosts.pop(0).process.kill()
    hosts[0].expect("a new host can join")
    hosts.append(start(launchers, f"{flags} 0", WITHOUT_TORCH).expect("rank 2 of 3 is"))
    (launchers.folder / "end").touch()
    assert [host.code for host in hosts] == [0, 0, 0]


@pytest.mark.long
@pytest.mark.parametrize("backend", ["gloo", "shoal"])
def test_the_ranks_of_a_new_host_0_take_up_the_work(cluster, backend):
    job = cluster(3, "--nnodes 3 --min-ranks 2", COUNTER, BACKEND=backend)
    hosts = [job.start(host, f"--node-rank {host}") for host in range(3)]
    hosts[2].expect(" of 3 is")
    hosts.pop(0).process.kill()
    new = job.start(0, "--node-rank 0").expect("rank 2 of 3 is")
    job.end(new, *hosts)
    step = new.values()[0][0]
    assert [host.values() for host in (*hosts, new)] == [
        {1: [step, 0, 0, False]},
        {2: [step, 1, 0, False]},
        {0: [step, 2, 0, True]},
    ]


@pytest.mark.long
def test_a_gloo_job_that_began_on_one_host_grows(cluster):
    job = cluster(2, "--nnodes 1:2 --min-ranks 1 --rdzv-conf last_call_timeout=0", COUNTER, BACKEND="gloo")
    first = job.start(0).expect("rank 0 of 1 is")
    new = job.start(1).expect("rank 1 of 2 is")
    job.end(first, new)
    assert new.values()[1] == [first.values()[0][0], 1, 0, True]
