"""--numa-binding, on made-up hosts beside torchrun's own choice, and on this host."""

import os
import subprocess
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.numa import binding as torchs

from shoal._launch import binding, devices
from tests.support.ranks import wait_until

MODES = [mode.value for mode in torchs.AffinityMode]
PRINT_CPUS = "print([sorted(os.sched_getaffinity(0)), int(os.environ['OMP_NUM_THREADS'])])"


def make_host(system, sockets=1, nodes=1, caches=1, cores=1, threads=1):
    """Writes the sysfs of a host. Each count is for one of the level before. Returns the number of CPUs."""
    all_cores = sockets * nodes * caches * cores

    def write(name, value):
        (system / name).parent.mkdir(parents=True, exist_ok=True)
        (system / name).write_text(f"{value}\n")

    def around(core, size):
        """As Linux numbers them: every core's first thread, and then every core's second."""
        firsts = [core - core % size + thread * all_cores for thread in range(threads)]
        return ",".join(f"{first}-{first + size - 1}" if size > 1 else str(first) for first in firsts)

    write("node/possible", f"0-{sockets * nodes - 1}")
    for cpu in range(all_cores * threads):
        core = cpu % all_cores
        write(f"node/node{core // (caches * cores)}/cpulist", around(core, caches * cores))
        write(f"cpu/cpu{cpu}/topology/physical_package_id", core // (nodes * caches * cores))
        write(f"cpu/cpu{cpu}/topology/thread_siblings_list", around(core, 1))
        for index, (level, kind, size) in enumerate([(1, "Data", 1), (1, "Instruction", 1), (3, "Unified", cores)]):
            for name, value in (("level", level), ("type", kind), ("shared_cpu_list", around(core, size))):
                write(f"cpu/cpu{cpu}/cache/index{index}/{name}", value)
    return all_cores * threads


@pytest.fixture(scope="module")
def big_host(tmp_path_factory):
    """Node n has the cores 4n to 4n+3, whose second threads are 16 higher."""
    system = tmp_path_factory.mktemp("system")
    assert make_host(system, sockets=2, nodes=2, caches=2, cores=2, threads=2) == 32
    return system


def cores(*numbers):
    return sorted([*numbers, *(number + 16 for number in numbers)])


@pytest.mark.parametrize(
    ("mode", "expected", "threads"),
    [
        ("node", [range(4, 8)], 4),
        ("node", [range(4), range(8, 12)], 4),
        ("node", [range(start, start + 4) for start in (0, 0, 4, 4, 8, 8, 12, 12)], 2),
        ("socket", [range(8), range(8, 16)], 8),
        ("socket", [range(8), range(8), range(8, 16), range(8, 16)], 4),
        ("exclusive", [range(start, start + 2) for start in range(0, 16, 2)], 2),
        ("core-complex", [range(start, start + 2) for start in (0, 4, 8, 12)], 2),
    ],
)
def test_a_cpu_job_is_spread_over_the_sockets_and_nodes(big_host, mode, expected, threads):
    found = binding.bind(mode, len(expected), binding.topology(range(32), big_host))
    assert (found.cpus, found.threads) == ([cores(*each) for each in expected], threads)


@settings(max_examples=40)
@given(allowed=st.sets(st.integers(0, 31), min_size=1), data=st.data())
def test_within_any_affinity_nodes_get_their_due_and_exclusive_ranks_share_no_core(big_host, allowed, data):
    cpus, own_cores = binding.topology(allowed, big_host), {cpu % 16 for cpu in allowed}
    ranks = data.draw(st.integers(1, len(own_cores)))
    for mode in MODES:
        assert all(share and set(share) <= allowed for share in binding.bind(mode, ranks, cpus).cpus)
    shares = binding.bind("exclusive", ranks, cpus).cpus
    assert set(Counter(core for share in shares for core in {cpu % 16 for cpu in share}).values()) == {1}
    homes = [share[0] % 16 // 4 for share in shares]
    assert homes == sorted(homes)
    for node, its_cores in Counter(core // 4 for core in own_cores).items():
        assert abs(homes.count(node) - ranks * its_cores / len(own_cores)) < 1


@settings(max_examples=25)
@given(
    allowed=st.sets(st.integers(0, 31)).map(lambda some: some | {1, 6, 8, 15}),  # torch needs one on each node
    gpu_nodes=st.lists(st.integers(0, 3), min_size=1, max_size=8),
    data=st.data(),
)
def test_ranks_with_gpus_get_the_cpus_that_torchrun_gives(big_host, allowed, gpu_nodes, data):
    def moved(function):
        return lambda path: function(path.replace("/sys/devices/system", str(big_host)))

    ranks = data.draw(st.integers(1, len(gpu_nodes)))
    cpus = binding.topology(allowed, big_host)
    word = "gpu" if hasattr(torchs, "_get_gpu_count") else "device"  # torch 2.14 renamed it
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torchs, "open", moved(open), raising=False)
        patch.setattr(os, "listdir", moved(os.listdir))
        patch.setattr(os, "sched_getaffinity", lambda _: allowed)
        patch.setattr(torchs, f"_get_{word}_count", lambda: len(gpu_nodes))
        patch.setattr(torchs, f"_get_numa_node_index_for_{word}_index", lambda **one: gpu_nodes[min(one.values())])
        for mode in MODES:
            options = torchs.NumaOptions(torchs.AffinityMode(mode))
            indices = [{f"{word}_index": rank} for rank in range(ranks)]
            try:
                theirs = [torchs._get_logical_cpus_to_bind_to(**index, numa_options=options) for index in indices]
            except RuntimeError:
                with pytest.raises(ValueError, match="needs a core for each"):
                    binding.bind(mode, ranks, cpus, gpu_nodes)
            else:
                assert binding.bind(mode, ranks, cpus, gpu_nodes).cpus == list(map(sorted, theirs))


def test_a_gpus_node_is_read_at_the_pci_address_that_torch_gives(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text(
        "from types import SimpleNamespace as Record\n"
        "gpus = [Record(pci_domain_id=0, pci_bus_id=bus, pci_device_id=0) for bus in (220, 7)]\n"
        "cuda = Record(device_count=gpus.__len__, get_device_properties=gpus.__getitem__)\n"
        "print('a greeting from a plug-in')"
    )
    for address, node in (("0000:dc:00.0", 1), ("0000:07:00.0", -1)):
        (tmp_path / address).mkdir()
        (tmp_path / address / "numa_node").write_text(f"{node}\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(devices, "_PCI", tmp_path)
    monkeypatch.setattr(devices, "_DRIVERS", [tmp_path])
    assert devices.numa_nodes() == [1, 0]


def test_a_gpu_whose_node_is_out_of_bounds_is_an_error_and_too_few_gpus_make_a_cpu_job(big_host):
    cpus = binding.topology(range(8), big_host)
    with pytest.raises(ValueError, match="GPU 1 is on NUMA node 3, where the launcher may use no CPU"):
        binding.bind("node", 2, cpus, [0, 3])
    assert binding.bind("node", 2, cpus, [3]).cpus == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize("change", ["rm -r node", "rm -r cpu/*/cache", "mkdir node/node1; echo > node/node1/cpulist"])
def test_a_host_may_lack_numa_or_caches_or_have_a_node_of_memory_alone(tmp_path, change):
    make_host(tmp_path, cores=2)
    subprocess.run(change, shell=True, cwd=tmp_path, check=True)
    for mode in MODES:
        expected = [[0], [1]] if mode == "exclusive" else [[0, 1]] * 2
        assert binding.bind(mode, 2, binding.topology([0, 1], tmp_path)).cpus == expected


@pytest.fixture
def two_nodes(tmp_path):
    """The words before a command that sees CPUs 0 and 1 as two sockets."""
    if not {0, 1} <= os.sched_getaffinity(0) or subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("needs CPUs 0 and 1, and a mount namespace")
    make_host(tmp_path / "system", sockets=2)
    setup = 'mount --bind "$0/node" /sys/devices/system/node; for n in cpu/cpu0 cpu/cpu1; do '
    setup += 'mount --bind "$0/$n" /sys/devices/system/$n; done; exec taskset -c 0,1 "$@"'
    return ["unshare", "--mount", "sh", "-ec", setup, tmp_path / "system"]


def test_ranks_and_other_programs_run_where_they_are_bound(launchers, two_nodes):
    job = launchers.run("-n 4 --numa-binding node", PRINT_CPUS, under=two_nodes)
    assert job.succeeded().values() == {rank: [[rank // 2], 1] for rank in range(4)}
    assert launchers.run("--numa-binding socket", PRINT_CPUS, under=two_nodes).succeeded().values() == {0: [[0], 1]}
    script = "grep -h Cpus_allowed_list /proc/self/status"
    job = launchers.shoal("run", "-n2", "--numa-binding=exclusive", "--no-python", "sh", "-c", script, under=two_nodes)
    assert sorted(job.succeeded().out.splitlines()) == [f"[{cpu}] Cpus_allowed_list:\t{cpu}" for cpu in (0, 1)]


def test_on_this_host_ranks_stay_within_the_launchers_affinity(launchers):
    last = max(os.sched_getaffinity(0))
    job = launchers.run("-n 2 --numa-binding core-complex", PRINT_CPUS, under=["taskset", "-c", last])
    assert job.succeeded().values() == {0: [[last], 1], 1: [[last], 1]}
    job = launchers.run("-n 2 --numa-binding exclusive", PRINT_CPUS, under=["taskset", "-c", last])
    assert (job.code, job.out) == (1, "")
    assert "needs a core for each of the 2 ranks" in job.err


def test_a_forked_replacement_gets_the_cpus_of_the_rank_that_it_replaces(launchers, two_nodes):
    source = """
        if "torch" in sys.modules:
            print("forked onto", sorted(os.sched_getaffinity(0)))
        import torch.distributed as dist, shoal
        dist.init_process_group("shoal")
        while True:
            try:
                shoal.regroup(if_needed=True)
            except shoal.PeerLost:
                shoal.regroup()
            if rank == 1 and dist.get_world_size() == 2 and Path("kill").exists():
                os.remove("kill")
                os._exit(1)
            time.sleep(0.1)
    """
    job = launchers.run("-n 2 --min-ranks 1 --numa-binding node", source, under=two_nodes)

    def is_forked():
        (launchers.folder / "kill").touch()  # until the fork server is ready, replacements start afresh
        assert job.process.poll() is None, job.err
        return "forked onto" in job.out

    wait_until(is_forked, 90)
    job.expect("forked onto [1]\n")
