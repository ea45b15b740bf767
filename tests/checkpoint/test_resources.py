"""Memory, and the benchmark that measures speed."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from shoal import checkpoint
from shoal._bench import Options
from shoal._bench import checkpoint as bench
from shoal._bench.ranks import peak_growth_mib
from tests.support.ranks import run_ranks


def test_one_large_tensor_is_never_copied_whole_save_for_a_snapshot(tmp_path):
    def rank_main(rank):
        mesh = init_device_mesh("cpu", (2,))
        local = torch.ones(64, 1 << 20)  # 256 MiB: well above the freed pieces that malloc may keep
        strided = {"w": DTensor.from_local(local.view(32, 2, -1).transpose(0, 1), mesh, [Shard(0)])}
        resharded = {"w": DTensor.from_local(local.view(4, 16, -1), mesh, [Shard(1)])}
        return [
            peak_growth_mib(lambda: checkpoint.save(strided, checkpoint_id=tmp_path)),
            peak_growth_mib(lambda: checkpoint.load(resharded, checkpoint_id=tmp_path)),
            peak_growth_mib(
                lambda: [checkpoint.async_save(strided, checkpoint_id=tmp_path).result() for _ in range(2)]
            ),
        ]

    for save, load, snapshots in run_ranks(2, rank_main, backend="gloo"):
        assert save < 192 and load < 192 and 240 < snapshots < 256 + 192


def test_the_benchmark_runs_each_case():
    rows = list(bench.run(Options(quick=True)))
    assert len(rows) == 11 and all(row.seconds > 0 and min(row.peers.values()) > 0 for row in rows)
