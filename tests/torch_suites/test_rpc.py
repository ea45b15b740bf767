"""torch's own RPC tests, run against shoal. Its classes for several GPUs and for its faulty agent are not."""

from tests.torch_suites.harness import Suite
from tests.torch_suites.rpc_support import load_rpc_test

EXCLUSIONS = {}

suite = Suite(load_rpc_test, EXCLUSIONS)
test_torchs_test_passes, test_excluded_test_still_fails, test_each_exclusion_names_a_test = suite.tests()
