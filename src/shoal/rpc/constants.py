"""Defaults, under the names that torch gives them."""

DEFAULT_RPC_TIMEOUT_SEC = 60.0
DEFAULT_INIT_METHOD = "env://"
DEFAULT_NUM_WORKER_THREADS = 16
DEFAULT_SHUTDOWN_TIMEOUT = 0.0  # no limit
UNSET_RPC_TIMEOUT = -1.0  # use the worker's `rpc_timeout`
