"""torch's own `remote_module_test`, run against shoal. Its classes for GPUs are not."""

from tests.torch_suites.autograd_support import load_remote_module_test
from tests.torch_suites.harness import Suite

EXCLUSIONS = {
    "TorchScript is deprecated, and out of scope": ["*_script", "*_script_not_supported"],
    "lists the private attributes of torch's class; tests/autograd sends a module and calls it": [
        "test_send_remote_module_over_the_wire",
    ],
}

suite = Suite(load_remote_module_test, EXCLUSIONS)
test_torchs_test_passes, test_excluded_test_still_fails, test_each_exclusion_names_a_test = suite.tests()
