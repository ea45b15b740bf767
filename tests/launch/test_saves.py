"""A failing rank's background checkpoint, under the launcher."""

from tests.checkpoint.support import contents


def test_the_launcher_stops_no_rank_before_the_failed_ranks_background_save_has_ended(launchers):
    source = """
        import torch.distributed as dist
        from shoal import checkpoint
        dist.init_process_group("gloo")
        fsync = os.fsync
        os.fsync = lambda file: (time.sleep(1), fsync(file))  # in all, longer than the launcher waits for the others
        checkpoint.async_save({f"n{rank}": rank}, checkpoint_id="ckpt")
        if rank == 1:
            raise KeyError("the cause")
        time.sleep(60)
    """
    job = launchers.run("-n 2", source)
    assert job.code == 1 and job.err.endswith("KeyError: 'the cause'\n")
    assert contents(launchers.folder / "ckpt") == {"n0": 0, "n1": 1}
