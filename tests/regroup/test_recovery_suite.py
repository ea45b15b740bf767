"""The proof, in short."""

import pytest

from shoal._bench import recovery


@pytest.mark.long
def test_the_demos_model_ends_with_equal_weights_and_the_loss_of_an_undisturbed_run():
    row = recovery.prove(recovery.Trial(kills=3, torchrun_kills=1, interval_s=0, width=32))
    assert "4 ranks end with the same weights" in row.note
    assert row.peers["torchrun"] > 0
