"""Under `shoal run --min-ranks`, where replacements join."""

import pytest

from tests.elastic.proof import prove


@pytest.mark.long
@pytest.mark.parametrize("backend", ["shoal", "gloo"])
def test_fsdp2_on_two_hosts_ends_with_the_weights_of_one_process_after_30_kills(backend, tmp_path):
    kills = prove(tmp_path, 30, seed=0, backend=backend)["kills"]
    assert sum(kills.values()) == 30 and kills["in a copy"] >= 5 and kills["in a recovery"] >= 5
