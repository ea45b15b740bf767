"""torch's own `dist_autograd_test`, run against shoal. Its classes for GPUs are not."""

from tests.torch_suites.autograd_support import load_dist_autograd_test
from tests.torch_suites.harness import Suite

EXCLUSIONS = {
    "TorchScript is deprecated, and out of scope": [
        "test_backward_simple_script_call*",
        "test_trainer_ps_torchscript_functions",
    ],
    "inspects torch's own send and recv nodes; tests/autograd checks the gradients of the same calls": [
        "test_graph_for_*",
        "test_no_graph_with_tensors_not_require_grad*",
        "test_remote_complex_args*",
        "test_rpc_complex_args*",
        "test_clean_context_during_backward",
    ],
    "looks for the names of torch's own send and recv nodes in a profile": ["test_dist_autograd_profiling"],
    "expects the pass to hang on an unused result; in shoal it finishes": ["test_backward_unused_send_function"],
    "expects a sparse gradient to keep its address; shoal copies it, as another tensor may share it": [
        "test_grad_copy_sparse_indices_extra_ref",
        "test_no_grad_copy_sparse",
    ],
}

suite = Suite(load_dist_autograd_test, EXCLUSIONS)
test_torchs_test_passes, test_excluded_test_still_fails, test_each_exclusion_names_a_test = suite.tests()
