"""torch's own RPC tests, run against shoal. Its classes for several GPUs and for its faulty agent are not."""

from tests.torch_suites.harness import Suite
from tests.torch_suites.rpc_support import load_rpc_test

EXCLUSIONS = {
    "TorchScript is deprecated, and out of scope": [
        "test_async_record_function_cbs_jit_call",
        "test_rref_get_future",
        "test_stress_heavy_rpc_torchscript",
        "test_wait_all_exit_early_script_function",
    ],
    "expects the error of TorchScript's schema matching; shoal raises the operator's own TypeError": [
        "test_op_with_invalid_args",
    ],
    "expects a RuntimeError for an exception that cannot be rebuilt from its text; shoal keeps its type": [
        "test_custom_exception_throw_during_reconstruction",
    ],
    "reads the events that torch's C++ agent feeds to the deprecated legacy profiler": [
        "test_profiler_*",
        "test_rpc_profiling_*",
        "test_rref_type_blocking",  # these two count calls by their events
        "test_rref_type_non_blocking",
        "test_server_process_global_profiler",
    ],
    "reads the time that torch's C++ agent waits for the GIL, which shoal does not measure": [
        "test_disable_gil_profiling",
    ],
    "expects an error for RRefs that are alive at shutdown, once it has patched out their release; shoal frees them": [
        "test_rref_leak",
    ],
    "calls or patches a private step of torch's start or shutdown, which shoal does not have": [
        "test_duplicate_name",  # _init_rpc_backend; test_duplicate_name_2 checks the same through init_rpc
        "test_shutdown_errors",  # _broadcast_to_followers
    ],
    "plugs another backend into torch's C++ RPC, which shoal replaces": [
        "test_register_rpc_backend_and_set_and_start_rpc_backend",
    ],
    "needs several GPUs": ["*_cuda"],
}

suite = Suite(load_rpc_test, EXCLUSIONS)
test_torchs_test_passes, test_excluded_test_still_fails, test_each_exclusion_names_a_test = suite.tests()
