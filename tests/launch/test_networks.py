"""Whole jobs on awkward networks. Each host is a namespace with a name and an /etc/hosts of its own."""

import subprocess
import time

import pytest

from tests.launch.launchers import on
from tests.support.hosts import ip, network
from tests.support.programs import program

ALL_REDUCE = """
    import torch, torch.distributed as dist
    dist.init_process_group("shoal")
    totals = []
    for group in (None, dist.new_group(backend="gloo")):
        total = torch.full((100_000,), rank + 1.0)
        dist.all_reduce(total, group=group)
        totals += total.unique().tolist()
    print(totals)
    dist.destroy_process_group()
"""
SECRET = {"SHOAL_SECRET": "for the tests"}


def add_dead_end(net, host, address):
    """An interface that takes the default route, and from which nothing ever answers."""
    name = net.names[host]
    ip("-n", net.switch, "link", "add", f"stub{host}", "up", "type", "veth", "peer", "dead0", "netns", name)
    ip("-n", name, "address", "add", f"{address}/24", "dev", "dead0")
    ip("-n", name, "link", "set", "dead0", "up", "arp", "off")
    ip("-n", name, "route", "add", "default", "dev", "dead0")


def run_job(launchers, net, flags, names, env=SECRET):
    hosts = [
        launchers.run(flags.format(host), ALL_REDUCE, under=on(net, host, launchers.folder, known), env=env)
        for host, known in enumerate(names)
    ]
    found = {rank: totals for host in hosts for rank, totals in host.succeeded().values().items()}
    total = sum(range(len(found) + 1))
    assert found == {rank: [total, total] for rank in range(len(found))}
    assert len(found) >= 2
    return hosts


def test_one_host_needs_no_network_and_asks_no_name_server(launchers):
    with network(1) as net:
        ip("-n", net.names[0], "link", "delete", "eth0")
        [host] = run_job(launchers, net, "-n 2", [""], env={})
    assert host.err == ""  # torch and gloo each warn of a lookup that fails


def test_one_host_starts_though_it_is_given_a_name_that_does_not_resolve(launchers):
    with network(1) as net:
        source = "print(os.environ['MASTER_ADDR'])"
        host = launchers.run("--master-addr node0", source, under=on(net, 0, launchers.folder))
        assert host.succeeded().out == "[0] 127.0.0.1\n"


def test_host_names_that_do_not_resolve(launchers):
    with network(2) as net:
        run_job(launchers, net, f"--nnodes 2 --node-rank {{}} --master-addr {net.addresses[0]}", ["", ""], env={})


def test_host_names_that_resolve_to_loopback(launchers):
    with network(2) as net:
        names = ["127.0.1.1 node0", f"127.0.1.1 node1\n{net.addresses[0]} node0"]
        run_job(launchers, net, "--nnodes 2 --rdzv-backend c10d --rdzv-endpoint node0", names)


def test_ipv6_only(launchers):
    with network(2, ipv6=True) as net:
        for name in net.names:
            ip("-n", name, "address", "delete", "127.0.0.1/8", "dev", "lo")
        run_job(launchers, net, f"--nnodes 2 --rdzv-endpoint [{net.addresses[0]}]:29400", ["", ""])


def test_two_interfaces_of_which_one_is_a_dead_end(launchers):
    names = "10.66.0.1 node0\n10.55.0.1 node0\n10.66.0.2 node1"
    with network(2) as net:
        for host in range(2):
            add_dead_end(net, host, f"10.66.0.{host + 1}")
        no_lookups = {**SECRET, "RES_OPTIONS": "attempts:0"}  # the name server is behind the dead end
        run_job(launchers, net, "--nnodes 2 --node-rank {} --master-addr node0", [names, names], env=no_lookups)


def test_an_unreachable_host_0_is_an_error_in_time_with_both_addresses(launchers):
    with network(2) as net:
        net.unplug(0)
        flags = f"--nnodes 2 --node-rank 1 --master-addr {net.addresses[0]} --join-timeout 1"
        host = launchers.run(flags, "", under=on(net, 1, launchers.folder))
        assert host.code == 1
    assert "waited 1 s for host 0 at 10.55.0.1:29500 (10.55.0.1:29500 from 10.55.0.2: no answer)" in host.err
    assert "--master-addr" in host.err


def test_an_unreachable_peer_is_an_error_in_time_with_both_addresses_and_the_setting(launchers):
    source = """
        import datetime, torch, torch.distributed as dist
        print([time.time()])
        dist.init_process_group("shoal", timeout=datetime.timedelta(seconds=4))
        dist.all_reduce(torch.ones(100_000))
        dist.all_to_all_single(torch.ones(3), torch.ones(3))
        dist.barrier()
    """
    with network(3) as net:
        for port in ("port1", "port2"):  # each reaches host 0, but not the other
            ip("-n", net.switch, "link", "set", port, "type", "bridge_slave", "isolated", "on")
        flags = f"--nnodes 3 --master-addr {net.addresses[0]} --node-rank"
        hosts = [
            launchers.run(f"{flags} {host}", source, under=on(net, host, launchers.folder), env=SECRET)
            for host in range(3)
        ]
        assert [host.code for host in hosts] == [1] * 3
    assert time.time() - max(start for host in hosts for [start] in host.values().values()) < 20
    for words in ("10.55.0.2", "10.55.0.3", "SHOAL_INTERFACE"):
        assert words in hosts[0].err


