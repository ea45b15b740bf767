"""Ranks in network namespaces: who goes on after a death, and after a split."""

import pytest
import torch.distributed as dist

import shoal
from tests.regroup.steps import die, outcome_of_regroup, until_lost, who_is_here
from tests.support.hosts import network
from tests.support.ranks import Job, wait_until


def job_on(net, hosts, work, **variables):
    return Job(len(hosts), work, backend="shoal", hosts=[net.names[host] for host in hosts], env=variables)


@pytest.mark.parametrize(("ipv6", "secret"), [(False, ""), (True, "known to all")])
def test_a_witness_on_its_host_proves_a_death_and_the_new_store_serves_all_hosts(ipv6, secret):
    def work(rank):
        if rank in (0, 1, 4):
            die()
        until_lost()
        while dist.get_world_size() > 2:
            shoal.regroup(if_needed=True)
        store = dist.group.WORLD.get_group_store()
        store.set(f"from {dist.get_rank()}", str(rank))
        return store.get(f"from {1 - dist.get_rank()}"), who_is_here(rank)

    with network(2, ipv6=ipv6) as net, job_on(net, [0, 0, 0, 1, 1], work, SHOAL_SECRET=secret) as job:
        assert job.results([2, 3]) == [(b"3", [2, 3]), (b"2", [2, 3])]


def test_a_reset_connection_is_no_proof_of_death():
    def work(rank):
        if rank == 0:
            die()
        until_lost()
        return outcome_of_regroup(rank)

    with network(2) as net, job_on(net, [0, 1], work) as job:
        [error] = job.results([1])
    assert error.ranks == [0]
    assert "rank 1 cannot go on, being no majority of the 2 ranks that may be alive" in str(error)


@pytest.mark.parametrize(("hosts", "going_on"), [([0, 0, 1, 1, 2], [2, 3, 4]), ([0, 0, 1, 2], [])])
def test_after_a_split_only_a_majority_goes_on(hosts, going_on, tmp_path):
    def work(rank):
        dist.barrier()
        (tmp_path / str(rank)).touch()
        until_lost()
        return outcome_of_regroup(rank)

    with network(3) as net, job_on(net, hosts, work, SHOAL_PEER_TIMEOUT="1") as job:
        wait_until(lambda: len(list(tmp_path.iterdir())) == len(hosts))
        net.unplug(0)
        outcomes = job.results()
    for rank, outcome in enumerate(outcomes):
        assert outcome == going_on if rank in going_on else "this rank is out of the job" in str(outcome)


def test_a_minority_that_regroups_after_the_network_is_back_stays_out(tmp_path):
    def work(rank):
        dist.barrier()
        (tmp_path / f"ready{rank}").touch()
        until_lost()
        if rank == 0:
            wait_until((tmp_path / "plugged").exists)
            return outcome_of_regroup(rank)
        shoal.regroup()
        (tmp_path / "regrouped").touch()
        wait_until((tmp_path / "end").exists)
        return who_is_here(rank)

    with network(3) as net, job_on(net, [0, 1, 2], work, SHOAL_PEER_TIMEOUT="1") as job:
        wait_until(lambda: len(list(tmp_path.iterdir())) == 3)
        net.unplug(0)
        wait_until((tmp_path / "regrouped").exists)
        net.plug(0)
        (tmp_path / "plugged").touch()
        assert "this rank is out of the job" in str(job.results([0])[0])
        (tmp_path / "end").touch()
        assert job.results([1, 2]) == [[1, 2]] * 2
