"""`shoal bench recovery`, in short."""

import pytest

from shoal._bench import recovery, recovery_job


@pytest.mark.long
def test_the_demos_model_ends_with_equal_weights_and_the_loss_of_an_undisturbed_run():
    row = recovery.beside_torchrun(recovery.Trial(kills=3, peer_kills=1, width=32))
    assert "4 ranks end with the same weights" in row.note
    assert row.peers["torchrun"] > 0


def test_steps_that_are_begun_twice_count_as_thrown_away_with_survivors_or_without():
    def steps(pids, numbers, at):
        return [recovery_job._Step(at + n, number, pid, 1) for n, number in enumerate(numbers) for pid in pids]

    survivors = steps([1, 2, 3, 4], [7], 0) + steps([1, 2, 3], [6, 7, 8, 9], 1)
    assert recovery_job._discarded(survivors, steps([5], [9], 4)) == 2
    assert recovery_job._discarded(steps([1, 2, 3, 4], [24], 0), steps([5, 6, 7, 8], range(20, 27), 1)) == 5
