"""torch's own `dist_optimizer_test`, run against shoal. Its classes for GPUs are not."""

from tests.torch_suites.autograd_support import load_dist_optimizer_test
from tests.torch_suites.harness import Suite

EXCLUSIONS = {}

suite = Suite(load_dist_optimizer_test, EXCLUSIONS)
test_torchs_test_passes, test_excluded_test_still_fails, test_each_exclusion_names_a_test = suite.tests()
