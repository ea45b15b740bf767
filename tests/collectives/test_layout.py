"""From a rank's affinity to its group's topology, and real processes on a made-up machine."""

import itertools

import pytest
import torch
import torch.distributed as dist

from shoal import _host
from shoal._collectives.layout import topology_of
from shoal._mesh.peer import PeerInfo
from tests.backend.tensors import assert_same, bits, reduced, values
from tests.support.ranks import launched, run_ranks


def members(*affinities, host="machine/1/0", **fields):
    masks = [sum(1 << cpu for cpu in cpus) for cpus in affinities]
    return [PeerInfo(f"{host} {pid}", "", pid, host, mask, **fields) for pid, mask in enumerate(masks)]


@pytest.mark.parametrize(
    ("ranks", "crowded"),
    [
        (members(*[range(8)] * 8), []),
        (members(*[range(8)] * 9), range(9)),
        (members(*([cpu] for cpu in range(64))), []),
        (members(range(4), range(4), [0], [1]), []),
        (members([0], [0], range(64)), range(3)),
        (members(*[range(4)] * 5, *[range(4, 8)] * 3), range(8)),
        (members(*[range(64)] * 8, cpu_quota=7.5), range(8)),
        (members(*[range(64)] * 8, cpu_quota=8.0), []),
        (members([0], [1]) + members([1], host="machine/2/0"), range(3)),
        (members([0], [1]) + members([1], [1], host="other/1/0"), [2, 3]),
    ],
    ids=[
        "a core each",
        "one too many",
        "pinned to a core each",
        "some pinned",
        "two pinned to one core",
        "one socket too full",
        "over the quota",
        "within the quota",
        "containers share the cores",
        "one of two machines",
    ],
)
def test_a_machine_is_crowded_when_its_ranks_cannot_each_have_a_cpu(ranks, crowded):
    assert topology_of(ranks).crowded == set(crowded)


@pytest.mark.parametrize(("cpus", "node"), [({0, 1}, 0), ({33}, 10), ({4, 35}, 10), ({3, 4}, None), ({70}, None)])
def test_a_rank_has_a_numa_node_only_if_all_its_cpus_are_there(tmp_path, monkeypatch, cpus, node):
    for name, mask in {"node0": "00,0000000f", "node1": "00,00000000", "node10": "0f,000000f0"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "cpumap").write_text(f"{mask}\n")
    monkeypatch.setattr(_host, "cpus", lambda: cpus)
    assert _host.numa_node(tmp_path) == node
    assert _host.numa_node(tmp_path / "missing") is None


def check_collectives(rank, size, one_host):
    """Returns the bits of sums that are not exact."""
    sums = []
    for count, dtype in itertools.product([3, 1000, 20_001], [torch.float32, torch.bfloat16]):
        inputs = [values(other, (size, count), dtype) for other in range(size)]
        total = reduced("SUM", inputs)
        dist.all_reduce(x := inputs[rank].clone())
        assert_same(x, total)
        dist.reduce(x := inputs[rank].clone(), size - 2)
        assert_same(x, total if rank == size - 2 else inputs[rank])
        dist.broadcast(x := inputs[rank].clone(), size - 2)
        assert_same(x, inputs[size - 2])
        dist.reduce_scatter(x := torch.empty(count, dtype=dtype), list(inputs[rank]))
        assert_same(x, total[rank])
        dist.all_gather(list(x := torch.empty(size, count, dtype=dtype)), inputs[rank][0])
        assert_same(x, torch.stack([other[0] for other in inputs]))

        noise = [torch.randn(count, generator=torch.Generator().manual_seed(r)).to(dtype) for r in range(size)]
        dist.all_reduce(x := noise[rank].clone(), dist.ReduceOp.AVG)
        if dtype is torch.bfloat16 and one_host:
            assert_same(x, reduced("AVG", noise))  # rounded once
        torch.testing.assert_close(x, reduced("AVG", noise), rtol=0, atol=4 * torch.finfo(dtype).eps)
        sums.append(bits(x))
    dist.barrier()
    return sums


@pytest.mark.parametrize(
    ("nodes", "tcp_ranks", "domains"),
    [
        ([0, 1, 0, 0, 1, None, 0, 0], [], [((0, 2, 3, 6, 7), (1, 4), (5,))]),
        ([1, 1, 0, 0, 0, 1], [2], [((0, 1, 5), (3, 4)), ((2,),)]),
    ],
    ids=["one host", "and a host of one rank"],
)
def test_real_ranks_agree_on_a_made_up_machine_and_get_the_right_results(nodes, tcp_ranks, domains):
    size, environment = len(nodes), launched(len(nodes))

    def run(rank):
        from shoal._group import group
        from shoal._mesh.node import Node

        torch.set_num_threads(1)
        seen = []
        _host.numa_node, _host.cpus, _host.cpu_quota = lambda: nodes[rank], lambda: {rank}, lambda: 64.0
        group.topology_of = lambda infos: seen.append(topology_of(infos)) or seen[-1]
        Node.update_crowding = lambda node: node.engine.set_crowded(True)  # the real machine may be
        dist.init_process_group("shoal")
        return seen[0].domains, seen[0].crowded, check_collectives(rank, size, not tcp_ranks)

    results = run_ranks(
        size, run, env=lambda r: environment(r) | {"SHOAL_TRANSPORT": "tcp" if r in tcp_ranks else "auto"}
    )
    assert results == [(domains, set(), results[0][2])] * size
