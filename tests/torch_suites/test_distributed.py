"""torch's own tests of process groups and DDP, on 4 or 8 ranks. What passes on gloo must pass on shoal."""

import pytest

from tests.torch_suites.distributed_support import load_for_gloo, load_for_shoal
from tests.torch_suites.harness import Suite

EXCLUSIONS = {
    "it asserts gloo's wording of a timeout; shoal raises shoal.Timeout, with its own": [
        "test_barrier_timeout_full_group",
        "test_barrier_timeout_global",
        "test_barrier_timeout_group",
        "test_monitored_barrier_failure_order",
        "test_monitored_barrier_gloo",
        "test_monitored_barrier_gloo_rank_0_timeout",
        "test_monitored_barrier_gloo_subgroup",
        "test_monitored_barrier_wait_all_ranks",
    ],
    'it asserts that DDP logs the backend\'s name as "gloo"': ["test_ddp_logging_data_cpu"],
}

suite = Suite(load_for_shoal, EXCLUSIONS)
_, test_excluded_test_still_fails, test_each_exclusion_names_a_test = suite.tests()


@pytest.fixture(scope="module")
def gloo():
    return Suite(load_for_gloo, {})


@pytest.mark.parametrize("name", [name for name in suite.names if not suite.reason_to_exclude(name)])
def test_torchs_test_passes_if_it_does_on_gloo(name, gloo):
    outcome, text = suite.run(name)
    if outcome == "passed":
        return
    if gloo.run(name)[0] != outcome:
        pytest.fail(f"{outcome}\n{text}", pytrace=False)
    pytest.skip(f"{outcome} on gloo too: {text[:100]}")