def test_a_host_that_falls_silent_ends_the_job_on_both_sides(launchers):
    with network(2) as net:
        flags = f"--nnodes 2 --master-addr {net.addresses[0]} --node-rank"
        options = {"source": "print('ready'); time.sleep(60)", "env": {"SHOAL_PEER_TIMEOUT": "1"}}
        hosts = [launchers.run(f"{flags} {i}", under=on(net, i, launchers.folder), **options) for i in range(2)]
        for host in hosts:
            host.expect("ready")
        net.unplug(1)
        assert [host.code for host in hosts] == [1, 1]
    assert hosts[0].err.endswith("lost the launcher of host 1 (node1 at 10.55.0.2): it stopped answering\n")
    assert hosts[1].err.endswith("lost the launcher of host 0 (at 10.55.0.1): it stopped answering\n")


def test_with_a_secret_the_store_admits_only_the_jobs_hosts(launchers):
    ping = r"exec 3<>/dev/tcp/10.55.0.1/29500; printf '\0\316\367\205\074\015pong' >&3; head -c4 <&3"
    with network(3) as net:
        flags = f"--nnodes 2 --master-addr {net.addresses[0]} --node-rank"
        options = {"source": "print('ready'); time.sleep(60)", "env": SECRET}
        hosts = [launchers.run(f"{flags} {i}", under=on(net, i, launchers.folder), **options) for i in range(2)]
        hosts[1].expect("ready")
        answers = [subprocess.run(net.command(i, "bash", "-c", ping), capture_output=True).stdout for i in (1, 2)]
        assert answers == [b"pong", b""]
        hosts[0].expect("refused a store client at 10.55.0.3")


@pytest.mark.parametrize("ipv6", [False, True])
def test_doctor_checks_a_link_in_both_directions(launchers, ipv6):
    with network(2, ipv6=ipv6) as net:
        listener = launchers.shoal("doctor", "--listen", under=on(net, 0, launchers.folder)).expect("29500\n")
        advised = listener.out.split()[-1]
        caller = launchers.shoal("doctor", advised, under=on(net, 1, launchers.folder)).succeeded()
        listener.succeeded()
    assert f"{net.addresses[0]}{']' * ipv6}:29500 from {net.addresses[1]}" in caller.out
    assert [line[6:18].strip() for line in caller.out.splitlines()[-3:]] == [
        "way back",
        "round trip",
        "bandwidth",
    ]


@pytest.mark.long
def test_doctor_finds_a_dead_end_a_wrong_secret_a_small_mtu_and_a_missing_peer(launchers):
    def doctor(*words, **env):
        caller = launchers.shoal("doctor", *words, "--timeout", 1, under=on(net, 1, launchers.folder), env=env)
        assert caller.code == 1
        [failure] = [line for line in caller.out.splitlines() if line.startswith("FAIL")]
        return failure

    with network(2) as net:
        assert "10.55.0.1:29500 from 10.55.0.2: connection refused" in doctor("10.55.0.1")
        assert "the name node0 does not resolve" in doctor("node0")
        launchers.shoal("doctor", "--listen", under=on(net, 0, launchers.folder)).expect("29500\n")
        assert "SHOAL_SECRET differs" in doctor("10.55.0.1", SHOAL_SECRET="other")
        ip("-n", net.switch, "link", "set", "port0", "mtu", "600")
        ip("-n", net.names[1], "link", "set", "eth0", "gso_max_segs", "1")
        assert "MTU" in doctor("10.55.0.1")
        ip("-n", net.switch, "link", "set", "port0", "mtu", "1500")
        add_dead_end(net, 1, "10.66.0.2")
        way_back = doctor("10.55.0.1", SHOAL_INTERFACE="dead0")
        assert all(words in way_back for words in ("10.66.0.2", "10.55.0.1", "SHOAL_INTERFACE"))


def test_is_host_makes_a_job_behind_a_service_address_that_no_host_owns(launchers):
    service = "10.55.0.200"
    with network(2) as net:
        rules = "table ip nat { chain out { type nat hook output priority -100; ip daddr %s dnat to %s; }; }"
        subprocess.run(net.command(1, program("nft"), rules % (service, net.addresses[0])), check=True)
        flags = "--nnodes 2 --rdzv-backend c10d --rdzv-endpoint trainer --rdzv-conf is_host=%d"
        names = f"{service} trainer"
        hosts = [
            launchers.run(flags % (host == 0), ALL_REDUCE, under=on(net, host, launchers.folder, names), env=SECRET)
            for host in range(2)
        ]
        assert [host.succeeded().values() for host in hosts] == [{0: [3, 3]}, {1: [3, 3]}]


def test_local_addr_chooses_the_interface_of_the_ranks(launchers):
    source = "print(json.dumps([os.getenv(name) for name in ('SHOAL_INTERFACE', 'GLOO_SOCKET_IFNAME')]))"
    with network(2) as net:
        add_dead_end(net, 1, "10.66.0.2")
        flags = f"--nnodes 2 --rdzv-endpoint {net.addresses[0]} --local-addr own"
        hosts = [
            launchers.run(flags, source, under=on(net, host, launchers.folder, f"{own} own"), env=SECRET)
            for host, own in enumerate(["127.0.1.1", "10.66.0.2"])
        ]
        assert [host.succeeded().values() for host in hosts] == [{0: [None, "eth0"]}, {1: ["10.66.0.2", "dead0"]}]
    assert "--local-addr has no effect: 'own' is no outward address" in hosts[0].err
